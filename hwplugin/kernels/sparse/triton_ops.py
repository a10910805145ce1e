"""Sparse MLA in Triton: the launchers. `SparseKernels` says what each of them does.

A `card` lays the work out for that card instead of the tensors' own.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.kernels.mla.decode import (
    DOT_DTYPES,
    INTERPRETED,
    MAX_REGISTERS,
    carve_workspace,
    check_strides,
    check_support,
    view_fp8,
    workspace_bytes,
)
from hwplugin.kernels.mla.merge import mla_merge_kernel
from hwplugin.kernels.mla.shapes import FP8_DTYPES, DecodeShape
from hwplugin.kernels.mla.tiling import HOPPER, Card, Tiling, Workload, serving_tiling
from hwplugin.kernels.mla.tiling import attention_tiling as attention_tiling
from hwplugin.kernels.mla.tune_file import tuned_card
from hwplugin.kernels.shard import Shard
from hwplugin.kernels.sparse.attention import sparse_attention_kernel, sparse_slots_kernel
from hwplugin.kernels.sparse.index import index_scores_kernel, index_write_kernel
from hwplugin.kernels.sparse.select import LEAST_TILES, select_kernel
from hwplugin.kernels.sparse.shapes import (
    PACKED_BYTES,
    SCALE_BYTES,
    Choice,
    Rows,
    new_choice,
    new_output,
)

# Rows are taken in chunks whose scores, shortlists or slots fit in this.
CHUNK_BYTES = 176 << 20
# From this many rows a request, a step is mostly prefill, and rows share their loads of keys.
PREFILL_ROWS = 4

# Triton vectorises, and compiles anew, according to whether a stride is a multiple of this.
_STRIDE_MULTIPLE = 16
_LEAST_TILE = 16
_WRITTEN_TOKENS = 16
_SHARING_QUERIES = 128
_SCORED_KEYS = 64
_SCORING_WARPS = 4
# A program loads its queries for no fewer keys than this.
_LEAST_KEYS = 256
# Enough that a long row among short ones is spread out, and few enough that idle ones cost little.
_SCORERS_PER_MULTIPROCESSOR = 32
_LEAST_LANES = 256
_LANES_PER_WARP = 256
_MOST_WARPS = 16
_MOST_PARTS = 8
# The interpreter pays per operation rather than per element, so a program takes many rows there.
_INTERPRETED_ROWS = 32


def scratch_bytes(
    rows: int, most_keys: int, count: int, heads: int, latent_dim: int, device: torch.device | Card
) -> int:
    """The most that any call with at most these sizes allocates, besides what it returns."""
    choosing, listing = _choice_bytes(most_keys, count), _list_bytes(count)
    card = device if isinstance(device, Card) else tuned_card(device)
    # A part has a shortlist and a choice, which is smaller.
    parts = min(rows * _MOST_PARTS, card.multiprocessors) * 2 * _choice_bytes(0, count)
    return max(
        min(rows * choosing, max(choosing, CHUNK_BYTES)) + parts,
        min(rows * listing, CHUNK_BYTES) + workspace_bytes(rows, heads, latent_dim, card),
    )


def most_unsplit_keys(count: int) -> int:
    """Longer rows are cut into parts for selection, if they are too few to fill the card."""
    return LEAST_TILES.value * _lanes(count)


def write_index_keys(keys: Tensor, cache: Tensor, slots: Tensor) -> None:
    dim = keys.shape[1]
    _check_index(dim, keys=keys, cache=cache, slots=slots)
    index_write_kernel[(cdiv(len(slots), _WRITTEN_TOKENS),)](
        keys,
        keys.stride(0),
        cache,
        cache.stride(0),
        slots,
        len(slots),
        TOKEN_STRIDE=dim if cache.dtype == torch.uint8 else cache.stride(1),
        PAGE_SIZE=cache.shape[1],
        DIM=dim,
        TOKENS=_WRITTEN_TOKENS,
    )


def choose_tokens(
    queries: Tensor,
    weights: Tensor,
    cache: Tensor,
    rows: Rows,
    count: int,
    card: Card | None = None,
    *,
    out: Choice | None = None,
) -> Choice:
    _check_index(queries.shape[2], queries=queries, weights=weights, cache=cache, **_tables(rows))
    card = card or tuned_card(cache.device)
    scores, positions = out or new_choice(len(rows), count, cache.device)
    _check_results(scores, positions)
    is_prefill = len(rows) * rows.step >= PREFILL_ROWS * len(rows.block_table)
    for chunk in _chunks(len(rows), _choice_bytes(rows.most_keys, count)):
        found = _score(queries[chunk], weights[chunk], cache, rows[chunk], is_prefill, card)
        _select_keys(found, rows[chunk], scores[None, chunk], positions[None, chunk], card)
        del found  # before the next chunk's are allocated
    return scores, positions


def merge_choices(
    scores: Tensor, positions: Tensor, count: int, out: Tensor | None = None
) -> Tensor:
    if scores.stride() != positions.stride() or scores.stride(2) != 1:
        scores, positions = scores.contiguous(), positions.contiguous()
    best = _empty(scores, torch.int32, scores.shape[1], count) if out is None else out
    _check_results(best)
    for chunk in _chunks(len(best), _choice_bytes(0, count)):
        _select(scores[:, chunk], positions[:, chunk], None, None, best[None, chunk], Shard())
    return best


def attend(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    rows: Rows,
    positions: Tensor,
    scale: float,
    cache_scale: Tensor | None = None,
    card: Card | None = None,
    *,
    token_major: bool = False,
    tiling: Tiling | None = None,
) -> tuple[Tensor, Tensor]:
    if q_latent.ndim == 3:
        q_latent, q_rope = q_latent[:, None], q_rope[:, None]
    _, groups, group_heads, latent_dim = q_latent.shape
    dtype = q_latent.dtype
    heads = groups * group_heads
    count = positions.shape[1]
    shape = DecodeShape(len(rows), 1, heads, latent_dim, q_rope.shape[3], cache.shape[1])
    check_support(shape, q_latent)
    check_strides(
        q_latent=q_latent, q_rope=q_rope, cache=cache, positions=positions, **_tables(rows)
    )
    card = card or tuned_card(cache.device)
    fp8 = cache.dtype in FP8_DTYPES
    packed = fp8 and cache.shape[2] == PACKED_BYTES
    q_latent, q_rope = _readable(q_latent), _readable(q_rope if shape.rope_dim else q_latent)
    cache = view_fp8(cache, card) if fp8 else cache
    out = new_output(len(rows), heads, latent_dim, q_latent, token_major)
    lse = _empty(cache, torch.float32, len(rows), heads)
    workload = Workload("sparse", "packed" if packed else "fp8" if fp8 else "plain", heads)
    tiling = tiling or serving_tiling(card, workload, (latent_dim, shape.rope_dim))
    head_tiles, workers = tiling.grid(card, heads)
    partials = carve_workspace(None, workers, shape, cache.device)
    for chunk in _chunks(len(rows), _list_bytes(count)):
        results = (*partials, out[chunk], lse[chunk])
        sparse_attention_kernel[head_tiles, workers](
            q_latent[chunk],
            q_latent.stride(0),
            q_latent.stride(2),
            q_rope[chunk],
            q_rope.stride(0),
            q_rope.stride(2),
            cache,
            cache_scale if fp8 and not packed else None,
            *_list_slots(rows[chunk], positions[chunk], cache),
            float(scale),
            len(rows[chunk]),
            heads,
            *results,
            out_head_stride=out.stride(1),
            out_row_stride=out.stride(0),
            group_heads=group_heads,
            latent_group_stride=q_latent.stride(1),
            rope_group_stride=q_rope.stride(1),
            COUNT=count,
            LATENT=latent_dim,
            ROPE=shape.rope_dim,
            SLOT_UNIT=_slot_unit(cache),
            PACKED=packed,
            DOT=DOT_DTYPES[torch.float16 if fp8 and dtype != torch.float32 else q_latent.dtype],
            **tiling.kernel_options(latent_dim),
            maxnreg=MAX_REGISTERS,
        )
        if workers > 1:
            mla_merge_kernel[heads, workers - 1](*results, latent_dim, out.stride(1), out.stride(0))
    if out.dtype != dtype:
        out = new_output(len(rows), heads, latent_dim, _empty(out, dtype, 0), token_major).copy_(
            out
        )
    return out, lse


def _score(
    queries: Tensor, weights: Tensor, cache: Tensor, rows: Rows, is_prefill: bool, card: Card
) -> Tensor:
    """[rows, at least most_keys], undefined where a row may not see the key."""
    is_float32, (_, heads, dim) = queries.dtype == torch.float32, queries.shape
    queries, page_size = _readable(queries), cache.shape[1]
    token_stride, scale_stride, dot_dtype = cache.stride(1), 0, queries.dtype
    if cache.dtype == torch.uint8:
        cache = view_fp8(cache, card)
        token_stride, scale_stride = (size // cache.element_size() for size in (dim, SCALE_BYTES))
        dot_dtype = torch.float32 if is_float32 else torch.float16
    tile_heads = max(_LEAST_TILE, next_power_of_2(heads))
    group, tile_keys = _score_tile(card, tile_heads, is_prefill)
    groups = cdiv(len(rows), group)
    most_workers = cdiv(_SCORERS_PER_MULTIPROCESSOR * card.multiprocessors, groups)
    scores = _empty(cache, torch.float32, len(rows), _padded(rows.most_keys))
    index_scores_kernel[groups, min(most_workers, cdiv(scores.shape[1], _LEAST_KEYS))](
        queries,
        *queries.stride()[:2],
        weights,
        weights.stride(0),
        cache,
        cache.stride(0),
        *_tables(rows).values(),
        rows.block_table.stride(0),
        len(rows),
        scores,
        scores.stride(0),
        TOKEN_STRIDE=token_stride,
        SCALE_STRIDE=scale_stride,
        PAGE_SIZE=page_size,
        HEADS=heads,
        DIM=dim,
        ROWS=group,
        TILE_HEADS=tile_heads,
        TILE_KEYS=tile_keys,
        LEAST_KEYS=_LEAST_KEYS,
        DOT=DOT_DTYPES[dot_dtype],
        num_warps=_SCORING_WARPS,
        maxnreg=MAX_REGISTERS,
    )
    return scores


def _score_tile(card: Card, tile_heads: int, is_prefill: bool) -> tuple[int, int]:
    """The rows and the keys that a program scores at once."""
    if card.is_interpreter:
        return _INTERPRETED_ROWS, _SCORED_KEYS
    if not is_prefill:
        return 1, _SCORED_KEYS
    rows = max(1, _SHARING_QUERIES // tile_heads)
    if rows == _SCORING_WARPS // 2 and card.capability != HOPPER:
        # With a row each, no warp waits for another's sum. Hopper's product needs all 64 keys.
        return _SCORING_WARPS, _SCORED_KEYS // 2
    return rows, _SCORED_KEYS


def _select_keys(
    scores: Tensor, rows: Rows, best_scores: Tensor, best_positions: Tensor, card: Card
) -> None:
    count = best_scores.shape[2]
    useful = cdiv(rows.most_keys, most_unsplit_keys(count))
    parts = min(card.multiprocessors // len(rows), useful, _MOST_PARTS)
    if parts <= 1:
        _select(scores[None], None, rows.keys, best_scores, best_positions, rows.shard)
        return
    part_scores = _empty(scores, torch.float32, parts, len(rows), count)
    part_positions = _empty(scores, torch.int32, parts, len(rows), count)
    _select(scores[None], None, rows.keys, part_scores, part_positions, rows.shard)
    _select(part_scores, part_positions, rows.keys, best_scores, best_positions, Shard())


def _select(
    scores: Tensor,
    positions: Tensor | None,
    key_counts: Tensor | None,
    best_scores: Tensor | None,
    best_positions: Tensor,
    shard: Shard,
) -> None:
    """Scores are [shards, rows, columns], and the best are [parts, rows, count]."""
    parts, rows, count = best_positions.shape
    groups, options = _row_programs(rows, count, _lanes(count), shard)
    select_kernel[groups, parts](
        scores,
        positions,
        scores.stride(1),
        scores.stride(0),
        len(scores),
        key_counts,
        rows,
        _empty(scores, torch.int64, parts, rows, _lanes(count)),
        best_scores,
        best_positions,
        **options,
    )


def _list_slots(rows: Rows, positions: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's slots on this shard, and how many those are."""
    count = positions.shape[1]
    # 64-bit slots can make attention spill, so only a cache that needs them gets them.
    is_far = len(cache) * cache.stride(0) // _slot_unit(cache) > torch.iinfo(torch.int32).max
    slots = _empty(positions, torch.int64 if is_far else torch.int32, len(rows), count)
    slot_counts = _empty(positions, torch.int32, len(rows))
    groups, options = _row_programs(len(rows), count, next_power_of_2(count), rows.shard)
    sparse_slots_kernel[(groups,)](
        positions,
        positions.stride(0),
        *_tables(rows).values(),
        rows.block_table.stride(0),
        len(rows),
        *cache.stride()[:2],
        slots,
        slot_counts,
        PAGE_SIZE=cache.shape[1],
        SLOT_UNIT=_slot_unit(cache),
        **options,
    )
    return slots, slot_counts


