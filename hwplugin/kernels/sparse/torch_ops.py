"""Sparse MLA in plain torch, for any device. It is also the Triton kernels' reference."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from hwplugin.kernels.paged_attention import gather_slots, write_slots
from hwplugin.kernels.sparse.shapes import (
    E4M3_MAX,
    NO_TOKEN,
    PACKED_BYTES,
    PACKED_GROUP,
    PACKED_LATENT,
    PACKED_ROPE,
    SCALE_BYTES,
    SMALLEST_INDEX_PEAK,
    SMALLEST_PACKED_SCALE,
    Choice,
    Rows,
    new_choice,
    new_output,
)

E4M3 = torch.float8_e4m3fn
MAX_GATHERED_ELEMENTS = 1 << 24  # for one chunk of rows


def _chunks(rows: int, elements_per_row: int) -> Iterator[slice]:
    step = max(1, MAX_GATHERED_ELEMENTS // max(1, elements_per_row))
    return (slice(first, first + step) for first in range(0, rows, step))


def write_index_keys(keys: Tensor, cache: Tensor, slots: Tensor) -> None:
    if cache.dtype != torch.uint8 and cache.is_contiguous():
        write_slots(cache.flatten(0, 1), slots, keys)
        return
    keys, slots, page_size = keys[: len(slots)], slots.clamp(min=0), cache.shape[1]
    places = slots // page_size, slots % page_size
    if cache.dtype != torch.uint8:
        cache[places] = keys
        return
    keys = keys.float()
    peaks = keys.abs().amax(1, keepdim=True).clamp(min=SMALLEST_INDEX_PEAK)
    scales = (peaks / E4M3_MAX).log2().ceil().exp2()
    stored_keys, stored_scales = _index_parts(cache)
    stored_keys[places] = (keys / scales).to(E4M3).view(torch.uint8)
    stored_scales[places] = scales[:, 0]


def _index_parts(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the keys' bytes, [..., page size, dim], and of their scales."""
    page_size, dim = pages.shape[-2], pages.shape[-1] - SCALE_BYTES
    keys, scales = pages.flatten(-2).split([page_size * dim, page_size * SCALE_BYTES], -1)
    return keys.unflatten(-1, (page_size, dim)), scales.view(torch.float32)


def read_index_keys(pages: Tensor) -> Tensor:
    """[..., page size, dim], in a floating type."""
    if pages.dtype != torch.uint8:
        return pages
    keys, scales = _index_parts(pages)
    return keys.view(E4M3).float() * scales[..., None]


