// Device memory is host memory. It starts as all-ones bytes, which is NaN in every float type.

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "emulator.h"

enum { PAGE = 4096, POISON = 0xff, DEVICE_TO_HOST = 2 };

typedef struct {
  size_t size;
  int device;
} Allocation;

static atomic_size_t used[MAX_DEVICES];

size_t device_capacity(void) { return strtoull(getenv("NPU_EMULATOR_MEMORY"), NULL, 10); }

static int charge(Allocation *allocation, size_t size) {
  if (current_device() < 0) return NO_CONTEXT;
  if (used[current_device()] + size > device_capacity()) return OUT_OF_MEMORY;
  used[current_device()] += size;
  *allocation = (Allocation){size, current_device()};
  return OK;
}

static void refund(const Allocation *allocation) { used[allocation->device] -= allocation->size; }

static char *reserve(size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  return start == MAP_FAILED ? NULL : start;
}

int aclrtGetMemInfo(int kind, size_t *free_bytes, size_t *total) {
  if (current_device() < 0) return NO_CONTEXT;
  *total = device_capacity();
  *free_bytes = *total - used[current_device()];
  return OK;
}

int aclrtMalloc(void **pointer, size_t size, int policy) {
  Allocation allocation;
  int status = charge(&allocation, size);
  if (status != OK) return status;
  char *start = reserve(PAGE + size);
  if (!start) {
    refund(&allocation);
    return OUT_OF_MEMORY;
  }
  *(Allocation *)start = allocation;
  *pointer = memset(start + PAGE, POISON, size);
  return OK;
}

int aclrtMallocAlign32(void **pointer, size_t size, int policy) {
  return aclrtMalloc(pointer, size, policy);
}

// The addresses stay valid, so a graph that outlives its inputs is wrong and does not crash.
int aclrtFree(void *pointer) {
  Allocation *allocation = (Allocation *)((char *)pointer - PAGE);
  refund(allocation);
  return madvise(allocation, PAGE + allocation->size, MADV_DONTNEED);
}

// The next six serve the allocator's expandable segments.
int aclrtReserveMemAddress(void **pointer, size_t size) {
  return (*pointer = reserve(size)) ? OK : OUT_OF_MEMORY;
}

int aclrtReleaseMemAddress(void *pointer) { return OK; }

int aclrtMallocPhysical(Allocation **handle, size_t size) {
  Allocation allocation;
  int status = charge(&allocation, size);
  if (status == OK) *handle = memcpy(malloc(sizeof allocation), &allocation, sizeof allocation);
  return status;
}

int aclrtFreePhysical(Allocation *handle) {
  refund(handle);
  free(handle);
  return OK;
}

int aclrtMapMem(void *pointer, size_t size) {
  memset(pointer, POISON, size);
  return OK;
}

int aclrtUnmapMem(void *pointer) { return OK; }

int aclrtMallocHost(void **pointer, size_t size) {
  if (posix_memalign(pointer, PAGE, size)) return OUT_OF_MEMORY;
  memset(*pointer, POISON, size);
  return OK;
}

int aclrtMallocHostWithCfg(void **pointer, uint64_t size) { return aclrtMallocHost(pointer, size); }

int aclrtFreeHost(void *pointer) {
  free(pointer);
  return OK;
}

// Under supervision only the reference writes to the device. torch_npu would copy the unwritten
// result of a kernel over an input that the reference has yet to read.
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int direction) {
  if (!supervised || direction == DEVICE_TO_HOST) memmove(to, from, size);
  return OK;
}

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int direction) {
  return supervised ? OK : aclrtMemcpy(to, room, from, size, direction);
}

int aclrtMemcpyAsyncWithCondition(void *to, size_t room, const void *from, size_t size,
                                  int direction) {
  return aclrtMemcpyAsync(to, room, from, size, direction);
}

int aclrtMemset(void *to, size_t room, int32_t value, size_t size) {
  if (!supervised) memset(to, value, size);
  return OK;
}

int aclrtMemsetAsync(void *to, size_t room, int32_t value, size_t size) {
  return aclrtMemset(to, room, value, size);
}
