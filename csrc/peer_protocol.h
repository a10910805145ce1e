// The peer merge of decode context parallelism, for the host build and the CUDA build alike.
//
// Each rank owns a pool that the others map, and writes to that pool alone. In round `epoch`, it
//   1. stages its partial outputs and their LSEs in slot `epoch % 2`;
//   2. publishes `epoch` as its ready flag;
//   3. waits, for a bounded time, until every rank's flag has reached `epoch`;
//   4. pulls its own heads from every pool, and merges them.
// Two slots make a second wait needless. A slot is next written in round `epoch + 2`, after its
// owner has seen all flags at `epoch + 1`, which a rank publishes only once it has left `epoch`.
//
// The including file first defines PEER_FN, `element`, and these:
//   load_acquire, store_release   a flag's access, ordered across ranks
//   ticks_now, back_off           the clock of a wait, and the pause between its polls
#pragma once

#include <math.h>
#include <stdint.h>

#define PEER_MAX_RANKS 16
#define PEER_CONTROL_BYTES 256
// cuBLAS may read on to the next 64 KiB boundary, so no pool ends where its data does.
#define PEER_TAIL_BYTES 65536

// Positive statuses are the system's own: errno on host, cudaError_t on CUDA.
enum {
    PEER_OK = 0,
    PEER_TIMED_OUT = -1,
    PEER_OTHER_FAILED = -2,
    PEER_SHAPES_DIFFER = -3,
    PEER_ROW_TOO_LARGE = -4,
    PEER_UNREACHABLE = -5,
};

// The epoch lives here and not in a call's arguments, so a replayed CUDA graph advances it too.
// Staging reads `ready` and writes `staged`, and merging does the reverse. So neither kernel
// changes what its own threads read.
typedef struct {
    uint64_t ready;
    uint64_t staged;
    uint64_t failed;
    uint64_t shapes[2];
} PeerControl;

// What a rank sends to the others, so that they can map its pool.
typedef struct {
    char bytes[128];
} PeerHandle;

// Mirrored in kernels/dcp/peer.py. Strides count elements, and each last dimension is contiguous.
typedef struct {
    char *pools[PEER_MAX_RANKS];
    int64_t world, rank, slot_bytes, timeout_ms;
    const element *partial; // [tokens, heads, dim]
    const float *lse;       // [tokens, heads]
    element *out;           // [tokens, heads / world, dim]
    int64_t tokens, heads, dim;
    int64_t partial_strides[2], lse_strides[2], out_strides[2];
    float lse_scale;             // to the natural logarithm
    const int32_t *seq_lens;     // [requests], the keys in this rank's shard
    const int32_t *query_starts; // [requests + 1], or null if every row counts
    int64_t requests;
} PeerCall;

// As many of a call's tokens as one slot holds.
typedef struct {
    PeerCall call;
    int64_t first_token, tokens, timeout_ticks;
} PeerRound;

#ifdef __cplusplus
extern "C" {
#endif
int peer_create(int64_t slot_bytes, int device, char **pool, PeerHandle *handle);
int peer_attach(int64_t slot_bytes, int device, char **pool, const PeerHandle *handle);
int peer_release(int64_t slot_bytes, char *pool, const PeerHandle *own_handle_or_null);
int peer_merge(const PeerCall *call, void *stream);
const char *peer_describe(int status);
#ifdef __cplusplus
}
#endif

static inline int64_t pool_bytes(int64_t slot_bytes) {
    return PEER_CONTROL_BYTES + 2 * slot_bytes + PEER_TAIL_BYTES;
}

static inline const char *describe_protocol_status(int status) {
    switch (status) {
    case PEER_TIMED_OUT: return "a rank did not arrive in time";
    case PEER_OTHER_FAILED: return "a rank has given up after an earlier failure";
    case PEER_SHAPES_DIFFER: return "the ranks passed different shapes";
    case PEER_ROW_TOO_LARGE: return "one token's heads do not fit in a slot";
    case PEER_UNREACHABLE: return "a rank's memory cannot be reached from this one";
    default: return "no failure";
    }
}

static inline int run_rounds(const PeerCall *call, int64_t ticks_per_ms, void *stream,
                             int (*run)(PeerRound *, void *)) {
    int64_t token_bytes = call->heads * (int64_t)(call->dim * sizeof(element) + sizeof(float));
    int64_t capacity = call->slot_bytes / token_bytes;
    int status = capacity ? PEER_OK : PEER_ROW_TOO_LARGE;
    for (int64_t first = 0; first < call->tokens && status == PEER_OK; first += capacity) {
        int64_t left = call->tokens - first;
        PeerRound round = {*call, first, left < capacity ? left : capacity,
                           call->timeout_ms * ticks_per_ms};
        status = run(&round, stream);
    }
    return status;
}

PEER_FN PeerControl *control_of(const PeerRound *round, int64_t rank) {
    return (PeerControl *)round->call.pools[rank];
}