def _row_programs(rows: int, count: int, lanes: int, shard: Shard) -> tuple[int, dict[str, int]]:
    """The program count and options of a kernel that holds a row's tokens in registers."""
    group = _INTERPRETED_ROWS if INTERPRETED else 1
    warps = min(cdiv(lanes, _LANES_PER_WARP), _MOST_WARPS)
    options = {"rank": shard.rank, "RANKS": shard.ranks, "RUN": shard.run, "COUNT": count}
    return cdiv(rows, group), options | {"ROWS": group, "LANES": lanes, "num_warps": warps}


def _slot_unit(cache: Tensor) -> int:
    return math.gcd(*cache.stride()[:2])


def _tables(rows: Rows) -> dict[str, Tensor]:
    return {"requests": rows.requests, "keys": rows.keys, "block_table": rows.block_table}


def _readable(queries: Tensor) -> Tensor:
    """Not every card has fp8, and the interpreter can only widen bfloat16."""
    if INTERPRETED and queries.dtype == torch.bfloat16:
        return queries.float()
    return queries.half() if queries.dtype == torch.float8_e4m3fn else queries


def _empty(like: Tensor, dtype: torch.dtype, *size: int) -> Tensor:
    return torch.empty(size, dtype=dtype, device=like.device)


def _chunks(rows: int, row_bytes: int) -> Iterator[slice]:
    step = max(1, CHUNK_BYTES // row_bytes)
    return (slice(first, first + step) for first in range(0, rows, step))


def _lanes(count: int) -> int:
    return max(_LEAST_LANES, 2 * next_power_of_2(count))


def _padded(keys: int) -> int:
    return max(1, cdiv(keys, _STRIDE_MULTIPLE)) * _STRIDE_MULTIPLE


def _choice_bytes(most_keys: int, count: int) -> int:
    return _padded(most_keys) * torch.float32.itemsize + _lanes(count) * torch.int64.itemsize


def _list_bytes(count: int) -> int:
    return count * torch.int64.itemsize + torch.int32.itemsize


def _check_results(*results: Tensor) -> None:
    for result in results:
        if not result.is_contiguous():
            raise BadInputError(f"out has strides {result.stride()}.", "Make it contiguous.")


def _check_index(dim: int, **tensors: Tensor) -> None:
    check_strides(**tensors)
    page_size = tensors["cache"].shape[1]
    if dim < _LEAST_TILE or dim != next_power_of_2(dim) or page_size % _LEAST_TILE:
        raise UnsupportedError(
            f"The indexer's kernels cannot read keys of {dim} values in pages of {page_size}.",
            f"They take a power of two from {_LEAST_TILE}, and a multiple of {_LEAST_TILE}.",
        )
