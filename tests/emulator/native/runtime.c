// Devices, versions and errors, and the bodies of the generated functions.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulator.h"

#define CANN_VERSION "9.1.0"
enum { CORES = 20, TOTAL_MEMORY_ATTRIBUTE = 301 };

static int default_device = -1;
static __thread int chosen_device = -1;
__thread bool supervised;
static __thread char last_error[4096];
static char contexts[MAX_DEVICES];
static bool in_use[MAX_DEVICES];

int current_device(void) { return chosen_device >= 0 ? chosen_device : default_device; }

// The configuration that torch_npu passes makes 0 the device of a thread that has chosen none.
int aclInit(const char *configuration) {
  default_device = 0;
  return OK;
}

void emulator_supervise(int on) { supervised = on; }

int emulator_fail(int code, const char *message) {
  snprintf(last_error, sizeof last_error, "%s", message);
  return code;
}

const char *aclGetRecentErrMsg(void) {
  static __thread char reported[sizeof last_error];
  strcpy(reported, last_error);
  last_error[0] = '\0';
  return reported;
}

const char *aclrtGetSocName(void) { return getenv("NPU_EMULATOR_SOC"); }

// CANN's "Environment variables": the list must ascend, and ends at its first invalid entry.
int aclrtGetDeviceCount(uint32_t *count) {
  const char *setting = getenv("NPU_EMULATOR_DEVICES");
  const char *next = getenv("ASCEND_RT_VISIBLE_DEVICES");
  long installed = setting ? atol(setting) : 0;
  *count = next ? 0 : installed;
  for (long previous = -1; next && *next >= '0' && *next <= '9';) {
    char *end;
    long id = strtol(next, &end, 10);
    if (id >= installed) break;
    if (id <= previous) {
      *count = 0;
      return emulator_fail(INVALID_DEVICE, "ASCEND_RT_VISIBLE_DEVICES must ascend");
    }
    previous = id;
    ++*count;
    next = *end == ',' ? end + 1 : NULL;
  }
  return OK;
}

int aclrtSetDevice(int32_t device) {
  uint32_t count;
  aclrtGetDeviceCount(&count);
  if (device < 0 || device >= (int32_t)count || device >= MAX_DEVICES) {
    return emulator_fail(INVALID_DEVICE, "there is no such device");
  }
  chosen_device = device;
  in_use[device] = true;
  return OK;
}

int aclrtGetDevice(int32_t *device) {
  if (current_device() < 0) return NO_CONTEXT;
  *device = current_device();
  return OK;
}

int aclrtGetCurrentContext(void **context) {
  if (current_device() < 0) return NO_CONTEXT;
  *context = &contexts[current_device()];
  return OK;
}

int aclrtSetCurrentContext(void *context) {
  if (!context) return NO_CONTEXT;
  chosen_device = (char *)context - contexts;
  return OK;
}

int aclrtGetPrimaryCtxState(int32_t device, uint32_t *flags, int32_t *active) {
  *active = device >= 0 && device < MAX_DEVICES && in_use[device];
  return OK;
}

int aclGetDeviceCapability(uint32_t device, int kind, int64_t *value) {
  *value = CORES;
  return OK;
}

int aclrtGetDeviceInfo(uint32_t device, int attribute, int64_t *value) {
  *value = attribute == TOTAL_MEMORY_ATTRIBUTE ? device_capacity() : CORES;
  return OK;
}

int aclGetCannAttribute(int attribute, int32_t *supported) {
  *supported = 1;
  return OK;
}

// The version string is the first member of the structure that this fills.
int aclsysGetCANNVersion(int package, char *version) {
  strcpy(version, CANN_VERSION);
  return OK;
}

int aclsysGetVersionStr(const char *package, char *version) {
  strcpy(version, CANN_VERSION);
  return OK;
}

// torch_npu asks only whether operators are compiled at run time, which is a 310P's default.
size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }

int aclGetCompileopt(int option, char *value, size_t size) {
  snprintf(value, size, strstr(aclrtGetSocName(), "310P") ? "enable" : "disable");
  return OK;
}

static long succeed(void) { return OK; }

static long create_handle(void) { return (long)contexts; }

static long not_emulated(void) { return emulator_fail(NOT_SUPPORTED, "not emulated"); }

long launch_kernel(void) {
  if (supervised) return OK;
  return emulator_fail(NOT_SUPPORTED, "a kernel was called outside the emulator's dispatch mode");
}

#include "generated.h"
