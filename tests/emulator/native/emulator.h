#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_DEVICES = 64 };

// From acl/error_codes/rt_error_codes.h in the torch-npu wheel.
enum {
  OK = 0,
  INVALID_DEVICE = 107001,
  NO_CONTEXT = 107002,
  STREAM_CAPTURED = 107027,
  NOT_SUPPORTED = 207000,
  OUT_OF_MEMORY = 207001,
};

size_t device_capacity(void);

// Negative until there is one.
int current_device(void);

// Set while torch_npu runs an operator whose values a reference will supply.
extern __thread bool supervised;

// Does nothing under supervision, and fails anywhere else.
long launch_kernel(void);

// Keeps the message for aclGetRecentErrMsg, and returns the code.
int emulator_fail(int code, const char *message);
