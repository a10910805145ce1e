"""The pack and merge steps of the DCP merges, as one Triton launch each."""

import torch
import triton
import triton.language as tl

from hwplugin.kernels.dcp.partials import Partials

# A program takes this many heads of one token.
TILE_HEADS = 4
TILE_REQUESTS = 256


# Sizes that follow the batch are left unspecialised, so that no batch brings a recompile.
@triton.jit(
    do_not_specialize=["lse_token_stride", "lse_head_stride", "lses_head_stride", "requests"],
    do_not_specialize_on_alignment=["lse", "lses", "seq_lens", "query_starts"],
)
def dcp_pack_kernel(
    partial: tl.tensor,
    partial_token_stride: int,
    partial_head_stride: int,
    lse: tl.tensor,
    lse_token_stride: int,
    lse_head_stride: int,
    lse_scale: float,
    seq_lens: tl.tensor,
    query_starts: tl.tensor,
    requests: int,
    values: tl.tensor,
    values_head_stride: int,
    values_token_stride: int,
    lses: tl.tensor,
    lses_head_stride: int,
    lses_token_stride: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_REQUESTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    is_head = heads < HEADS

    if values is not None:
        columns = tl.arange(0, TILE_DIM)[None, :]
        inside = is_head[:, None] & (columns < DIM)
        source = partial + token * partial_token_stride + heads[:, None] * partial_head_stride
        target = values + token * values_token_stride + heads[:, None] * values_head_stride
        tl.store(target + columns, tl.load(source + columns, inside), inside)

    own = tl.load(lse + token * lse_token_stride + heads * lse_head_stride, is_head, 0.0)
    own = own.to(tl.float32) * lse_scale
    counts = tl.abs(own) < float("inf")
    if seq_lens is not None:
        keys = tl.zeros([TILE_REQUESTS], tl.int32)
        for first in range(0, requests, TILE_REQUESTS):
            request = first + tl.arange(0, TILE_REQUESTS)
            is_request = request < requests
            start = tl.load(query_starts + request, is_request, 0)
            end = tl.load(query_starts + request + 1, is_request, 0)
            length = tl.load(seq_lens + request, is_request, 0).to(tl.int32)
            keys += tl.where((start <= token) & (token < end), length, 0)
        counts &= tl.max(keys) > 0
    target_lses = lses + token * lses_token_stride + heads * lses_head_stride
    tl.store(target_lses, tl.where(counts, own, -float("inf")), is_head)


@triton.jit(
    do_not_specialize=["lses_rank_stride", "lses_head_stride", "first_rank"],
    do_not_specialize_on_alignment=["lses"],
)
def dcp_merge_kernel(
    values: tl.tensor,
    values_rank_stride: int,
    values_head_stride: int,
    values_token_stride: int,
    lses: tl.tensor,
    lses_rank_stride: tl.tensor,
    lses_head_stride: int,
    lses_token_stride: int,
    out: tl.tensor,
    out_head_stride: int,
    out_token_stride: int,
    first_rank: int,
    SOURCES: tl.constexpr,
    RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    is_head = heads < HEADS
    columns = tl.arange(0, TILE_DIM)[None, :]
    inside = is_head & (columns < DIM)

    lses += token * lses_token_stride + heads * lses_head_stride
    # Finite, so that a row which is empty on every rank gets weights of 0 and not NaN.
    largest = tl.full([TILE_HEADS, 1], -3e38, tl.float32)
    for rank in tl.static_range(RANKS):
        lse = tl.load(lses + rank * lses_rank_stride.to(tl.int64), is_head, -float("inf"))
        largest = tl.maximum(largest, lse)
    total = tl.zeros([TILE_HEADS, 1], tl.float32)
    for rank in tl.static_range(RANKS):
        lse = tl.load(lses + rank * lses_rank_stride.to(tl.int64), is_head, -float("inf"))
        total += tl.exp(lse - largest)

    lses += first_rank * lses_rank_stride.to(tl.int64)
    values += token * values_token_stride + heads * values_head_stride + columns
    merged = tl.zeros([TILE_HEADS, TILE_DIM], tl.float32)
    for _ in tl.static_range(SOURCES):
        weight = tl.exp(tl.load(lses, is_head, -float("inf")) - largest)
        merged += weight * tl.load(values, inside & (weight > 0), 0.0).to(tl.float32)
        lses += lses_rank_stride
        values += values_rank_stride
    # A row with any keys has a total of at least 1.
    merged /= tl.maximum(total, 1.0)
    tl.store(out + token * out_token_stride + heads * out_head_stride + columns, merged, inside)


def pack(partials: Partials, values: torch.Tensor | None, lses: torch.Tensor) -> None:
    tokens, heads, dim = partials.values.shape
    lengths = (partials.seq_lens, partials.query_starts)
    dcp_pack_kernel[tokens, triton.cdiv(heads, TILE_HEADS)](
        partials.values,
        *partials.values.stride()[:2],
        partials.lse,
        *partials.lse.stride(),
        partials.lse_scale,
        *(None if tensor is None else tensor.contiguous() for tensor in lengths),
        0 if partials.seq_lens is None else partials.seq_lens.shape[0],
        values,
        *((0, 0) if values is None else values.stride()[:2]),
        lses,
        *lses.stride(),
        HEADS=heads,
        DIM=dim,
        TILE_HEADS=TILE_HEADS,
        TILE_DIM=triton.next_power_of_2(dim),
        TILE_REQUESTS=TILE_REQUESTS,
    )


def merge(values: torch.Tensor, lses: torch.Tensor, out: torch.Tensor, first_rank: int = 0) -> None:
    sources, heads, tokens, dim = values.shape
    dcp_merge_kernel[tokens, triton.cdiv(heads, TILE_HEADS)](
        values,
        *values.stride()[:3],
        lses,
        *lses.stride(),
        out,
        *out.stride()[:2],
        first_rank,
        SOURCES=sources,
        RANKS=lses.shape[0],
        HEADS=heads,
        DIM=dim,
        TILE_HEADS=TILE_HEADS,
        TILE_DIM=triton.next_power_of_2(dim),
    )
