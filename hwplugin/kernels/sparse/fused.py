"""The two kernels that do all of a sparse MLA layer's norms, ropes, casts and cache writes.

Arguments that belong together travel as tuples, which `sparse_inputs_triton` puts together.
"""

import triton
import triton.language as tl

from hwplugin.kernels.sparse import shapes as sparse_shapes
from hwplugin.kernels.sparse.index import power_scale, store_index_keys, to_e4m3

E4M3_MAX = tl.constexpr(sparse_shapes.E4M3_MAX)
PACKED_GROUP = tl.constexpr(sparse_shapes.PACKED_GROUP)
SMALLEST_PACKED_PEAK = tl.constexpr(sparse_shapes.SMALLEST_PACKED_SCALE * sparse_shapes.E4M3_MAX)
BFLOAT16_DROPPED_BITS = tl.constexpr(16)
UNDER_HALF_A_BFLOAT16_STEP = tl.constexpr(2**15 - 1)
# The programs of `prepare_keys_kernel` that have each job.
NORMALISES_QUERIES, WRITES_LATENTS = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To nearest even. For bfloat16 that is spelled out, since the interpreter would cut off."""
    if tl.bfloat16 == DTYPE:
        bits = values.to(tl.int32, bitcast=True)
        carry = ((bits >> BFLOAT16_DROPPED_BITS) & 1) + UNDER_HALF_A_BFLOAT16_STEP
        bits += tl.where(values == values, carry, 0)  # a carry could turn NaN into zero
        result = (bits >> BFLOAT16_DROPPED_BITS).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(DTYPE)
    return result


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, _rounded(values, pointers.dtype.element_ty), mask)


@triton.jit
def _rms_norm(
    starts: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    values = _load(starts + column, real & (column < WIDTH))
    mean_square = tl.sum(values * values, 1)[:, None] / WIDTH
    return values * tl.rsqrt(mean_square + epsilon) * _load(weight + column, column < WIDTH)


@triton.jit
def _rope_terms(
    table: tl.tensor,
    position: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    ROPE: tl.constexpr,
    NEOX: tl.constexpr,
) -> tl.tuple:
    """Each column's partner, and the factors on its own value and on the partner's.

    Columns from ROPE on stay as they are.
    """
    DISTANCE: tl.constexpr = ROPE // 2 if NEOX else 1
    angles = table + position * ROPE + (column % DISTANCE if NEOX else column // 2)
    turns = real & (column < ROPE)
    cos = tl.where(column < ROPE, _load(angles, turns), 1.0)
    sin = _load(angles + ROPE // 2, turns)
    return column ^ DISTANCE, cos, tl.where((column & DISTANCE) == 0, -sin, sin)


@triton.jit
def _rotated(
    starts: tl.tensor,
    real: tl.tensor,
    table: tl.tensor,
    position: tl.tensor,
    ROPE: tl.constexpr,
    NEOX: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, ROPE)[None, :]
    partner, cos, sin = _rope_terms(table, position, real, column, ROPE, NEOX)
    return _load(starts + column, real) * cos + _load(starts + partner, real) * sin


@triton.jit
def _store_packed(row: tl.tensor, real: tl.tensor, latent: tl.tensor, rope: tl.tensor) -> None:
    TOKENS: tl.constexpr = latent.shape[0]
    LATENT: tl.constexpr = latent.shape[1]
    GROUPS: tl.constexpr = LATENT // PACKED_GROUP
    groups = latent.reshape(TOKENS * GROUPS, PACKED_GROUP)
    scale = power_scale(groups, SMALLEST_PACKED_PEAK)
    codes = to_e4m3(groups * tl.div_rn(1.0, scale)).reshape(TOKENS, LATENT)
    tl.store(row + tl.arange(0, LATENT)[None, :], codes, real)
    scales = (row + LATENT).to(tl.pointer_type(tl.float32))
    tl.store(scales + tl.arange(0, GROUPS)[None, :], scale.reshape(TOKENS, GROUPS), real)
    ropes = (scales + GROUPS).to(tl.pointer_type(tl.bfloat16))
    _store(ropes + tl.arange(0, rope.shape[1])[None, :], rope, real)


@triton.jit
def _store_scaled(
    start: tl.tensor, real: tl.tensor, values: tl.tensor, cache_scale: tl.tensor
) -> None:
    pointers = start + tl.arange(0, values.shape[1])[None, :]
    if cache_scale is None:
        _store(pointers, values, real)
    else:
        scaled = tl.minimum(tl.maximum(values / tl.load(cache_scale), -E4M3_MAX), E4M3_MAX)
        tl.store(pointers, to_e4m3(scaled), real)


@triton.jit
def _write_latents(
    keys: tl.tuple,
    token: tl.tensor,
    position: tl.tensor,
    slot: tl.tensor,
    cache_scale: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    NEOX: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    values, stride, weight, epsilon, table, cache, page_stride, token_stride = keys
    real = slot >= 0
    starts = values + token * stride
    latent = _rms_norm(starts, real, weight, epsilon, tl.arange(0, LATENT)[None, :], LATENT)
    rope = _rotated(starts + LATENT, real, table, position, ROPE, NEOX)
    row = cache + slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * token_stride
    if cache.dtype.element_ty == tl.uint8 and cache_scale is None:
        _store_packed(row, real, latent, rope)
    else:
        _store_scaled(row, real, latent, cache_scale)
        _store_scaled(row + LATENT, real, rope, cache_scale)


@triton.jit
def _write_index_keys(
    keys: tl.tuple,
    token: tl.tensor,
    position: tl.tensor,
    slot: tl.tensor,
    bias: tl.tensor,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    NEOX: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    values, stride, weight, epsilon, table, cache, page_stride, token_stride = keys
    real = slot >= 0
    starts = values + token * stride
    column = tl.arange(0, DIM)[None, :]
    partner, cos, sin = _rope_terms(table, position, real, column, ROPE, NEOX)
    own = _load(starts + column, real)
    mean = tl.sum(own, 1)[:, None] / DIM
    own -= mean
    factor = tl.rsqrt(tl.sum(own * own, 1)[:, None] / DIM + epsilon)
    own = own * factor * tl.load(weight + column) + tl.load(bias + column)
    other = _load(starts + partner, real) - mean
    other = other * factor * tl.load(weight + partner) + tl.load(bias + partner)
    key = own * cos + other * sin
    if cache.dtype.element_ty != tl.uint8:
        key = _rounded(key, cache.dtype.element_ty)
    store_index_keys(key, cache, page_stride, slot, token_stride, PAGE_SIZE)


@triton.jit(
    do_not_specialize=["tokens", "latent_count", "index_count"],
    do_not_specialize_on_alignment=["positions", "latent_slots", "index_slots", "cache_scale"],
)
def prepare_keys_kernel(
    positions: tl.tensor,
    tokens: tl.tensor,
    q_lora: tl.tensor,
    q_stride: tl.tensor,
    q_weight: tl.tensor,
    q_epsilon: tl.tensor,
    q_out: tl.tensor,
    Q_WIDTH: tl.constexpr,
    Q_LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    latents: tl.tuple = None,
    latent_slots: tl.tensor = None,
    latent_count: tl.tensor = 0,
    cache_scale: tl.tensor = None,
    LATENT: tl.constexpr = 0,
    ROPE: tl.constexpr = 0,
    NEOX: tl.constexpr = False,
    PAGE_SIZE: tl.constexpr = 0,
    index: tl.tuple = None,
    index_slots: tl.tensor = None,
    index_count: tl.tensor = 0,
    index_bias: tl.tensor = None,
    INDEX_DIM: tl.constexpr = 0,
    INDEX_ROPE: tl.constexpr = 0,
    INDEX_NEOX: tl.constexpr = False,
    INDEX_PAGE_SIZE: tl.constexpr = 0,
) -> None:
    """Grid: (groups of tokens, jobs). An e4m3 latent cache with no `cache_scale` is packed."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    real = token < tokens
    position = tl.load(positions + token, real, other=0).to(tl.int64)
    if tl.program_id(1) == NORMALISES_QUERIES:
        column = tl.arange(0, Q_LANES)[None, :]
        normed = _rms_norm(q_lora + token * q_stride, real, q_weight, q_epsilon, column, Q_WIDTH)
        _store(q_out + token * Q_WIDTH + column, normed, real & (column < Q_WIDTH))
    elif tl.program_id(1) == WRITES_LATENTS:
        if latents is not None:
            slot = tl.load(latent_slots + token, real & (token < latent_count), other=-1)
            _write_latents(
                latents, token, position, slot, cache_scale, LATENT, ROPE, NEOX, PAGE_SIZE
            )
    elif index is not None:
        slot = tl.load(index_slots + token, real & (token < index_count), other=-1)
        _write_index_keys(
            index,
            token,
            position,
            slot,
            index_bias,
            INDEX_DIM,
            INDEX_ROPE,
            INDEX_NEOX,
            INDEX_PAGE_SIZE,
        )


