"""The kernels of sparse attention: list each row's slots on this shard, then attend to those.

With its slots listed, a row is a request of the dense kernel, whose schedule and merge it uses.
"""

import triton
import triton.language as tl

from hwplugin.kernels.mla.attention import store_tile
from hwplugin.kernels.mla.columns import deal_queries
from hwplugin.kernels.mla.merge import write_note
from hwplugin.kernels.mla.schedule import claim_stretch, load_piece, partial_slot
from hwplugin.kernels.mla.softmax import (
    LN_2,
    LOG2_E,
    absorb_tile,
    load_cache_scale,
    load_queries,
    normalizer,
    start_softmax,
)


@triton.jit(
    do_not_specialize=["positions_stride", "table_stride", "rows", "rank"],
    do_not_specialize_on_alignment=["positions", "requests", "key_counts", "block_table"],
)
def sparse_slots_kernel(
    positions: tl.tensor,
    positions_stride: tl.tensor,
    requests: tl.tensor,
    key_counts: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    page_stride: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    slots: tl.tensor,
    slot_counts: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    RUN: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SLOT_UNIT: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Grid: (groups of rows). The slots that a row may read go to the front of its list.

    A slot is an offset into the cache, divided by SLOT_UNIT.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real = row < rows
    lane = tl.arange(0, LANES)[None, :]
    position = tl.load(positions + row * positions_stride + lane, real & (lane < COUNT), other=-1)
    key = position // (RANKS * RUN) * RUN + position % RUN
    is_here = (position >= 0) & (position // RUN % RANKS == rank)
    is_here &= key < tl.load(key_counts + row, real, other=0)
    table_row = block_table + tl.load(requests + row, real, other=0).to(tl.int64) * table_stride
    page = tl.load(table_row + key // PAGE_SIZE, is_here, other=0).to(tl.int64)
    slot = (page * page_stride + (key % PAGE_SIZE).to(tl.int64) * TOKEN_STRIDE) // SLOT_UNIT
    tl.store(slots + row * COUNT + tl.cumsum(is_here.to(tl.int32), 1) - 1, slot, is_here)
    tl.store(slot_counts + row, tl.sum(is_here.to(tl.int32), 1)[:, None], real)


@triton.jit(
    do_not_specialize=["rows", "heads", "group_heads"],
    do_not_specialize_on_alignment=["cache_scale", "lse"],
)
def sparse_attention_kernel(
    q_latent: tl.tensor,
    latent_row_stride: tl.tensor,
    latent_head_stride: tl.tensor,
    q_rope: tl.tensor,
    rope_row_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    cache: tl.tensor,
    cache_scale: tl.tensor,
    slots: tl.tensor,
    slot_counts: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    notes: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    out_head_stride: tl.tensor,
    COUNT: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    SLOT_UNIT: tl.constexpr,
    PACKED: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    STRIPS: tl.constexpr,
    STAGES: tl.constexpr,
    DOT: tl.constexpr,
    DEALT_WARPS: tl.constexpr = 0,
    HELD_STRIPS: tl.constexpr = 0,
    LAZY_RESCALE: tl.constexpr = False,
    group_heads: tl.tensor = None,
    latent_group_stride: tl.tensor = 0,
    rope_group_stride: tl.tensor = 0,
    out_row_stride: tl.tensor = None,
) -> None:
    """Grid: (tiles of heads, workers). The queries are [rows, groups, group_heads, width]."""
    group_size = heads if group_heads is None else group_heads
    worker = tl.program_id(1)
    quota, first_row, end_row, origin = claim_stretch(
        slot_counts, rows, worker, tl.num_programs(1), TILE_KEYS
    )
    if tl.program_id(0) == 0:
        write_note(notes, slot_counts, first_row, end_row, origin, worker, quota, TILE_KEYS)

    key_scale = 1.0 if PACKED else load_cache_scale(cache, cache_scale)
    # Addresses hoisted out of this loop would take registers from the one inside it.
    for number in tl.range(first_row, end_row, disable_licm=True):
        zero, piece = load_piece(slot_counts, number, origin, worker, quota, TILE_KEYS)
        start, stop, _, _, _ = piece
        row = number + zero
        head = tl.program_id(0) * TILE_QUERIES + tl.arange(0, TILE_QUERIES) + zero
        group = (head // group_size).to(tl.int64)
        place = (head % group_size).to(tl.int64)
        latent_starts = q_latent + row.to(tl.int64) * latent_row_stride
        latent_starts += group * latent_group_stride + place * latent_head_stride
        rope_starts = q_rope + row.to(tl.int64) * rope_row_stride
        rope_starts += group * rope_group_stride + place * rope_head_stride
        queries, query_scale = load_queries(
            latent_starts, rope_starts, head < heads, LATENT, ROPE, STRIPS, DOT
        )
        score_scale = scale * query_scale * key_scale * LOG2_E
        peak, total, weighted = start_softmax(queries, TILE_KEYS, STRIPS)
        if DEALT_WARPS:
            queries = deal_queries(queries, DEALT_WARPS, HELD_STRIPS)
        key = tl.arange(0, TILE_KEYS)
        # Indices into all the lists take fewer registers than a pointer to this one.
        start += row * COUNT
        stop += row * COUNT
        slot = tl.load(slots + start + key, key < stop - start, other=0)
        for base in tl.range(start, stop, TILE_KEYS, num_stages=STAGES):
            starts = cache + slot.to(tl.int64) * SLOT_UNIT
            # One tile ahead, so that the copies never wait for the list.
            ahead = base + TILE_KEYS
            slot = tl.load(slots + ahead + key, key < stop - ahead, other=0)
            present = key < stop - base
            peak, total, weighted = absorb_tile(
                queries,
                score_scale,
                starts,
                present,
                present[None, :],
                peak,
                total,
                weighted,
                PACKED,
                LAZY_RESCALE,
            )
        inverse, log2_sum = normalizer(peak, tl.sum(total, 1))
        zero, piece = load_piece(slot_counts, number, origin, worker, quota, TILE_KEYS)
        _, _, rank, pieces, origin = piece
        row = number + zero
        factor = inverse * key_scale
        if pieces == 1:
            head_stride = out_head_stride + zero * LATENT
            natural_lse = log2_sum * LN_2
            store_tile(
                out, lse, row, heads, weighted, factor, natural_lse, head_stride, out_row_stride
            )
        else:
            partial = partial_slot(worker, rank)
            store_tile(partial_out, partial_lse, partial, heads, weighted, factor, log2_sum)
