/* The symbols of libcuda that vLLM's extensions and the CUDA runtime look up when they load. */

enum { CUDA_ERROR_NO_DEVICE = 100, DRIVER_VERSION = 13000 };

int cuInit(void) { return CUDA_ERROR_NO_DEVICE; }
int cuGetProcAddress_v2(void) { return CUDA_ERROR_NO_DEVICE; }
int cuPointerGetAttribute(void) { return CUDA_ERROR_NO_DEVICE; }
int cuTensorMapEncodeTiled(void) { return CUDA_ERROR_NO_DEVICE; }

int cuDriverGetVersion(int *version) {
    *version = DRIVER_VERSION;
    return 0;
}
