// The CUDA build of the peer merge: pools in IPC memory, and two kernels for each round.
// Built with one of -DBFLOAT16, -DFLOAT16 and -DFLOAT32.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#if defined(BFLOAT16)
typedef __nv_bfloat16 element;
#elif defined(FLOAT16)
typedef __half element;
#elif defined(FLOAT32)
typedef float element;
#endif

constexpr int WARP = 32;
constexpr int BLOCK_ROWS = 8; // a warp takes a row
// Every block polls the other cards, so there are only enough to keep the links busy.
constexpr int64_t MAX_BLOCKS = 128;
constexpr unsigned POLL_PAUSE_NS = 100;
constexpr int VECTOR_BYTES = 16;
constexpr int LANES = VECTOR_BYTES / sizeof(element);

#define PEER_FN static __device__ __forceinline__

PEER_FN uint64_t load_acquire(uint64_t *flag) {
    return __nv_atomic_load_n(flag, __NV_ATOMIC_ACQUIRE, __NV_THREAD_SCOPE_SYSTEM);
}

PEER_FN void store_release(uint64_t *flag, uint64_t value) {
    __nv_atomic_store_n(flag, value, __NV_ATOMIC_RELEASE, __NV_THREAD_SCOPE_SYSTEM);
}

PEER_FN int64_t ticks_now() { return clock64(); }

PEER_FN void back_off(int64_t) { __nanosleep(POLL_PAUSE_NS); }

#include "peer_protocol.h"

struct CudaHandle {
    cudaIpcMemHandle_t memory;
    char bus_id[32];
    int64_t slot_bytes;
};
static_assert(sizeof(CudaHandle) <= sizeof(PeerHandle), "the handle must fit");

PEER_FN int64_t first_row() { return blockIdx.x * BLOCK_ROWS + threadIdx.x / WARP; }

// A struct of elements would be moved one lane at a time.
PEER_FN const uint4 *as_vectors(const element *row) { return reinterpret_cast<const uint4 *>(row); }

PEER_FN uint4 *as_vectors(element *row) { return reinterpret_cast<uint4 *>(row); }

__global__ void peer_stage_kernel(const __grid_constant__ PeerRound round) {
    const PeerCall &call = round.call;
    const uint64_t epoch = next_epoch(&round);
    const int lane = threadIdx.x % WARP;
    if (blockIdx.x == 0 && threadIdx.x == 0) mark_staged(&round, epoch);
    const int64_t rows = call.heads * round.tokens;
    for (int64_t row = first_row(); row < rows; row += gridDim.x * BLOCK_ROWS) {
        const element *values = stage_row(&round, epoch, row, lane == 0);
        element *staged = slot_row(&round, call.rank, epoch, row);
        for (int index = lane; values && index < call.dim / LANES; index += WARP)
            as_vectors(staged)[index] = as_vectors(values)[index];
    }
}