def index_scores(queries: Tensor, weights: Tensor, cache: Tensor, rows: Rows) -> Tensor:
    """[rows, rows.most_keys], with -inf for the keys that a row may not see."""
    page_count = -(-rows.most_keys // cache.shape[1])
    pages = gather_slots(cache, rows.block_table[:, :page_count].index_select(0, rows.requests))
    keys = read_index_keys(pages).flatten(1, 2)[:, : rows.most_keys].float()
    scores = (weights[:, None].float() @ (queries.float() @ keys.mT).relu())[:, 0]
    is_visible = torch.arange(rows.most_keys, device=cache.device) < rows.keys[:, None]
    return torch.where(is_visible, scores, -torch.inf)


def choose_tokens(
    queries: Tensor,
    weights: Tensor,
    cache: Tensor,
    rows: Rows,
    count: int,
    *,
    out: Choice | None = None,
) -> Choice:
    scores, positions = out or new_choice(len(rows), count, cache.device)
    for chunk in _chunks(len(rows), rows.most_keys * sum(queries.shape[1:])):
        found = index_scores(queries[chunk], weights[chunk], cache, rows[chunk])
        scores[chunk], keys = _best(found, count)
        positions[chunk] = rows.shard.positions(keys)
    return scores, positions.masked_fill_(~(scores > -torch.inf), NO_TOKEN)


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Unlike topk, a stable sort gives a tie to the earlier column."""
    scores = functional.pad(scores, (0, max(0, count - scores.shape[1])), value=-torch.inf)
    ordered, columns = scores.sort(dim=1, descending=True, stable=True)
    return ordered[:, :count], columns[:, :count]


def merge_choices(
    scores: Tensor, positions: Tensor, count: int, out: Tensor | None = None
) -> Tensor:
    scores, positions = (part.transpose(0, 1).flatten(1) for part in (scores, positions))
    # As floats, which hold any position exactly, and which an NPU sorts on its vector cores.
    by_position = positions.float().argsort(dim=1)
    _, columns = _best(scores.gather(1, by_position), count)
    best = positions.gather(1, by_position.gather(1, columns))
    return best if out is None else out.copy_(best)


def find_slots(rows: Rows, positions: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Each position's slot in the cache, and whether it has one here. The others get slot 0."""
    keys = rows.shard.keys_below(positions)
    is_here = rows.shard.holds(positions) & (keys < rows.keys[:, None])
    keys = torch.where(is_here, keys, 0).long()
    pages = rows.block_table.index_select(0, rows.requests).gather(1, keys // page_size)
    return torch.where(is_here, pages * page_size + keys % page_size, 0), is_here


def pack_latents(latents: Tensor, ropes: Tensor) -> Tensor:
    """[tokens, PACKED_BYTES], as vLLM writes fp8_ds_mla: the scales are powers of two."""
    groups = latents.float().unflatten(1, (-1, PACKED_GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / E4M3_MAX).clamp(min=SMALLEST_PACKED_SCALE)
    scales = scales.log2().ceil().exp2()
    parts = ((groups / scales).to(E4M3), scales, ropes.bfloat16().contiguous())
    return torch.cat([part.view(torch.uint8).flatten(1) for part in parts], dim=1)


def write_packed(latents: Tensor, ropes: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Padding (slot -1) lands in slot 0, in vLLM's null page."""
    slots, page_size = slots.clamp(min=0), cache.shape[1]
    packed = pack_latents(latents[: len(slots)], ropes[: len(slots)])
    cache.view(torch.uint8)[slots // page_size, slots % page_size] = packed


def read_latents(cache: Tensor, slots: Tensor, cache_scale: Tensor | None) -> Tensor:
    """Latent and rope side by side, in float32."""
    is_fp8 = cache.element_size() == 1
    cache = cache.view(torch.uint8) if is_fp8 else cache
    if cache.is_contiguous():
        stored = gather_slots(cache.flatten(0, 1), slots)
    else:  # flattening would copy the whole cache
        stored = cache[slots // cache.shape[1], slots % cache.shape[1]]
    if not is_fp8:
        return stored.float()
    if stored.shape[-1] != PACKED_BYTES:
        assert cache_scale is not None
        return stored.view(E4M3).float() * cache_scale
    scale_bytes = PACKED_BYTES - PACKED_LATENT - 2 * PACKED_ROPE
    latents, scales, ropes = stored.split([PACKED_LATENT, scale_bytes, 2 * PACKED_ROPE], -1)
    groups = latents.view(E4M3).float().unflatten(-1, (-1, PACKED_GROUP))
    latents = (groups * scales.view(torch.float32)[..., None]).flatten(-2)
    return torch.cat((latents, ropes.view(torch.bfloat16).float()), dim=-1)


def attend(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    rows: Rows,
    positions: Tensor,
    scale: float,
    cache_scale: Tensor | None = None,
    *,
    token_major: bool = False,
) -> tuple[Tensor, Tensor]:
    q_latent, q_rope = q_latent.flatten(1, -2), q_rope.flatten(1, -2)
    tokens, heads, latent_dim = q_latent.shape
    out = new_output(tokens, heads, latent_dim, q_latent, token_major)
    lse = out.new_empty(tokens, heads, dtype=torch.float32)
    for chunk in _chunks(tokens, positions.shape[1] * (cache.shape[-1] + heads)):
        slots, is_here = find_slots(rows[chunk], positions[chunk], cache.shape[1])
        keys = torch.where(is_here[..., None], read_latents(cache, slots, cache_scale), 0)
        queries = torch.cat((q_latent[chunk], q_rope[chunk]), dim=-1).float()
        scores = torch.where(is_here[:, None], queries @ keys.mT * scale, -torch.inf)
        lse[chunk] = scores.logsumexp(-1)
        weights = torch.where(is_here[:, None], scores.softmax(-1), 0)
        out[chunk] = weights @ keys[..., :latent_dim]
    return out, lse
