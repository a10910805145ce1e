// Streams and events. Work is always complete, so they only count syncs and track a capture.

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "emulator.h"

// A stream or an event. It belongs to the capture whose number it holds.
typedef struct {
  uintptr_t capture;
} Marker;

atomic_long emulator_syncs;
void (*emulator_on_sync)(void);
static uintptr_t open_capture;
static __thread bool thread_captures;

void emulator_set_capture(Marker *stream, uintptr_t number) {
  open_capture = stream->capture = number;
  thread_captures = number != 0;
}

int emulator_is_captured(const Marker *marker) {
  return open_capture && marker && marker->capture == open_capture;
}

int aclmdlRICaptureGetInfo(Marker *stream, int *active, uintptr_t *model) {
  *active = emulator_is_captured(stream);
  if (model) *model = *active ? open_capture : 0;
  return OK;
}

int aclmdlRIGetId(uintptr_t model, uint32_t *id) {
  *id = model;
  return OK;
}

static int create(Marker **marker) {
  return (*marker = calloc(1, sizeof(Marker))) ? OK : OUT_OF_MEMORY;
}

int aclrtCreateStream(Marker **stream) { return create(stream); }
int aclrtCreateStreamWithConfig(Marker **stream) { return create(stream); }
int aclrtCreateEvent(Marker **event) { return create(event); }
int aclrtCreateEventWithFlag(Marker **event) { return create(event); }
int aclrtCreateEventExWithFlag(Marker **event) { return create(event); }

int aclrtRecordEvent(Marker *event, Marker *stream) {
  event->capture = emulator_is_captured(stream) ? open_capture : 0;
  return OK;
}

// This is how HCCL's stream joins a capture.
int aclrtStreamWaitEvent(Marker *stream, Marker *event) {
  if (stream && emulator_is_captured(event)) stream->capture = open_capture;
  return OK;
}

int aclrtQueryEventStatus(Marker *event, int *recorded) {
  *recorded = 1;
  return OK;
}

int aclrtStreamQuery(Marker *stream, int *busy) {
  *busy = 0;
  return OK;
}

int aclrtEventElapsedTime(float *milliseconds) {
  *milliseconds = 1;
  return OK;
}

static int synchronize(void) {
  if (thread_captures) {
    const char *message = "a host sync during graph capture";
    fprintf(stderr, "%s\n", message);  // for a copy, torch_npu reports only the code
    return emulator_fail(STREAM_CAPTURED, message);
  }
  ++emulator_syncs;
  if (emulator_on_sync) emulator_on_sync();
  return OK;
}

int aclrtSynchronizeStream(void) { return synchronize(); }
int aclrtSynchronizeStreamWithTimeout(void) { return synchronize(); }
int aclrtSynchronizeDevice(void) { return synchronize(); }
int aclrtSynchronizeDeviceWithTimeout(void) { return synchronize(); }
int aclrtSynchronizeEvent(void) { return synchronize(); }
int aclrtSynchronizeEventWithTimeout(void) { return synchronize(); }
