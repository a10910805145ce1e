// As much of CUDA as lets g++ build peer_cuda.cu and run its kernels, a thread for a CUDA thread.
// It shows their indexing and their use of the protocol, and nothing of a GPU's memory model.
#pragma once

#include <atomic>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __nv_atomic_load_n(flag, order, scope) __atomic_load_n(flag, order)
#define __nv_atomic_store_n(flag, value, order, scope) __atomic_store_n(flag, value, order)
#define __NV_ATOMIC_ACQUIRE __ATOMIC_ACQUIRE
#define __NV_ATOMIC_RELEASE __ATOMIC_RELEASE

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration = 9, cudaErrorLaunchFailure = 719 };
enum { cudaIpcMemLazyEnablePeerAccess = 1 };
typedef void *cudaStream_t;
struct dim3 { unsigned x; dim3(unsigned x = 1) : x(x) {} };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct cudaIpcMemHandle_t { void *address; char unused[56]; };

struct Trap {};
struct Launch { std::barrier<> barrier; std::atomic<bool> trapped; };
typedef std::vector<std::function<cudaError_t()>> Graph;
static thread_local dim3 threadIdx, blockIdx, gridDim;
static thread_local Launch *running;
static thread_local Graph *capturing;

static void __trap() { throw Trap(); }
static void __syncthreads() {
    running->barrier.arrive_and_wait();
    if (running->trapped) __trap();
}
static void __nanosleep(unsigned) { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }
// At 3 GHz.
static int64_t clock64() { return 3 * std::chrono::steady_clock::now().time_since_epoch().count(); }

// One block at a time and the last first, since a GPU promises neither order nor company.
static cudaError_t run_grid(std::function<void()> kernel, dim3 grid, dim3 block) {
    Launch launch{std::barrier<>(block.x), false};
    std::vector<std::jthread> threads;
    for (unsigned index = 0; index < block.x; index++)
        threads.emplace_back([&, index] {
            threadIdx = index, gridDim = grid, running = &launch;
            try {
                for (blockIdx = grid; blockIdx.x--; __syncthreads()) kernel();
            } catch (Trap) {
                launch.trapped = true;
                launch.barrier.arrive_and_drop();
            }
        });
    threads.clear();
    return launch.trapped ? cudaErrorLaunchFailure : cudaSuccess;
}

template <class Argument>
static cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block,
                                    void **arguments, size_t, cudaStream_t) {
    if (!grid.x || block.x > 1024) return cudaErrorInvalidConfiguration;
    Argument argument = *static_cast<Argument *>(arguments[0]);
    auto run = [=] { return run_grid([&] { kernel(argument); }, grid, block); };
    if (!capturing) return run();
    capturing->push_back(run);
    return cudaSuccess;
}

// For the tests: the calling thread's launches are recorded, with their arguments, and not run.
extern "C" {
int has_peer_access = 1;
void begin_capture(void) { capturing = new Graph; }
Graph *end_capture(void) { Graph *graph = capturing; capturing = nullptr; return graph; }
int count_launches(Graph *graph) { return graph->size(); }
int replay(Graph *graph) {
    for (auto &launch : *graph)
        if (cudaError_t status = launch()) return status;
    return cudaSuccess;
}
}

// Fresh memory is NaN in every dtype, and a flag that is far ahead.
static int cudaMalloc(void **memory, size_t bytes) {
    *memory = memset(malloc(bytes), 0xff, bytes);
    return 0;
}
static int cudaFree(void *memory) { return free(memory), 0; }
static int cudaMemset(void *memory, int byte, size_t size) { return memset(memory, byte, size), 0; }
static int cudaSetDevice(int) { return 0; }
static int cudaDeviceSynchronize() { return 0; }
static int cudaDeviceGetPCIBusId(char *id, int, int) { return strcpy(id, "0000:01:00.0"), 0; }
static int cudaDeviceGetByPCIBusId(int *device, const char *) { return *device = 1, 0; }
static int cudaDeviceCanAccessPeer(int *can, int, int) { return *can = has_peer_access, 0; }
static int cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *memory) {
    return handle->address = memory, 0;
}
static int cudaIpcOpenMemHandle(void **memory, cudaIpcMemHandle_t handle, unsigned) {
    return *memory = handle.address, 0;
}
static int cudaIpcCloseMemHandle(void *) { return 0; }
static const char *cudaGetErrorString(cudaError_t status) {
    return status == cudaErrorLaunchFailure ? "unspecified launch failure" : "bad configuration";
}