// The end of the staging kernel is the barrier after which the flag may be raised. Every block
// raises it, so that none waits on a block that has not been scheduled.
__global__ void peer_merge_kernel(const __grid_constant__ PeerRound round) {
    const PeerCall &call = round.call;
    const uint64_t epoch = control_of(&round, call.rank)->staged;
    if (threadIdx.x == 0) publish(&round);
    __syncthreads();
    if (threadIdx.x < call.world) {
        // A status cannot leave a graph without a sync. The trap fails the worker's next one.
        if (int status = wait_for(&round, threadIdx.x, epoch)) {
            printf("hwplugin's peer merge failed: rank %d %s\n", int(threadIdx.x),
                   status == PEER_TIMED_OUT       ? "did not arrive in time"
                   : status == PEER_SHAPES_DIFFER ? "passed a different shape"
                                                  : "has given up after an earlier failure");
            __trap();
        }
    }
    __syncthreads();

    for (int64_t row = first_row(); row < rows_per_rank(&round); row += gridDim.x * BLOCK_ROWS) {
        float weights[PEER_MAX_RANKS];
        weigh_row(&round, epoch, row, weights);
        const element *sources[PEER_MAX_RANKS];
#pragma unroll
        for (int rank = 0; rank < PEER_MAX_RANKS; rank++)
            sources[rank] = rank < call.world ? source_row(&round, rank, epoch, row) : nullptr;
        element *out = call.out + offset_of(&round, call.out_strides, row);
        for (int index = threadIdx.x % WARP; index < call.dim / LANES; index += WARP) {
            // Pulling apart from summing keeps several pulls in flight over the slow links.
            uint4 pulled[PEER_MAX_RANKS] = {};
#pragma unroll
            for (int rank = 0; rank < PEER_MAX_RANKS; rank++)
                if (weights[rank] != 0) pulled[rank] = as_vectors(sources[rank])[index];
            float sums[LANES] = {};
#pragma unroll
            for (int rank = 0; rank < PEER_MAX_RANKS; rank++) {
                element values[LANES];
                memcpy(values, &pulled[rank], VECTOR_BYTES);
                for (int i = 0; i < LANES; i++) sums[i] += weights[rank] * float(values[i]);
            }
            element merged[LANES];
            for (int i = 0; i < LANES; i++) merged[i] = element(sums[i]);
            uint4 bits;
            memcpy(&bits, merged, VECTOR_BYTES);
            as_vectors(out)[index] = bits;
        }
    }
}

static int launch(void (*kernel)(PeerRound), int64_t rows, PeerRound *round, void *stream) {
    int64_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    void *arguments[] = {round};
    return cudaLaunchKernel(kernel, dim3(blocks < MAX_BLOCKS ? blocks : MAX_BLOCKS),
                            dim3(BLOCK_ROWS * WARP), arguments, 0, cudaStream_t(stream));
}

static int run_round(PeerRound *round, void *stream) {
    int64_t rows = round->call.heads * round->tokens;
    if (int status = launch(peer_stage_kernel, rows, round, stream)) return status;
    return launch(peer_merge_kernel, rows / round->call.world, round, stream);
}

int peer_merge(const PeerCall *call, void *stream) {
    // No card's clock is faster, so a wait lasts at least as long as was asked.
    constexpr int64_t MAX_CYCLES_PER_MS = 3200000;
    return run_rounds(call, MAX_CYCLES_PER_MS, stream, run_round);
}

int peer_create(int64_t slot_bytes, int device, char **pool, PeerHandle *handle) {
    CudaHandle own = {};
    own.slot_bytes = slot_bytes;
    void *memory = nullptr;
    int status = cudaSetDevice(device);
    if (!status) status = cudaDeviceGetPCIBusId(own.bus_id, sizeof own.bus_id, device);
    if (!status) status = cudaMalloc(&memory, pool_bytes(slot_bytes));
    if (!status) status = cudaMemset(memory, 0, PEER_CONTROL_BYTES);
    if (!status) status = cudaDeviceSynchronize();
    if (!status) status = cudaIpcGetMemHandle(&own.memory, memory);
    if (status) {
        if (memory) cudaFree(memory);
        return status;
    }
    *pool = static_cast<char *>(memory);
    memcpy(handle, &own, sizeof own);
    return PEER_OK;
}

int peer_attach(int64_t slot_bytes, int device, char **pool, const PeerHandle *handle) {
    CudaHandle other;
    memcpy(&other, handle, sizeof other);
    int owner, reachable = 0;
    if (other.slot_bytes != slot_bytes || cudaDeviceGetByPCIBusId(&owner, other.bus_id))
        return PEER_UNREACHABLE;
    if (int status = cudaDeviceCanAccessPeer(&reachable, device, owner)) return status;
    if (!reachable) return PEER_UNREACHABLE;
    return cudaIpcOpenMemHandle(reinterpret_cast<void **>(pool), other.memory,
                                cudaIpcMemLazyEnablePeerAccess);
}

int peer_release(int64_t, char *pool, const PeerHandle *own_handle_or_null) {
    return own_handle_or_null ? cudaFree(pool) : cudaIpcCloseMemHandle(pool);
}

const char *peer_describe(int status) {
    return status > 0 ? cudaGetErrorString(cudaError_t(status)) : describe_protocol_status(status);
}
