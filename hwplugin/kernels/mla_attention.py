"""The first kernel of MLA decode: attention over each worker's stretch of the batch."""

import triton
import triton.language as tl

from hwplugin.kernels.mla_merge import write_note
from hwplugin.kernels.mla_schedule import claim_stretch, cut_piece, has_request, partial_slot
from hwplugin.kernels.mla_softmax import (
    E4M3_REBIAS,
    LN_2,
    LOG2_E,
    NO_SCORE,
    load_keys,
    normalizer,
    power_of_two_below,
)


@triton.jit
def _load_queries(starts: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(starts[:, None] + tl.arange(0, WIDTH)[None, :], mask=real[:, None], other=0.0)


@triton.jit
def _attend(
    latent_starts: tl.tensor,
    rope_starts: tl.tensor,
    real: tl.tensor,
    visible: tl.tensor,
    score_scale: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    token_stride: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    DOT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    q_latent = _load_queries(latent_starts, real, LATENT)
    if ROPE > 0:
        q_rope = _load_queries(rope_starts, real, ROPE)
    score_scales = tl.full([TILE_QUERIES], 1.0, tl.float32) * score_scale
    if q_latent.dtype != DOT:
        magnitude = tl.max(tl.abs(q_latent.to(tl.float32)), 1)
        if ROPE > 0:
            magnitude = tl.maximum(magnitude, tl.max(tl.abs(q_rope.to(tl.float32)), 1))
        unit = power_of_two_below(magnitude)
        score_scales *= unit
        q_latent = (q_latent * (1.0 / unit)[:, None]).to(DOT)
        if ROPE > 0:
            q_rope = (q_rope * (1.0 / unit)[:, None]).to(DOT)

    peak = tl.full([TILE_QUERIES], NO_SCORE, tl.float32)
    total = tl.full([TILE_QUERIES], 0.0, tl.float32)
    weighted = tl.full([TILE_QUERIES, LATENT], 0.0, tl.float32)
    for base in tl.range(start, stop, TILE_KEYS, num_stages=STAGES):
        position = base + tl.arange(0, TILE_KEYS)
        present = position < stop
        page = tl.load(pages + position // PAGE_SIZE, mask=present, other=0)
        slots = (
            cache
            + page.to(tl.int64) * page_stride
            + (position % PAGE_SIZE).to(tl.int64) * token_stride
        )
        latent = load_keys(slots, present, 0, LATENT, DOT)
        scores = tl.dot(q_latent, tl.trans(latent))
        if ROPE > 0:
            scores = tl.dot(q_rope, tl.trans(load_keys(slots, present, LATENT, ROPE, DOT)), scores)
        scores = tl.where(
            position[None, :] < visible[:, None], scores * score_scales[:, None], float("-inf")
        )
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(DOT), latent, weighted * decay[:, None])
        peak = new_peak
    inverse, log2_sum = normalizer(peak, total)
    return weighted * inverse[:, None], log2_sum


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
    token_stride: tl.tensor,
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
    STAGES: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """Grid: (query tiles, workers). `limits` holds key counts, per row or else per request.

    A worker's query tiles read the same keys at the same time, so all but one hit in L2.
    """
    worker = tl.program_id(1)
    quota, request, origin = claim_stretch(
        seq_lens, requests, worker, tl.num_programs(1), TILE_KEYS
    )
    value_scale = 1.0 if cache_scale is None else tl.load(cache_scale)
    if cache.dtype.element_ty == tl.int8:
        value_scale *= E4M3_REBIAS

    queries = query_len * heads
    continued_request = request
    continued_rank = 0
    continued_pieces = 0
    while has_request(request, requests, origin, worker, quota):
        seq_len = tl.load(seq_lens + request)
        start, stop, rank, pieces, origin = cut_piece(seq_len, origin, worker, quota, TILE_KEYS)
        if rank > 0:
            continued_rank = rank
            continued_pieces = pieces

        query = tl.program_id(0) * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
        real = query < queries
        token = query // heads
        head = (query % heads).to(tl.int64)
        row = request.to(tl.int64) * query_len + token
        limit = tl.load(limits + tl.where(per_row != 0, row, request), mask=real, other=0)
        result, log2_sum = _attend(
            q_latent + row * latent_row_stride + head * latent_head_stride,
            q_rope + row * rope_row_stride + head * rope_head_stride,
            real,
            tl.minimum(limit - causal * (query_len - 1 - token), stop),
            scale * value_scale * LOG2_E,
            cache,
            page_stride,
            token_stride,
            block_table + request.to(tl.int64) * table_stride,
            start,
            stop,
            LATENT,
            ROPE,
            PAGE_SIZE,
            TILE_QUERIES,
            TILE_KEYS,
            STAGES,
            DOT,
        )
        result *= value_scale

        columns = tl.arange(0, LATENT)[None, :]
        if pieces == 1:
            entry = request.to(tl.int64) * queries + query
            tl.store(out + entry[:, None] * LATENT + columns, result, mask=real[:, None])
            tl.store(lse + entry, log2_sum * LN_2, mask=real)
        else:
            slot = partial_slot(worker, rank) * queries + query
            tl.store(partial_out + slot[:, None] * LATENT + columns, result, mask=real[:, None])
            tl.store(partial_lse + slot, log2_sum, mask=real)
        request += 1

    if tl.program_id(0) == 0:
        write_note(notes, worker, continued_rank, continued_pieces, continued_request)
