// The host build of the peer merge: pools in shared memory, arithmetic in vector instructions.
// Built with one of -DBFLOAT16, -DFLOAT16 and -DFLOAT32.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define LANES 16
#define NS_PER_MS 1000000
// Yielding keeps a short wait short, and lets a rank that shares this core catch up.
#define YIELD_NS (2 * NS_PER_MS)
#define SLEEP_NS 50000

typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
#if defined(BFLOAT16)
typedef uint16_t element;
#elif defined(FLOAT16)
typedef _Float16 element;
#elif defined(FLOAT32)
typedef float element;
#endif
typedef element elements __attribute__((vector_size(LANES * sizeof(element)), aligned(1)));

#ifdef BFLOAT16
typedef uint32_t words __attribute__((vector_size(LANES * sizeof(uint32_t))));
#define WIDEN(values) ((floats)(__builtin_convertvector(values, words) << 16))
// To nearest, ties to even.
#define NARROW(sum) \
    __builtin_convertvector(((words)(sum) + 0x7fff + ((words)(sum) >> 16 & 1)) >> 16, elements)
#else
#define WIDEN(values) __builtin_convertvector(values, floats)
#define NARROW(sum) __builtin_convertvector(sum, elements)
#endif

#define PEER_FN static inline

PEER_FN uint64_t load_acquire(uint64_t *flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }

PEER_FN void store_release(uint64_t *flag, uint64_t value) {
    __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

PEER_FN int64_t ticks_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 * NS_PER_MS + now.tv_nsec;
}

PEER_FN void back_off(int64_t waited) {
    if (waited < YIELD_NS) sched_yield();
    else nanosleep(&(struct timespec){.tv_nsec = SLEEP_NS}, NULL);
}

#include "peer_protocol.h"

// A pool is a memfd: it has no name that a crash could leave behind, and takes no room in /dev/shm.
typedef struct {
    int64_t process, descriptor, device, inode;
} HostHandle;

static int map_pool(int descriptor, int64_t slot_bytes, int access, char **pool) {
    void *address = mmap(NULL, pool_bytes(slot_bytes), access, MAP_SHARED, descriptor, 0);
    if (address == MAP_FAILED) return errno;
    *pool = address;
    return PEER_OK;
}

int peer_create(int64_t slot_bytes, int device, char **pool, PeerHandle *handle) {
    int descriptor = memfd_create("hwplugin-peer", MFD_CLOEXEC);
    if (descriptor < 0) return errno;
    struct stat file;
    int status = ftruncate(descriptor, pool_bytes(slot_bytes)) || fstat(descriptor, &file)
                     ? errno
                     : map_pool(descriptor, slot_bytes, PROT_READ | PROT_WRITE, pool);
    if (status != PEER_OK) {
        close(descriptor);
        return status;
    }
    HostHandle own = {getpid(), descriptor, file.st_dev, file.st_ino};
    memcpy(handle, &own, sizeof own);
    return PEER_OK;
}

int peer_attach(int64_t slot_bytes, int device, char **pool, const PeerHandle *handle) {
    HostHandle other;
    memcpy(&other, handle, sizeof other);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)other.process, (int)other.descriptor);
    // In another container, the same numbers may name an unrelated file.
    struct stat file;
    if (stat(path, &file) || (int64_t)file.st_dev != other.device ||
        (int64_t)file.st_ino != other.inode || file.st_size != pool_bytes(slot_bytes))
        return PEER_UNREACHABLE;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return errno;
    int status = map_pool(descriptor, slot_bytes, PROT_READ, pool);
    close(descriptor);
    return status;
}

int peer_release(int64_t slot_bytes, char *pool, const PeerHandle *own_handle_or_null) {
    if (own_handle_or_null) {
        HostHandle own;
        memcpy(&own, own_handle_or_null, sizeof own);
        close(own.descriptor);
    }
    return munmap(pool, pool_bytes(slot_bytes)) ? errno : PEER_OK;
}

static void stage(const PeerRound *round) {
    const PeerCall *call = &round->call;
    uint64_t epoch = next_epoch(round);
    for (int64_t row = 0; row < call->heads * round->tokens; row++) {
        const element *values = stage_row(round, epoch, row, 1);
        if (values)
            memcpy(slot_row(round, call->rank, epoch, row), values, call->dim * sizeof(element));
    }
    mark_staged(round, epoch);
}

static void merge_row(const PeerRound *round, uint64_t epoch, int64_t row) {
    const PeerCall *call = &round->call;
    float weights[PEER_MAX_RANKS];
    const element *sources[PEER_MAX_RANKS];
    int count = 0;
    weigh_row(round, epoch, row, weights);
    for (int rank = 0; rank < call->world; rank++) {
        if (weights[rank] == 0) continue;
        sources[count] = source_row(round, rank, epoch, row);
        weights[count++] = weights[rank];
    }
    element *out = call->out + offset_of(round, call->out_strides, row);
    for (int64_t column = 0, dim = call->dim; column < dim; column += LANES) {
        floats sum = {0};
        for (int i = 0; i < count; i++)
            sum += weights[i] * WIDEN(*(const elements *)(sources[i] + column));
        *(elements *)(out + column) = NARROW(sum);
    }
}

static int run_round(PeerRound *round, void *stream) {
    if (load_acquire(&control_of(round, round->call.rank)->failed)) return PEER_OTHER_FAILED;
    stage(round);
    uint64_t epoch = publish(round);
    for (int rank = 0; rank < round->call.world; rank++) {
        int status = wait_for(round, rank, epoch);
        if (status != PEER_OK) return status;
    }
    for (int64_t row = 0; row < rows_per_rank(round); row++) merge_row(round, epoch, row);
    return PEER_OK;
}

int peer_merge(const PeerCall *call, void *stream) {
    return run_rounds(call, NS_PER_MS, stream, run_round);
}

const char *peer_describe(int status) {
    return status > 0 ? strerror(status) : describe_protocol_status(status);
}
