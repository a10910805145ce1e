"""The kernel that finds each row's best tokens, exactly and in a fixed order.

A token's merit is one positive int64: its score's bits above its inverted position. So no two are
equal, and 0 can stand for no token. A row is read in tiles of LANES, at least twice COUNT. The
best of each lane give a floor that few tokens reach, and those few are then judged in registers.
"""

import triton
import triton.language as tl

from hwplugin.kernels.sparse import shapes as sparse_shapes

NO_TOKEN = tl.constexpr(sparse_shapes.NO_TOKEN)
LOW_BITS = tl.constexpr(31)
LOW_MASK = tl.constexpr(2**31 - 1)
TOP_BIT = tl.constexpr(2**62)
# A shorter stretch of a row is not worth a program of its own.
LEAST_TILES = tl.constexpr(2)
# Rows of scores are padded to a multiple of this, so that they can be loaded as vectors.
VECTOR = tl.constexpr(4)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Turns a float32's bits into an int32 of the same order, and back."""
    return tl.where(bits < 0, bits ^ LOW_MASK, bits)


@triton.jit
def _load_merits(
    scores: tl.tensor,
    positions: tl.tensor,
    row_start: tl.tensor,
    shard_stride: tl.tensor,
    column: tl.tensor,
    length: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Without `positions`, a column is a key. With them, each COUNT columns are one shard's."""
    present = column < length
    if positions is None:
        offset, position, readable = row_start + column, column, column // VECTOR * VECTOR < length
    else:
        offset = row_start + (column // COUNT).to(tl.int64) * shard_stride + column % COUNT
        position, readable = tl.load(positions + offset, present, other=0), present
    score = tl.load(scores + offset, readable, other=0.0)
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    order = _flip_negatives(bits).to(tl.int64) + LOW_MASK
    merit = (order << LOW_BITS) | (position ^ LOW_MASK)
    return tl.where(present & (score > float("-inf")), merit, 0)


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 1)[:, None]


@triton.jit
def _find_floor(merits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """By bisection, a merit that exactly COUNT reach, or else all that there are."""
    floor = tl.full([merits.shape[0], 1], 0, tl.int64)
    reaching = _count(merits > 0)
    bit = tl.full([], TOP_BIT, tl.int64)
    while (tl.max(reaching) > COUNT) & (bit > 0):
        tried = _count(merits >= floor + bit)
        floor = tl.where(tried >= COUNT, floor + bit, floor)
        reaching = tl.where(tried >= COUNT, tried, reaching)
        bit >>= 1
    return tl.maximum(floor, 1)


@triton.jit(
    do_not_specialize=["shard_stride", "shards", "rows", "rank"],
    do_not_specialize_on_alignment=["key_counts", "best_scores", "best_positions"],
)
def select_kernel(
    scores: tl.tensor,
    positions: tl.tensor,
    row_stride: tl.tensor,
    shard_stride: tl.tensor,
    shards: tl.tensor,
    key_counts: tl.tensor,
    rows: tl.tensor,
    shortlist: tl.tensor,
    best_scores: tl.tensor,
    best_positions: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    RUN: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Grid: (groups of rows, parts). The results are [parts, rows, COUNT].

    With `key_counts`, each part chooses from its stretch of a row. With `positions`, the choices of
    `shards` are merged. With both, those shards are such parts, and the idle ones are skipped.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real = row < rows
    lane = tl.arange(0, LANES)[None, :]
    first = 0
    if key_counts is None:
        length = tl.where(real, shards * COUNT, 0)
    else:
        length = tl.load(key_counts + row, real, other=0)
        parts = tl.num_programs(1) if positions is None else shards
        stretch = tl.maximum(tl.cdiv(tl.max(length), parts * LANES), LEAST_TILES) * LANES
        if positions is None:
            first = tl.program_id(1) * stretch
            length = tl.minimum(length, first + stretch)
        else:
            length = tl.cdiv(length, stretch) * COUNT
    longest, columns = tl.max(length) - first, first + lane
    row_start = row * row_stride
    row += tl.program_id(1) * rows
    shortlist += row * LANES

    # A merge has few tiles, and prefetching both of its inputs would spill.
    STAGES: tl.constexpr = 2 if positions is None else 1
    merits = tl.full([ROWS, LANES], 0, tl.int64)
    for base in tl.range(0, longest, LANES, num_stages=STAGES):
        tile = _load_merits(
            scores, positions, row_start, shard_stride, base + columns, length, COUNT
        )
        merits = tl.maximum(merits, tile)
    floor = _find_floor(merits, COUNT)
    has_left_out = longest > LANES
    while has_left_out:
        listed = tl.full([ROWS, 1], 0, tl.int32)
        for base in tl.range(0, longest, LANES, num_stages=STAGES):
            tile = _load_merits(
                scores, positions, row_start, shard_stride, base + columns, length, COUNT
            )
            place = listed + tl.cumsum((tile >= floor).to(tl.int32), 1) - 1
            tl.store(shortlist + place, tile, (tile >= floor) & (place < LANES))
            listed += _count(tile >= floor)
        tl.debug_barrier()
        merits = tl.load(shortlist + lane, lane < listed, other=0)
        # A list that overflowed still raises the floor, unless a caller repeats a token.
        raised = _find_floor(merits, COUNT)
        has_left_out = tl.max(((listed > LANES) & (raised > floor)).to(tl.int32)) > 0
        floor = raised

    place = tl.cumsum((merits >= floor).to(tl.int32), 1) - 1
    is_chosen = (merits >= floor) & (place < COUNT)
    is_padding = real & (lane >= _count(is_chosen)) & (lane < COUNT)
    key = (merits & LOW_MASK).to(tl.int32) ^ LOW_MASK
    position = (key // RUN * RANKS + rank) * RUN + key % RUN
    tl.store(best_positions + row * COUNT + place, position, is_chosen)
    tl.store(best_positions + row * COUNT + lane, NO_TOKEN, is_padding)
    if best_scores is not None:
        bits = _flip_negatives(((merits >> LOW_BITS) - LOW_MASK).to(tl.int32))
        tl.store(best_scores + row * COUNT + place, bits.to(tl.float32, bitcast=True), is_chosen)
        tl.store(best_scores + row * COUNT + lane, float("-inf"), is_padding)