// A slot holds `heads * tokens` rows, head-major, and then an LSE for each.
PEER_FN element *slot_row(const PeerRound *round, int64_t rank, uint64_t epoch, int64_t row) {
    const PeerCall *call = &round->call;
    char *slot = call->pools[rank] + PEER_CONTROL_BYTES + epoch % 2 * call->slot_bytes;
    return (element *)slot + row * call->dim;
}

PEER_FN float *slot_lses(const PeerRound *round, int64_t rank, uint64_t epoch) {
    return (float *)slot_row(round, rank, epoch, round->call.heads * round->tokens);
}

PEER_FN int64_t offset_of(const PeerRound *round, const int64_t *strides, int64_t row) {
    return (round->first_token + row % round->tokens) * strides[0] +
           row / round->tokens * strides[1];
}

PEER_FN int64_t rows_per_rank(const PeerRound *round) {
    return round->call.heads / round->call.world * round->tokens;
}

PEER_FN uint64_t shape_of(const PeerRound *round) {
    return (uint64_t)round->call.tokens << 32 | round->call.heads << 16 | round->call.dim;
}

PEER_FN int has_keys(const PeerCall *call, int64_t token) {
    if (!call->query_starts) return 1;
    int64_t low = 0, high = call->requests; // the first request that ends after the token
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (call->query_starts[middle + 1] > token) high = middle;
        else low = middle + 1;
    }
    return low < call->requests && call->seq_lens[low] > 0;
}

PEER_FN uint64_t next_epoch(const PeerRound *round) {
    return control_of(round, round->call.rank)->ready + 1;
}

PEER_FN void mark_staged(const PeerRound *round, uint64_t epoch) {
    PeerControl *own = control_of(round, round->call.rank);
    own->shapes[epoch % 2] = shape_of(round);
    own->staged = epoch;
}

// Stages a row's LSE, if `writes`. Returns the values that are to be staged with it, or null:
// nobody reads an empty row, and this rank reads its own heads where they are.
PEER_FN const element *stage_row(const PeerRound *round, uint64_t epoch, int64_t row, int writes) {
    const PeerCall *call = &round->call;
    float lse = call->lse[offset_of(round, call->lse_strides, row)] * call->lse_scale;
    int counts = isfinite(lse) && has_keys(call, round->first_token + row % round->tokens);
    if (writes) slot_lses(round, call->rank, epoch)[row] = counts ? lse : -INFINITY;
    if (!counts || row / rows_per_rank(round) == call->rank) return 0;
    return call->partial + offset_of(round, call->partial_strides, row);
}

PEER_FN uint64_t publish(const PeerRound *round) {
    PeerControl *own = control_of(round, round->call.rank);
    store_release(&own->ready, own->staged);
    return own->staged;
}

// A failure is for good: the ranks' epochs are no longer in step.
PEER_FN int wait_for(const PeerRound *round, int64_t rank, uint64_t epoch) {
    PeerControl *other = control_of(round, rank);
    int status = PEER_OK;
    int64_t start = ticks_now();
    while (status == PEER_OK && load_acquire(&other->ready) < epoch) {
        int64_t waited = ticks_now() - start;
        // It may have published and then failed, both since the flag was read.
        if (load_acquire(&other->failed) && load_acquire(&other->ready) < epoch)
            status = PEER_OTHER_FAILED;
        else if (waited > round->timeout_ticks) status = PEER_TIMED_OUT;
        else back_off(waited);
    }
    if (status == PEER_OK && other->shapes[epoch % 2] != shape_of(round))
        status = PEER_SHAPES_DIFFER;
    if (status != PEER_OK) store_release(&control_of(round, round->call.rank)->failed, 1);
    return status;
}

// Each rank's share of one of this rank's rows. Values under a weight of 0 must not be read.
PEER_FN void weigh_row(const PeerRound *round, uint64_t epoch, int64_t own_row, float *weights) {
    int64_t world = round->call.world, row = round->call.rank * rows_per_rank(round) + own_row;
    float largest = -INFINITY, sum = 0;
    for (int rank = 0; rank < PEER_MAX_RANKS; rank++) {
        weights[rank] = rank < world ? slot_lses(round, rank, epoch)[row] : -INFINITY;
        largest = weights[rank] > largest ? weights[rank] : largest;
    }
    for (int rank = 0; rank < PEER_MAX_RANKS; rank++) {
        weights[rank] = weights[rank] > -INFINITY ? expf(weights[rank] - largest) : 0;
        sum += weights[rank];
    }
    for (int rank = 0; rank < PEER_MAX_RANKS; rank++) weights[rank] *= sum > 0 ? 1 / sum : 0;
}

PEER_FN const element *source_row(const PeerRound *round, int64_t rank, uint64_t epoch,
                                  int64_t own_row) {
    const PeerCall *call = &round->call;
    int64_t row = call->rank * rows_per_rank(round) + own_row;
    if (rank == call->rank) return call->partial + offset_of(round, call->partial_strides, row);
    return slot_row(round, rank, epoch, row);
}
