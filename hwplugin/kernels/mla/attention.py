"""The first kernel of MLA decode: attention over each worker's stretch of the batch."""

import triton
import triton.language as tl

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

# Page sizes are multiples of this, so an aligned run of this many keys lies within one page.
RUN_KEYS = tl.constexpr(16)


@triton.jit
def look_up_pages(
    table_row: tl.tensor,
    base: tl.tensor,
    stop: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tl.tuple:
    """The page of each run in a tile. As scalars, they keep the address arithmetic short."""
    pages: tl.tuple = ()
    for offset in tl.static_range(0, TILE_KEYS, RUN_KEYS):
        page = tl.load(table_row + (base + offset) // PAGE_SIZE, mask=base + offset < stop, other=0)
        pages += (page,)
    return pages


@triton.jit
def slot_offsets(
    pages: tl.tuple,
    base: tl.tensor,
    page_stride: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tl.tensor:
    key = tl.arange(0, TILE_KEYS)
    page = tl.full([TILE_KEYS], 0, tl.int32)
    run_start = tl.full([TILE_KEYS], 0, tl.int32)
    for run in tl.static_range(TILE_KEYS // RUN_KEYS):
        inside = key // RUN_KEYS == run
        page = tl.where(inside, pages[run], page)
        run_start = tl.where(inside, (base + run * RUN_KEYS) % PAGE_SIZE, run_start)
    run_offset = page.to(tl.int64) * page_stride + run_start.to(tl.int64) * TOKEN_STRIDE
    return run_offset + (key % RUN_KEYS).to(tl.int64) * TOKEN_STRIDE


@triton.jit
def _attend(
    queries: tl.tuple,
    score_scale: tl.tensor,
    limit: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    table_row: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    STRIPS: tl.constexpr,
    STAGES: tl.constexpr,
    DEALT_WARPS: tl.constexpr,
    HELD_STRIPS: tl.constexpr,
    LAZY_RESCALE: tl.constexpr,
) -> tl.tuple:
    """Attend to the keys from `start` to `stop`; each query sees those before its `limit`."""
    peak, total, weighted = start_softmax(queries, TILE_KEYS, STRIPS)
    if DEALT_WARPS:
        queries = deal_queries(queries, DEALT_WARPS, HELD_STRIPS)
    pages = look_up_pages(table_row, start, stop, PAGE_SIZE, TILE_KEYS)
    for base in tl.range(start, stop, TILE_KEYS, num_stages=STAGES):
        slots = cache + slot_offsets(pages, base, page_stride, TOKEN_STRIDE, PAGE_SIZE, TILE_KEYS)
        # One tile ahead, so that the copies never wait for the block table, and Triton spends
        # every pipeline stage on the keys.
        pages = look_up_pages(table_row, base + TILE_KEYS, stop, PAGE_SIZE, TILE_KEYS)
        key = tl.arange(0, TILE_KEYS)
        visible = key[None, :] < (limit - base)[:, None]
        peak, total, weighted = absorb_tile(
            queries,
            score_scale,
            slots,
            key < stop - base,
            visible,
            peak,
            total,
            weighted,
            LAZY_RESCALE=LAZY_RESCALE,
        )
    inverse, log2_sum = normalizer(peak, tl.sum(total, 1))
    return weighted, inverse, log2_sum


@triton.jit
def store_tile(
    out: tl.tensor,
    lse: tl.tensor,
    block: tl.tensor,
    queries: tl.tensor,
    strips: tl.tuple,
    factor: tl.tensor,
    tile_lse: tl.tensor,
    query_stride: tl.tensor = None,
    block_stride: tl.tensor = None,
) -> None:
    """Store this program's queries into one block of [blocks, queries, latent].

    Without a `query_stride` the output is contiguous. With that alone, it is stored query-major.
    """
    COUNT: tl.constexpr = strips[0].shape[0]
    WIDTH: tl.constexpr = strips[0].shape[1]
    LATENT: tl.constexpr = WIDTH * len(strips)
    query = tl.arange(0, COUNT)
    first = block * queries + tl.program_id(0) * COUNT
    real = first + query < (block + 1) * queries
    if query_stride is None:
        out += first.to(tl.int64) * LATENT
        starts = query * LATENT
    else:
        out += tl.cast(block, tl.int64) * (LATENT if block_stride is None else block_stride)
        starts = (tl.program_id(0) * COUNT + query).to(tl.int64) * query_stride
    offsets = starts[:, None] + tl.arange(0, WIDTH)[None, :]
    for strip in tl.static_range(len(strips)):
        tl.store(out + strip * WIDTH + offsets, strips[strip] * factor[:, None], mask=real[:, None])
    tl.store(lse + first + query, tile_lse, mask=real)


# These change from step to step, and a recompile would stall serving.
@triton.jit(
    do_not_specialize=["table_stride", "requests", "query_len", "heads", "causal", "per_row"],
    do_not_specialize_on_alignment=["block_table", "seq_lens", "limits", "cache_scale"],
)
def mla_attention_kernel(
    q_latent: tl.tensor,
    latent_row_stride: tl.tensor,
    latent_head_stride: tl.tensor,
    q_rope: tl.tensor,
    rope_row_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    cache_scale: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    seq_lens: tl.tensor,
    limits: tl.tensor,
    per_row: tl.tensor,
    causal: tl.tensor,
    scale: tl.tensor,
    requests: tl.tensor,
    query_len: tl.tensor,
    heads: tl.tensor,
    notes: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    STRIPS: tl.constexpr,
    STAGES: tl.constexpr,
    DOT: tl.constexpr,
    DEALT_WARPS: tl.constexpr = 0,
    HELD_STRIPS: tl.constexpr = 0,
    LAZY_RESCALE: tl.constexpr = False,
) -> None:
    """Grid: (query tiles, workers). `limits` holds key counts, per row or else per request.

    A worker's query tiles read the same keys at the same time, so all but one hit in L2.
    """
    worker = tl.program_id(1)
    quota, first_request, end_request, origin = claim_stretch(
        seq_lens, requests, worker, tl.num_programs(1), TILE_KEYS
    )
    if tl.program_id(0) == 0:
        write_note(notes, seq_lens, first_request, end_request, origin, worker, quota, TILE_KEYS)

    key_scale = load_cache_scale(cache, cache_scale)
    queries = query_len * heads
    first_query = tl.program_id(0) * TILE_QUERIES
    # Addresses hoisted out of this loop would take registers from the one inside it.
    for number in tl.range(first_request, end_request, disable_licm=True):
        zero, piece = load_piece(seq_lens, number, origin, worker, quota, TILE_KEYS)
        start, stop, _, _, _ = piece
        request = number + zero

        entry = request * queries + first_query + tl.arange(0, TILE_QUERIES)
        real = entry < (request + 1) * queries
        row = entry // heads
        head = entry - row * heads
        later_tokens = (request + 1) * query_len - 1 - row
        limit = tl.load(limits + tl.where(per_row != 0, row, request), mask=real, other=0)
        row, head = row.to(tl.int64), head.to(tl.int64)
        latent_starts = q_latent + row * latent_row_stride + head * latent_head_stride
        rope_starts = q_rope + row * rope_row_stride + head * rope_head_stride
        tile, query_scale = load_queries(
            latent_starts, rope_starts, real, LATENT, ROPE, STRIPS, DOT
        )
        weighted, inverse, log2_sum = _attend(
            tile,
            scale * query_scale * key_scale * LOG2_E,
            tl.minimum(limit - causal * later_tokens, stop),
            cache,
            page_stride,
            block_table + tl.cast(request, tl.int64) * table_stride,
            start,
            stop,
            TOKEN_STRIDE,
            PAGE_SIZE,
            TILE_KEYS,
            STRIPS,
            STAGES,
            DEALT_WARPS,
            HELD_STRIPS,
            LAZY_RESCALE,
        )
        zero, piece = load_piece(seq_lens, number, origin, worker, quota, TILE_KEYS)
        _, _, rank, pieces, origin = piece
        request = number + zero
        factor = inverse * key_scale
        if pieces == 1:
            store_tile(out, lse, request, queries, weighted, factor, log2_sum * LN_2)
        else:
            slot = partial_slot(worker, rank)
            store_tile(partial_out, partial_lse, slot, queries, weighted, factor, log2_sum)
