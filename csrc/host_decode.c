/* Grouped-query decode attention on the CPU, reading the paged cache where it lies.
 *
 * Built with -DDIM=<head size> and -DBF16=<0 or 1>. All arithmetic is in float32.
 */

#include <math.h>
#include <stdint.h>
#include <string.h>

/* A chunk's keys and values stay in the L1 cache while every head of the group reads them. */
enum { CHUNK = 32, CACHE_LINE = 64 };

/* gcc's own vectors, because it does not keep plain loops over DIM in registers. */
#define LANES (DIM % 16 ? DIM & -DIM : 16)
enum { VECTORS = DIM / LANES };
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

#if BF16
typedef uint16_t element;

static inline floats load(const element *address) {
    words bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = address[lane];
    return (floats)(bits << 16);
}

/* Rounds to nearest, ties to even. */
static inline element narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#else
typedef float element;

static inline floats load(const element *address) {
    floats values;
    memcpy(&values, address, sizeof values);
    return values;
}

static inline element narrow(float value) { return value; }
#endif

/* exp(x) for x <= 0, in a form that vectorises. libm's only does under -ffast-math. */
static inline float exp_negative(float x) {
    const float log2_e = 1.44269504f, ln_2 = 0.693147181f, smallest_exponent = -126.0f;
    float power = x * log2_e;
    power = power > smallest_exponent ? power : smallest_exponent;
    int32_t whole = (int32_t)(power - 0.5f);
    float r = (power - whole) * ln_2;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
    float taylor = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    int32_t bits = (whole + 127) << 23;
    float two_to_whole;
    memcpy(&two_to_whole, &bits, sizeof two_to_whole);
    return taylor * two_to_whole;
}

static inline float sum_lanes(floats values) {
    words lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
#pragma GCC unroll 4
    for (int half = LANES / 2; half; half /= 2) values += __builtin_shuffle(values, lanes ^ half);
    return values[0];
}

typedef struct {
    floats query[VECTORS], weighted[VECTORS];
    float peak, total;
} head_state;

/* One step of the online softmax. Each of `rows` is a key followed by its value. */
static inline void absorb(head_state *state, const element **rows, int count, float soft_cap) {
    head_state head = *state;
    float scores[CHUNK], peak = head.peak, total = 0;
    for (int key = 0; key < count; key++) {
        floats products = {0};
        for (int v = 0; v < VECTORS; v++) products += head.query[v] * load(rows[key] + v * LANES);
        scores[key] = sum_lanes(products);
    }
    if (soft_cap)
        for (int key = 0; key < count; key++) scores[key] = soft_cap * tanhf(scores[key] / soft_cap);
    for (int key = count; key < CHUNK; key++) scores[key] = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (int key = 0; key < CHUNK; key++) peak = scores[key] > peak ? scores[key] : peak;
    for (int key = 0; key < CHUNK; key++) scores[key] = exp_negative(scores[key] - peak);

    float decay = exp_negative(head.peak - peak);
    for (int v = 0; v < VECTORS; v++) head.weighted[v] *= decay;
    for (int key = 0; key < count; key++) {
        total += scores[key];
        for (int v = 0; v < VECTORS; v++)
            head.weighted[v] += scores[key] * load(rows[key] + DIM + v * LANES);
    }
    head.total = head.total * decay + total;
    head.peak = peak;
    *state = head;
}

/* query and output are [requests, kv_heads, group, DIM], cache is [slots, kv_heads, 2 * DIM], and
 * slots and bias are [requests, keys]. All are contiguous. A request's hidden keys come first.
 */
void decode(const element *query, const element *cache, const int64_t *slots, const element *bias,
            element *output, int64_t requests, int64_t keys, int64_t kv_heads, int64_t group,
            float scale, float soft_cap, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t job = 0; job < requests * kv_heads; job++) {
        const int64_t request = job / kv_heads, row_stride = kv_heads * 2 * DIM;
        const int64_t *slot = slots + request * keys;
        const element *first_row = cache + job % kv_heads * 2 * DIM;
        head_state heads[group];
        for (int64_t head = 0; head < group; head++) {
            heads[head] = (head_state){.peak = -INFINITY};
            for (int v = 0; v < VECTORS; v++)
                heads[head].query[v] = load(query + (job * group + head) * DIM + v * LANES) * scale;
        }

        int64_t key = 0;
        while (key < keys && bias[request * keys + key] != 0) key++;
        while (key < keys) {
            const element *rows[CHUNK];
            int count = 0;
            for (; count < CHUNK && key < keys; count++, key++) {
                rows[count] = first_row + slot[key] * row_stride;
                for (size_t byte = 0; byte < 2 * DIM * sizeof(element); byte += CACHE_LINE)
                    __builtin_prefetch((const char *)rows[count] + byte);
            }
            for (int64_t head = 0; head < group; head++)
                absorb(&heads[head], rows, count, soft_cap);
        }

        for (int64_t head = 0; head < group; head++)
            for (int d = 0; d < DIM; d++)
                output[(job * group + head) * DIM + d] =
                    narrow(heads[head].weighted[d / LANES][d % LANES] / heads[head].total);
    }
}
