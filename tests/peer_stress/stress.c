// Runs the host build of the peer merge through rounds of changing sizes and random delays, and
// checks every result. `stress WORLD CALLS SEED` prints how many rounds the calls took.
//
// The ranks are threads that share one mapping of each pool: ThreadSanitizer goes by virtual
// address, and would see no race between two mappings.
#include "peer_host.c"

#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <stdlib.h>

#define MAX_TOKENS 6
#define MAX_OWN_HEADS 2
#define MAX_DIM (3 * LANES)
#define SLOT_TOKENS 2 // of the largest size, so that some calls take several rounds
#define TIMEOUT_MS 60000
#define WRONG_RESULT 3
#define FAILED_CALL 4

#if defined(BFLOAT16)
#define TOLERANCE 4e-3
#elif defined(FLOAT16)
#define TOLERANCE 5e-4
#else
#define TOLERANCE 1e-5
#endif

enum Draw { TOKENS, HEADS, DIM, REQUESTS, LAYOUT, LENGTH, LSE, VALUE, DELAY };

static PeerCall shared;
static uint64_t seed, calls;

// A function of its arguments alone, so that a rank knows the others' inputs without asking.
static uint32_t draw(uint64_t call, enum Draw what, int64_t rank, int64_t index) {
    uint64_t bits = seed << 56 ^ call << 24 ^ what << 20 ^ rank << 16 ^ index;
    for (int i = 0; i < 3; i++) bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15;
    return bits >> 32;
}

static float lse_of(uint64_t call, int64_t rank, int64_t row) {
    const float empty[] = {-INFINITY, INFINITY, NAN};
    uint32_t choice = draw(call, LSE, rank, row) % 32;
    return choice < 3 ? empty[choice] : 100 + choice / 8.f;
}

// Each request has one token, and the tokens after the last are padding.
static int row_counts(uint64_t call, const PeerCall *shape, int64_t rank, int64_t row) {
    int64_t token = row / shape->heads;
    return isfinite(lse_of(call, rank, row)) && token < shape->requests &&
           draw(call, LENGTH, rank, token) % 4;
}

// Exact in every dtype.
static float value_of(uint32_t row_draw, int64_t column) {
    return (row_draw + 37 * column) % 256 / 128.f - 1;
}

static element narrow(float value) { return NARROW((floats){value})[0]; }

static float widen(element value) { return WIDEN((elements){value})[0]; }

static void set_strides(int64_t *strides, int head_major, int64_t tokens, int64_t heads,
                        int64_t dim) {
    strides[0] = head_major ? dim : heads * dim;
    strides[1] = head_major ? tokens * dim : dim;
}

static int64_t at(const int64_t *strides, int64_t token, int64_t head) {
    return token * strides[0] + head * strides[1];
}

// Every buffer has its exact size, so AddressSanitizer sees the first byte too many.
static PeerCall make_call(uint64_t call, int64_t rank) {
    PeerCall c = shared;
    c.rank = rank;
    c.tokens = 1 + draw(call, TOKENS, 0, 0) % MAX_TOKENS;
    c.heads = c.world * (1 + draw(call, HEADS, 0, 0) % MAX_OWN_HEADS);
    c.dim = LANES * (1 + draw(call, DIM, 0, 0) % (MAX_DIM / LANES));
    c.requests = c.tokens - draw(call, REQUESTS, 0, 0) % 2;
    uint32_t layout = draw(call, LAYOUT, rank, 0);
    set_strides(c.partial_strides, layout & 1, c.tokens, c.heads, c.dim);
    set_strides(c.lse_strides, layout & 2, c.tokens, c.heads, 1);
    set_strides(c.out_strides, layout & 4, c.tokens, c.heads / c.world, c.dim);

    int64_t rows = c.tokens * c.heads;
    element *partial = malloc(rows * c.dim * sizeof(element));
    float *lse = malloc(rows * sizeof(float));
    for (int64_t row = 0; row < rows; row++) {
        lse[at(c.lse_strides, row / c.heads, row % c.heads)] = lse_of(call, rank, row);
        element *values = partial + at(c.partial_strides, row / c.heads, row % c.heads);
        uint32_t row_draw = draw(call, VALUE, rank, row), counts = row_counts(call, &c, rank, row);
        for (int64_t i = 0; i < c.dim; i++)
            values[i] = narrow(counts ? value_of(row_draw, i) : NAN);
    }
    int32_t *lens = malloc(c.requests * sizeof(int32_t));
    int32_t *starts = malloc((c.requests + 1) * sizeof(int32_t));
    for (int64_t i = 0; i < c.requests; i++) lens[i] = draw(call, LENGTH, rank, i) % 4;
    for (int64_t i = 0; i <= c.requests; i++) starts[i] = i;
    c.partial = partial, c.lse = lse, c.seq_lens = lens, c.query_starts = starts;
    size_t out_bytes = rows / c.world * c.dim * sizeof(element);
    c.out = memset(malloc(out_bytes), 0xff, out_bytes);
    return c;
}

