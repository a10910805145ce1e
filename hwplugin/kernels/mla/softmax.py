"""Online softmax over tiles of the latent cache, whichever way the tiles' slots were chosen.

Queries, keys and the weighted sum of values are tuples of column strips; queries and keys have
the rope part as one more strip. Triton loads a whole operand into registers before a product, so
narrow strips are what keeps the kernel from spilling.
"""

import math

import triton
import triton.language as tl

from hwplugin.kernels.mla.columns import multiply_by_columns
from hwplugin.kernels.mla.shapes import PACKED_GROUP, PACKED_LATENT

LN_2 = tl.constexpr(math.log(2))
LOG2_E = tl.constexpr(math.log2(math.e))
# A finite floor for the running maximum, so that a query with no key never computes inf - inf.
NO_SCORE = tl.constexpr(-1e30)
MMA_ROWS = tl.constexpr(16)
# Up to this many scores, each warp has one tensor-core accumulator and would wait on its latency.
FEW_SCORES = tl.constexpr(512)
# How far, in powers of two, a score may pass a maximum that is not raised. float16 has the room.
PEAK_SLACK = tl.constexpr(8.0)

# Where e4m3's sign and magnitude go in a pair of float16. The exponent biases differ by 8.
E4M3_SIGNS = tl.constexpr(0x80008000)
E4M3_MAGNITUDES = tl.constexpr(0x3F803F80)
E4M3_REBIAS = tl.constexpr(256.0)
E4M3_PER_WORD = tl.constexpr(4)
# In an fp8_ds_mla token, the float32 word at which the scales start, and how many there are.
FIRST_SCALE = tl.constexpr(PACKED_LATENT // 4)
SCALE_COUNT = tl.constexpr(PACKED_LATENT // PACKED_GROUP)

FLOAT32_EXPONENT = tl.constexpr(0x7F800000)
FLOAT16_TOP = tl.constexpr(2.0**14)
SMALLEST_MAGNITUDE = tl.constexpr(2.0**-64)


@triton.jit
def _load_rows(
    starts: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    pointers = starts[:, None] + tl.arange(0, WIDTH)[None, :]
    return tl.load(pointers, mask=present[:, None], other=0.0, cache_modifier=POLICY)


@triton.jit
def load_queries(
    latent_starts: tl.tensor,
    rope_starts: tl.tensor,
    real: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    STRIPS: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tuple:
    """Return a tile's queries as strips of DOT, and the factor that restores their size."""
    WIDTH: tl.constexpr = LATENT // STRIPS
    queries: tl.tuple = ()
    for strip in tl.static_range(STRIPS):
        queries += (_load_rows(latent_starts + strip * WIDTH, real, WIDTH, ""),)
    if ROPE > 0:
        queries += (_load_rows(rope_starts, real, ROPE, ""),)
    unit = 1.0
    if queries[0].dtype != DOT:
        # A power of two brings bfloat16 into float16's range without rounding it.
        largest = tl.full([], SMALLEST_MAGNITUDE, tl.float32)
        for strip in tl.static_range(len(queries)):
            largest = tl.maximum(largest, tl.max(tl.abs(queries[strip])))
        exponent = largest.to(tl.int32, bitcast=True) & FLOAT32_EXPONENT
        unit = exponent.to(tl.float32, bitcast=True) * (1.0 / FLOAT16_TOP)
        narrowed: tl.tuple = ()
        for strip in tl.static_range(len(queries)):
            narrowed += ((queries[strip] * (1.0 / unit)).to(DOT),)
        queries = narrowed
    return queries, unit


@triton.jit
def load_cache_scale(cache: tl.tensor, cache_scale: tl.tensor) -> tl.tensor:
    """The factor that turns the keys of `absorb_tile` into the model's."""
    factor = 1.0 if cache_scale is None else tl.load(cache_scale)
    if cache.dtype.element_ty == tl.int32:
        factor *= E4M3_REBIAS
    return factor


@triton.jit
def _widen_odd_bytes(words: tl.tensor) -> tl.tuple:
    """Bytes 1 and 3 of each word, read as e4m3, as two float16 that are E4M3_REBIAS too small."""
    pair = (words & E4M3_SIGNS) | ((words >> 1) & E4M3_MAGNITUDES)
    low = pair.to(tl.uint16).to(tl.float16, bitcast=True)
    return low, (pair >> 16).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def load_keys(
    slots: tl.tensor,
    present: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    DOT: tl.constexpr,
    scales: tl.tensor = None,
) -> tl.tensor:
    """An int32 cache is packed e4m3, for cards that lack the type. `scales` has one per key."""
    STORED: tl.constexpr = slots.dtype.element_ty
    if tl.int32 == STORED:
        words = _load_rows(slots + FIRST // E4M3_PER_WORD, present, WIDTH // E4M3_PER_WORD, ".cg")
        words = words.to(tl.uint32, bitcast=True)
        byte0, byte2 = _widen_odd_bytes(words << 8)
        byte1, byte3 = _widen_odd_bytes(words)
        keys = tl.join(tl.join(byte0, byte2), tl.join(byte1, byte3))
    else:
        keys = _load_rows(slots + FIRST, present, WIDTH, ".cg")
    if scales is not None:
        keys = keys.to(DOT).reshape(slots.shape[0], WIDTH) * scales.to(DOT)[:, None]
    if STORED.is_int32() or STORED.is_fp8():
        # Reducing over one element costs nothing, and makes Triton widen the tile once. Otherwise
        # every warp widens its own copy for each product, reading it a byte at a time.
        keys = tl.sum(keys.to(DOT).reshape(slots.shape[0], WIDTH, 1), 2)
    return keys.to(DOT)


@triton.jit
def _load_packed_keys(
    slots: tl.tensor,
    present: tl.tensor,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tuple:
    """The strips of fp8_ds_mla tokens. A strip is as wide as the group that shares a scale."""
    scale_starts = slots.to(tl.pointer_type(tl.float32)) + FIRST_SCALE
    keys: tl.tuple = ()
    for strip in tl.static_range(SCALE_COUNT):
        scales = tl.load(scale_starts + strip, mask=present, other=0.0)
        scales *= load_cache_scale(slots, None)
        keys += (load_keys(slots, present, strip * WIDTH, WIDTH, DOT, scales),)
    rope_starts = (scale_starts + SCALE_COUNT).to(tl.pointer_type(tl.bfloat16))
    ropes = _load_rows(rope_starts, present, ROPE, ".cg")
    keys += (ropes.to(tl.float32).to(DOT),)
    return keys


@triton.jit
def _sum_products(
    left: tl.tuple, right: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    product = tl.dot(left[FIRST], tl.trans(right[FIRST]))
    for strip in tl.static_range(FIRST + STEP, len(left), STEP):
        product = tl.dot(left[strip], tl.trans(right[strip]), product)
    return product


@triton.jit
def _multiply(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """left @ right.T, over all strips."""
    if len(left) > 1 and left[0].shape[0] * right[0].shape[0] <= FEW_SCORES:
        product = _sum_products(left, right, 0, 2) + _sum_products(left, right, 1, 2)
    else:
        product = _sum_products(left, right, 0, 1)
    return product


@triton.jit
def start_softmax(queries: tl.tuple, TILE_KEYS: tl.constexpr, STRIPS: tl.constexpr) -> tl.tuple:
    """The running maximum, sum and weighted values before any key."""
    COUNT: tl.constexpr = queries[0].shape[0]
    weighted: tl.tuple = ()
    for _ in tl.static_range(STRIPS):
        weighted += (tl.full(queries[0].shape, 0.0, tl.float32),)
    # In a narrow tile the warps divide the keys, and summing over them can wait until the end.
    total = tl.full([COUNT, 1 if COUNT > MMA_ROWS else TILE_KEYS], 0.0, tl.float32)
    return tl.full([COUNT], NO_SCORE, tl.float32), total, weighted


@triton.jit
def _rescale(strips: tl.tuple, factor: tl.tensor) -> tl.tuple:
    rescaled: tl.tuple = ()
    for strip in tl.static_range(len(strips)):
        rescaled += (strips[strip] * factor,)
    return rescaled


@triton.jit
def absorb_tile(
    queries: tl.tuple,
    score_scale: tl.tensor,
    slots: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tuple,
    PACKED: tl.constexpr = False,
    LAZY_RESCALE: tl.constexpr = False,
) -> tl.tuple:
    """Fold the cache rows at `slots` into the running maximum, sum and weighted values.

    Rows that are not `present` are never read. `visible` is [queries, keys], and `score_scale`
    gives scores in base 2. The queries are as they were loaded, or from `deal_queries`.
    """
    COUNT: tl.constexpr = weighted[0].shape[0]
    WIDTH: tl.constexpr = weighted[0].shape[1]
    WIDE: tl.constexpr = COUNT > MMA_ROWS
    LAST_WIDTH: tl.constexpr = queries[len(queries) - 1].numel // COUNT
    DOT: tl.constexpr = queries[0].dtype
    keys: tl.tuple = ()
    if PACKED:
        keys = _load_packed_keys(slots, present, WIDTH, LAST_WIDTH, DOT)
    else:
        for strip in tl.static_range(len(queries) - 1):
            keys += (load_keys(slots, present, strip * WIDTH, WIDTH, DOT),)
        keys += (load_keys(slots, present, (len(queries) - 1) * WIDTH, LAST_WIDTH, DOT),)
    if len(queries[0].shape) == 3:
        scores = multiply_by_columns(queries, keys)
    else:
        # Triton deals a product's columns to the warps, 8 each. With too few columns warps repeat
        # one another's work, so the longer side of the tile goes there.
        scores = tl.trans(_multiply(keys, queries)) if WIDE else _multiply(queries, keys)
    scores = tl.where(visible, scores * score_scale, float("-inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1))
    if LAZY_RESCALE:
        new_peak = tl.where(new_peak > peak + PEAK_SLACK, new_peak, peak)
    decay = tl.exp2(peak - new_peak)[:, None]
    # Rescaling first lets the weights reuse the shared memory that `decay` passes through. The
    # widest fp8 tile fills a 99 KiB card to the byte.
    if not LAZY_RESCALE or tl.min(decay) < 1.0:
        weighted = _rescale(weighted, decay)
    weights = tl.exp2(scores - new_peak[:, None])
    total = total * decay + (tl.sum(weights, 1)[:, None] if WIDE else weights)
    updated: tl.tuple = ()
    for strip in tl.static_range(len(weighted)):
        updated += (tl.dot(weights.to(DOT), keys[strip], weighted[strip]),)
    return new_peak, total, updated


@triton.jit
def normalizer(peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Return 1 / total and the base-2 LSE. With no key they are finite and -inf."""
    safe_total = tl.where(total == 0, 1.0, total)
    return 1.0 / safe_total, tl.where(total == 0, float("-inf"), peak + tl.log2(safe_total))
