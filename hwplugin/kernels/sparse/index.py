"""The kernels of the index cache: store keys, and score them against the indexer's queries."""

import triton
import triton.language as tl

from hwplugin.kernels.mla.attention import look_up_pages, slot_offsets
from hwplugin.kernels.mla.columns import as_product
from hwplugin.kernels.mla.softmax import (
    FLOAT16_TOP,
    FLOAT32_EXPONENT,
    SMALLEST_MAGNITUDE,
    load_cache_scale,
    load_keys,
)
from hwplugin.kernels.sparse.shapes import SMALLEST_INDEX_PEAK

SMALLEST_PEAK = tl.constexpr(SMALLEST_INDEX_PEAK)
# e4m3 ends at 1.75 * 2**8. Added to a float32, this carries into the exponent above 1.75.
CARRY_ABOVE_E4M3 = tl.constexpr(0x1FFFFF)
E4M3_TOP_POWER = tl.constexpr(2.0**8)
E4M3_SMALLEST_NORMAL = tl.constexpr(2.0**-6)
# The last place of this float32 is e4m3's smallest step, so adding it rounds a subnormal.
SUBNORMAL_ROUNDER = tl.constexpr(2.0**14)
DROPPED_BITS = tl.constexpr(20)
UNDER_HALF_A_STEP = tl.constexpr(2**19 - 1)
BIAS_DIFFERENCE = tl.constexpr((127 - 7) << 3)
E4M3_SIGN = tl.constexpr(0x80)
# Triton deals a product's columns to the warps in runs of this many. The queries are ordered so
# that the runs go round the rows, and all of a row's heads come to the same warps.
RUN_HEADS = tl.constexpr(8)


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """The bytes of float32 values within range, rounded to even, with no need of an fp8 type."""
    sizes = tl.abs(values)
    bits = sizes.to(tl.int32, bitcast=True)
    bits += ((bits >> DROPPED_BITS) & 1) + UNDER_HALF_A_STEP
    subnormal = (sizes + SUBNORMAL_ROUNDER).to(tl.int32, bitcast=True)
    code = tl.where(
        sizes < E4M3_SMALLEST_NORMAL, subnormal, (bits >> DROPPED_BITS) - BIAS_DIFFERENCE
    )
    return (code | tl.where(values.to(tl.int32, bitcast=True) < 0, E4M3_SIGN, 0)).to(tl.uint8)


@triton.jit
def power_scale(values: tl.tensor, SMALLEST: tl.constexpr) -> tl.tensor:
    """For each row, the least power of two that brings it, and SMALLEST, into e4m3's range."""
    peak = tl.maximum(tl.max(tl.abs(values), 1), SMALLEST)[:, None]
    power = (peak.to(tl.int32, bitcast=True) + CARRY_ABOVE_E4M3) & FLOAT32_EXPONENT
    return power.to(tl.float32, bitcast=True) * (1.0 / E4M3_TOP_POWER)