@triton.jit
def _locate_heads(
    tile: tl.tensor, positions: tl.tensor, tokens: tl.tensor, heads: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """The token, head, presence and position of a tile's rows, each as [ROWS, 1]."""
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    token = (row // heads).to(tl.int64)
    real = token < tokens
    position = tl.load(positions + token, real, other=0).to(tl.int64)
    return token, (row % heads).to(tl.int64), real, position


@triton.jit(
    do_not_specialize=["tokens", "heads", "index_heads"],
    do_not_specialize_on_alignment=["positions"],
)
def rotate_queries_kernel(
    positions: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    queries: tl.tuple,
    plain: tl.tuple,
    rotated: tl.tuple,
    table: tl.tensor,
    PLAIN: tl.constexpr,
    PLAIN_LANES: tl.constexpr,
    ROPE: tl.constexpr,
    NEOX: tl.constexpr,
    ROWS: tl.constexpr,
    index: tl.tuple = None,
    index_heads: tl.tensor = 0,
    index_table: tl.tensor = None,
    INDEX_ROPE: tl.constexpr = 0,
    INDEX_NEOX: tl.constexpr = False,
) -> None:
    """Grid: (tiles of the queries' heads, then of the indexer's).

    A tuple is a tensor with the strides of its tokens and of its heads.
    """
    index_tile = tl.program_id(0) - tl.cdiv(tokens * heads, ROWS)
    if index_tile < 0:
        token, head, real, position = _locate_heads(
            tl.program_id(0), positions, tokens, heads, ROWS
        )
        starts = _head_starts(queries, token, head)
        column = tl.arange(0, PLAIN_LANES)[None, :]
        inside = real & (column < PLAIN)
        tl.store(
            _head_starts(plain, token, head) + column, tl.load(starts + column, inside), inside
        )
        rope = _rotated(starts + PLAIN, real, table, position, ROPE, NEOX)
        _store(_head_starts(rotated, token, head) + tl.arange(0, ROPE)[None, :], rope, real)
    elif index is not None:
        token, head, real, position = _locate_heads(
            index_tile, positions, tokens, index_heads, ROWS
        )
        starts = _head_starts(index, token, head)
        turned = _rotated(starts, real, index_table, position, INDEX_ROPE, INDEX_NEOX)
        tl.debug_barrier()  # another warp may still have to read what this one overwrites
        _store(starts + tl.arange(0, INDEX_ROPE)[None, :], turned, real)


@triton.jit
def _head_starts(heads: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    values, token_stride, head_stride = heads
    return values + token * token_stride + head * head_stride
