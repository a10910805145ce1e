/* NVML for a machine whose GPUs are described by STUB_* environment variables. */

#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, P2P_OK = 0, P2P_NOT_SUPPORTED = 5, P2P_OVER_NVLINK = 2 };

static int setting(const char *name, int fallback) {
    const char *text = getenv(name);
    return text ? atoi(text) : fallback;
}

int nvmlInitWithFlags(unsigned flags) { return setting("STUB_NVML_STATUS", SUCCESS); }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = setting("STUB_GPU_COUNT", 1);
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = handle;
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) {
    int capability = setting("STUB_CAPABILITY", 80);
    *major = capability / 10;
    *minor = capability % 10;
    return SUCCESS;
}

int nvmlDeviceGetName(void *handle, char *name, unsigned size) {
    const char *given = getenv("STUB_NAME");
    snprintf(name, size, "%s", given ? given : "Stub GPU");
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long total_free_used[3]) {
    total_free_used[0] = total_free_used[1] = (unsigned long long)setting("STUB_MEMORY_GIB", 48) << 30;
    total_free_used[2] = 0;
    return SUCCESS;
}

int nvmlDeviceGetP2PStatus(void *first, void *second, int kind, int *status) {
    int is_linked = setting(kind == P2P_OVER_NVLINK ? "STUB_NVLINK" : "STUB_PEER_ACCESS", 0);
    *status = is_linked ? P2P_OK : P2P_NOT_SUPPORTED;
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion(int *version) {
    *version = setting("STUB_DRIVER_CUDA", 13000);
    return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(void *handle, int kind, int period, unsigned long long *count) {
    *count = setting("STUB_ECC_ERRORS", 0);
    return SUCCESS;
}