@triton.jit
def store_index_keys(
    values: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    slot: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Store [tokens, dim] at [tokens, 1] slots, leaving out those of slot -1."""
    DIM: tl.constexpr = values.shape[1]
    page = cache + slot // PAGE_SIZE * page_stride
    if cache.dtype.element_ty == tl.uint8:
        values = values.to(tl.float32)
        scale = power_scale(values, SMALLEST_PEAK)
        scales = (page + PAGE_SIZE * DIM).to(tl.pointer_type(tl.float32))
        tl.store(scales + slot % PAGE_SIZE, scale, slot >= 0)
        values = to_e4m3(values * tl.div_rn(1.0, scale))
    tl.store(page + slot % PAGE_SIZE * TOKEN_STRIDE + tl.arange(0, DIM)[None, :], values, slot >= 0)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def index_write_kernel(
    keys: tl.tensor,
    key_stride: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Grid: (groups of tokens)."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, DIM)[None, :]
    slot = tl.load(slots + token, token < tokens, other=-1)
    values = tl.load(keys + token * key_stride + column, slot >= 0, other=0.0)
    store_index_keys(values, cache, page_stride, slot, TOKEN_STRIDE, PAGE_SIZE)


@triton.jit
def _load_heads(
    starts: tl.tensor, real: tl.tensor, DIM: tl.constexpr, DOT: tl.constexpr
) -> tl.tuple:
    """The queries as DOT, and for each head the power of two that restores its size.

    Waiting for one factor for all heads would keep them in registers twice, and spill.
    """
    heads = tl.load(starts[:, None] + tl.arange(0, DIM)[None, :], real[:, None], other=0.0)
    unit = 1.0
    if heads.dtype != DOT:
        largest = tl.maximum(tl.max(tl.abs(heads), 1).to(tl.float32), SMALLEST_MAGNITUDE)
        exponent = largest.to(tl.int32, bitcast=True) & FLOAT32_EXPONENT
        unit = exponent.to(tl.float32, bitcast=True) * (1.0 / FLOAT16_TOP)
        heads = (heads * (1.0 / unit)[:, None]).to(DOT)
    return heads, unit


@triton.jit
def _weigh_products(
    keys: tl.tensor, queries: tl.tensor, weights: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """The [rows, keys] scores. With heads as the product's columns, a thread sums its own."""
    KEYS: tl.constexpr = keys.shape[0]
    RUNS: tl.constexpr = queries.shape[0] // (ROWS * RUN_HEADS)
    products = tl.dot(keys, tl.trans(queries))
    if ROWS == 1:
        # In a chain of products, Triton gives each warp keys of its own, so none waits for another.
        products = as_product(products, keys.dtype)
    weighted = tl.maximum(products, 0.0) * weights[None, :]
    return tl.trans(tl.sum(tl.sum(weighted.reshape(KEYS, RUNS, ROWS, RUN_HEADS), 1), 2))


@triton.jit(
    do_not_specialize=["weight_stride", "table_stride", "rows"],
    do_not_specialize_on_alignment=["weights", "requests", "key_counts", "block_table"],
)
def index_scores_kernel(
    queries: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    requests: tl.tensor,
    key_counts: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """Grid: (groups of rows, workers). A group's rows of one request share each load of keys.

    Only the scores that a row may see are written. SCALE_STRIDE is 0 if the keys have no scales.
    """
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    row = first_row + tl.arange(0, ROWS)
    key_count = tl.load(key_counts + row, row < rows, other=0)
    request = tl.load(requests + row, row < rows, other=0)
    longest = tl.max(key_count)
    stretch = tl.maximum(tl.cdiv(longest, tl.num_programs(1) * TILE_KEYS) * TILE_KEYS, LEAST_KEYS)
    start = tl.program_id(1) * stretch
    if start >= longest:
        return

    entry = tl.arange(0, ROWS * TILE_HEADS)
    entry_row = first_row + entry // RUN_HEADS % ROWS
    head = (entry // (RUN_HEADS * ROWS) * RUN_HEADS + entry % RUN_HEADS).to(tl.int64)
    real = (head < HEADS) & (tl.load(key_counts + entry_row, entry_row < rows, other=0) > 0)
    starts = queries + entry_row * row_stride + head * head_stride
    tile, unit = _load_heads(starts, real, DIM, DOT)
    weight = tl.load(weights + entry_row * weight_stride + head, real, other=0.0).to(tl.float32)
    weight *= unit * load_cache_scale(cache, None)

    waiting = tl.where(key_count > start, tl.minimum(key_count, start + stretch), 0)
    while tl.max(waiting) > 0:
        served = tl.max(tl.where(waiting > 0, request, 0))
        stops = tl.where(request == served, waiting, 0)
        waiting -= stops
        stop = tl.max(stops)
        table_row = block_table + served.to(tl.int64) * table_stride
        pages = look_up_pages(table_row, start, stop, PAGE_SIZE, TILE_KEYS)
        # Addresses hoisted out of this loop would spill with four rows of 64 heads.
        for base in tl.range(start, stop, TILE_KEYS, num_stages=3, disable_licm=True):
            key = base + tl.arange(0, TILE_KEYS)
            offsets = slot_offsets(pages, base, page_stride, TOKEN_STRIDE, PAGE_SIZE, TILE_KEYS)
            keys = load_keys(cache + offsets, key < stop, 0, DIM, DOT)
            found = _weigh_products(keys, tile, weight, ROWS)
            if SCALE_STRIDE > 0:
                offsets = slot_offsets(pages, base, page_stride, SCALE_STRIDE, PAGE_SIZE, TILE_KEYS)
                scales = cache + PAGE_SIZE * TOKEN_STRIDE + offsets
                found *= tl.load(scales.to(tl.pointer_type(tl.float32)), key < stop, other=0.0)[
                    None, :
                ]
            pages = look_up_pages(table_row, base + TILE_KEYS, stop, PAGE_SIZE, TILE_KEYS)
            visible = key[None, :] < stops[:, None]
            tl.store(scores + row[:, None] * score_stride + key[None, :], found, visible)