static int row_is_right(uint64_t call, const PeerCall *c, int64_t token, int64_t own_head) {
    int64_t row = token * c->heads + c->rank * c->heads / c->world + own_head;
    double sums[MAX_DIM] = {0}, total = 0;
    for (int64_t rank = 0; rank < c->world; rank++) {
        if (!row_counts(call, c, rank, row)) continue;
        double weight = exp(lse_of(call, rank, row));
        uint32_t row_draw = draw(call, VALUE, rank, row);
        total += weight;
        for (int64_t i = 0; i < c->dim; i++) sums[i] += weight * value_of(row_draw, i);
    }
    const element *out = c->out + at(c->out_strides, token, own_head);
    for (int64_t i = 0; i < c->dim; i++)
        if (!(fabs(widen(out[i]) - (total ? sums[i] / total : 0)) <= TOLERANCE)) return 0;
    return 1;
}

// Mostly none or short, and now and then long enough to put the waiting ranks to sleep.
static void delay(uint32_t choice) {
    if (choice % 4096 == 0) nanosleep(&(struct timespec){.tv_nsec = 2 * YIELD_NS}, NULL);
    else if (choice % 4 == 0)
        for (int64_t end = ticks_now() + choice / 4 % 20000; ticks_now() < end;) {}
}

static void fail(int status, uint64_t call, int64_t rank, const char *what) {
    fprintf(stderr, "call %llu, rank %d: %s\n", (unsigned long long)call, (int)rank, what);
    _exit(status);
}

static void *run_rank(void *argument) {
    int64_t rank = (intptr_t)argument;
    for (uint64_t call = 0; call < calls; call++) {
        PeerCall c = make_call(call, rank);
        delay(draw(call, DELAY, rank, 0));
        int status = peer_merge(&c, NULL);
        if (status != PEER_OK) fail(FAILED_CALL, call, rank, peer_describe(status));
        for (int64_t token = 0; token < c.tokens; token++)
            for (int64_t head = 0; head < c.heads / c.world; head++)
                if (!row_is_right(call, &c, token, head))
                    fail(WRONG_RESULT, call, rank, "wrong result");
        const void *buffers[] = {c.partial, c.lse, c.out, c.seq_lens, c.query_starts};
        for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) free((void *)buffers[i]);
    }
    return NULL;
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    int64_t world = atoi(arguments[1]);
    calls = atoll(arguments[2]), seed = atoll(arguments[3]);
    int64_t row_bytes = MAX_DIM * sizeof(element) + sizeof(float);
    int64_t slot_bytes = SLOT_TOKENS * world * MAX_OWN_HEADS * row_bytes;
    shared = (PeerCall){
        .world = world, .slot_bytes = slot_bytes, .timeout_ms = TIMEOUT_MS, .lse_scale = 1};

    PeerHandle handles[PEER_MAX_RANKS];
    for (int64_t rank = 0; rank < world; rank++) {
        int status = peer_create(slot_bytes, 0, &shared.pools[rank], &handles[rank]);
        if (status != PEER_OK) fail(FAILED_CALL, 0, rank, peer_describe(status));
        // The tail would otherwise hide a row that overruns its slot.
        char *tail = shared.pools[rank] + pool_bytes(slot_bytes) - PEER_TAIL_BYTES;
        ASAN_POISON_MEMORY_REGION(tail, PEER_TAIL_BYTES);
    }
    pthread_t threads[PEER_MAX_RANKS];
    for (intptr_t rank = 0; rank < world; rank++)
        if (pthread_create(&threads[rank], NULL, run_rank, (void *)rank))
            fail(FAILED_CALL, 0, rank, "no thread");
    for (int64_t rank = 0; rank < world; rank++) pthread_join(threads[rank], NULL);

    printf("%llu\n", (unsigned long long)((PeerControl *)shared.pools[0])->ready);
    for (int64_t rank = 0; rank < world; rank++)
        if (peer_release(slot_bytes, shared.pools[rank], &handles[rank])) return FAILED_CALL;
    return 0;
}
