// Functions whose bodies are in Python: graphs in graphs.py, and HCCL in hccl.py.

#include <string.h>

#include "emulator.h"

// Every argument is an integer or a pointer, so ten words carry any of these calls. The Python
// side declares the true types and ignores the rest.
#define WORDS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j
#define FORWARD(name)                                                                 \
  int (*emulator_##name)(WORDS);                                                      \
  int name(WORDS) {                                                                   \
    if (!emulator_##name) return emulator_fail(NOT_SUPPORTED, #name " needs Python"); \
    return emulator_##name(a, b, c, d, e, f, g, h, i, j);                             \
  }

FORWARD(aclmdlRICaptureBegin)
FORWARD(aclmdlRICaptureEnd)
FORWARD(aclmdlRICaptureTaskGrpBegin)
FORWARD(aclmdlRICaptureTaskGrpEnd)
FORWARD(aclmdlRICaptureTaskUpdateBegin)
FORWARD(aclmdlRICaptureTaskUpdateEnd)
FORWARD(aclmdlRIExecuteAsync)
FORWARD(aclrtValueWait)
FORWARD(aclrtValueWrite)

FORWARD(HcclGetRootInfo)
FORWARD(HcclCommInitRootInfo)
FORWARD(HcclCommInitRootInfoConfig)
FORWARD(HcclAllGather)
FORWARD(HcclAllGatherV)
FORWARD(HcclAllReduce)
FORWARD(HcclAlltoAll)
FORWARD(HcclAlltoAllV)
FORWARD(HcclBatchSendRecv)
FORWARD(HcclBroadcast)
FORWARD(HcclGroupEnd)
FORWARD(HcclGroupStart)
FORWARD(HcclRecv)
FORWARD(HcclReduce)
FORWARD(HcclReduceScatter)
FORWARD(HcclReduceScatterV)
FORWARD(HcclSend)
FORWARD(pad_row)

// These stay in C: the watchdog thread and destructors call them, even once Python has gone.
int HcclCommDestroy(void *communicator) { return OK; }
int HcclSetConfig(void) { return OK; }
uint32_t HcclGetCommConfigCapability(void) { return UINT8_MAX; }

int HcclGetCommAsyncError(void *communicator, int *error) {
  *error = OK;
  return OK;
}

// A communicator's handle is the address of its name.
int HcclGetCommName(const char *communicator, char *name) {
  strcpy(name, communicator);
  return OK;
}
