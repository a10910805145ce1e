// Streams and events. Work is always complete, so they only count syncs and track a capture.

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "emulator.h"

enum { MAX_JOINED = 64 };

// A stream or an event. It belongs to the capture whose number it holds. Each stream of a capture
// has a seat, and `seen` counts, by seat, the steps that come before this marker.
typedef struct {
  uintptr_t capture;
  int seat;
  unsigned seen[MAX_JOINED];
} Marker;

atomic_long emulator_syncs;
void (*emulator_on_sync)(void);
static uintptr_t open_capture;
static __thread bool thread_captures;
static Marker *seated[MAX_JOINED];
static int seats;

static void join(Marker *stream) {
  *stream = (Marker){open_capture, seats};
  stream->seen[seats] = 1;
  seated[seats++] = stream;
}

void emulator_set_capture(Marker *stream, uintptr_t number) {
  open_capture = number;
  seats = 0;
  join(stream);
  thread_captures = number != 0;
}

int emulator_is_captured(const Marker *marker) {
  return open_capture && marker && marker->capture == open_capture;
}

// Returns whether the stream is being captured.
int emulator_add_step(Marker *stream) {
  return emulator_is_captured(stream) && ++stream->seen[stream->seat];
}

// How many streams have steps that the capturing one has not waited for.
int emulator_unjoined(void) {
  int count = 0;
  for (int seat = 1; seat < seats; ++seat) {
    count += seated[0]->seen[seat] < seated[seat]->seen[seat];
  }
  return count;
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
  *event = emulator_is_captured(stream) ? *stream : (Marker){0};
  return OK;
}

// This is how another stream, such as HCCL's, joins a capture, and how it is waited for.
int aclrtStreamWaitEvent(Marker *stream, Marker *event) {
  if (!stream || !emulator_is_captured(event)) return OK;
  if (!emulator_is_captured(stream)) {
    if (seats == MAX_JOINED) return emulator_fail(NOT_SUPPORTED, "too many streams in a capture");
    join(stream);
  }
  for (int seat = 0; seat < seats; ++seat) {
    if (stream->seen[seat] < event->seen[seat]) stream->seen[seat] = event->seen[seat];
  }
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
