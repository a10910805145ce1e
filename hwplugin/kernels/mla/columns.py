"""Scores from warps that share out the columns, which cuts their reads of shared memory.

In a plain product each warp reads a whole tile of keys, or of queries. Here it reads a quarter of
the columns of both, and the four partial scores are added afterwards. Triton gives each entry of
a batched product to one warp, so the batch says which warp does what. The reshapes cost nothing:
they only change the addresses that a warp reads.
"""

import triton
import triton.language as tl

# Columns that one tensor-core instruction multiplies.
MMA_DEPTH = tl.constexpr(16)
# As many as the 64 columns of the rope part allow.
COLUMN_PARTS = tl.constexpr(4)


@triton.jit
def deal_queries(queries: tl.tuple, WARPS: tl.constexpr, HELD_STRIPS: tl.constexpr) -> tl.tuple:
    """Each strip as [warps, a warp's queries, its columns]. The first few stay in registers."""
    GROUPS: tl.constexpr = WARPS // COLUMN_PARTS
    COUNT: tl.constexpr = queries[0].shape[0] // GROUPS
    dealt: tl.tuple = ()
    for strip in tl.static_range(len(queries)):
        parts = queries[strip].reshape(
            GROUPS, COUNT, COLUMN_PARTS, queries[strip].shape[1] // COLUMN_PARTS
        )
        parts = parts.permute(0, 2, 1, 3).reshape(WARPS, COUNT, parts.shape[3])
        dealt += (_hold(parts) if strip < HELD_STRIPS else parts,)
    return dealt


@triton.jit
def as_product(values: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """The same float32 values, in the registers where a tensor-core product would leave them."""
    if len(values.shape) == 3:
        left = tl.full([values.shape[0], values.shape[1], MMA_DEPTH], 0.0, DOT)
        right = tl.full([values.shape[0], MMA_DEPTH, values.shape[2]], 0.0, DOT)
    else:
        left = tl.full([values.shape[0], MMA_DEPTH], 0.0, DOT)
        right = tl.full([MMA_DEPTH, values.shape[1]], 0.0, DOT)
    return tl.dot(left, right, values)


@triton.jit
def _hold(operand: tl.tensor) -> tl.tensor:
    """Triton rereads a loaded operand for every tile, but keeps a product in registers."""
    return as_product(operand.to(tl.float32), operand.dtype).to(operand.dtype)


@triton.jit
def _deal_keys(keys: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """[warps, a warp's columns, keys]. Every group of queries gets the same four parts."""
    COUNT: tl.constexpr = keys.shape[0]
    WIDTH: tl.constexpr = keys.shape[1] // COLUMN_PARTS
    parts = keys.reshape(COUNT, COLUMN_PARTS, WIDTH).permute(1, 2, 0)
    copies = parts[None].broadcast_to(WARPS // COLUMN_PARTS, COLUMN_PARTS, WIDTH, COUNT)
    return copies.reshape(WARPS, WIDTH, COUNT)


@triton.jit
def multiply_by_columns(dealt: tl.tuple, keys: tl.tuple) -> tl.tensor:
    """The [queries, keys] scores of the strips from `deal_queries`."""
    WARPS: tl.constexpr = dealt[0].shape[0]
    GROUPS: tl.constexpr = WARPS // COLUMN_PARTS
    QUERIES: tl.constexpr = GROUPS * dealt[0].shape[1]
    KEYS: tl.constexpr = keys[0].shape[0]
    partial = tl.dot(dealt[0], _deal_keys(keys[0], WARPS))
    for strip in tl.static_range(1, len(keys)):
        partial = tl.dot(dealt[strip], _deal_keys(keys[strip], WARPS), partial)

    # A split brings the four parts into one thread with one pass through shared memory, where a
    # sum would make two.
    partial = partial.reshape(GROUPS, COLUMN_PARTS, QUERIES // GROUPS, KEYS).permute(0, 2, 3, 1)
    even, odd = partial.reshape(QUERIES, KEYS, 2, 2).split()
    low, high = (even + odd).split()
    # Triton lays the sum out to suit the product that it passes through. A chain of two gives each
    # warp queries of its own, so that no maximum has to cross warps.
    DOT: tl.constexpr = dealt[0].dtype
    if QUERIES > KEYS:
        scores = tl.trans(as_product(as_product(tl.trans(low + high), DOT), DOT))
    else:
        scores = as_product(low + high, DOT)
    return scores
