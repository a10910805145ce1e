"""Small sparse MLA problems that are built to expose faults. They are made on the CPU."""

from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hwplugin.kernels.mla.cases import FP8_CACHE_SCALE, POISON_BYTE, SCORE_DEVIATION
from hwplugin.kernels.mla.shapes import CacheFormat
from hwplugin.kernels.shard import Shard
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.shapes import NO_TOKEN, PACKED_LATENT, PACKED_ROPE, SCALE_BYTES, Rows

Arguments = dict[str, Any]


def moved(arguments: Arguments, device: torch.device | str) -> Arguments:
    def move(value: Any) -> Any:
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **moved(vars(value), device))
        return value.to(device, copy=True) if isinstance(value, Tensor) else value

    return {name: move(value) for name, value in arguments.items()}


def make_rows(key_counts: Sequence[Sequence[int]], page_size: int, shard: Shard) -> Rows:
    """From the key counts of each request's rows. Pages are shuffled, and page 0 is unused."""
    most_keys = max(map(max, key_counts))
    pages = torch.randperm(len(key_counts) * (most_keys // page_size + 1), generator=_generator())
    entries = [(request, keys) for request, counts in enumerate(key_counts) for keys in counts]
    requests, keys = torch.tensor(entries).int().T.contiguous()
    return Rows(requests, keys, pages.int().view(len(key_counts), -1) + 1, most_keys, shard)


def index_case(
    rows: Rows, dtype: torch.dtype, heads: int, dim: int, page_size: int, quantised: bool
) -> tuple[Arguments, Arguments]:
    """For `write_index_keys` into a cache of NaN, and for `choose_tokens` without its cache.

    Small integers and powers of two make every score exact in any order of sums, and many equal.
    """
    generator = _generator()

    def integers(top: int, *size: int) -> Tensor:
        return torch.randint(-top, top + 1, size, generator=generator).float()

    positions = rows.shard.positions(torch.arange(rows.most_keys)).expand(len(rows), -1)
    slots, is_seen = sparse_torch.find_slots(rows, positions, page_size)
    slots = torch.cat((slots[is_seen].unique(), torch.tensor([NO_TOKEN])))
    kinds = integers(2, len(slots) // 4 + 1, dim) * integers(1, len(slots) // 4 + 1, 1).exp2()
    keys = kinds[torch.randint(len(kinds), slots.shape, generator=generator)].to(dtype)
    width, stored = (dim + SCALE_BYTES, torch.uint8) if quantised else (dim, dtype)
    queries = integers(3, len(rows), heads, dim).to(dtype)
    weights = integers(4, len(rows), heads).to(dtype)
    return (
        {"keys": keys, "cache": _poison(rows, page_size, width, stored), "slots": slots},
        {"queries": queries, "weights": weights, "rows": rows},
    )


def attention_case(
    rows: Rows,
    dtype: torch.dtype,
    cache_format: CacheFormat,
    heads: int,
    count: int,
    page_size: int,
) -> Arguments:
    """For `attend`, with NaN in every slot that no row reads.

    Among the positions are padding, other shards' tokens, and tokens that the row may not see.
    """
    generator, width = _generator(), PACKED_LATENT + PACKED_ROPE

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32)

    span = max(count, rows.shard.ranks * (rows.most_keys + rows.shard.run))
    positions = normal(len(rows), span + 1).argsort(1)[:, :count].int() + NO_TOKEN
    slots, is_read = sparse_torch.find_slots(rows, positions, page_size)
    slots = slots[is_read].unique()
    tokens, cache_scale = normal(len(slots), width), None
    if cache_format == "packed":
        latents, ropes = tokens.split(PACKED_LATENT, 1)
        # A ramp gives each group a scale of its own.
        stored = sparse_torch.pack_latents(latents * torch.logspace(-1, 0.3, PACKED_LATENT), ropes)
    elif cache_format == "fp8":
        cache_scale = torch.tensor([FP8_CACHE_SCALE], dtype=torch.float32)
        stored = (tokens / cache_scale).to(sparse_torch.E4M3).view(torch.uint8)
    else:
        stored = tokens.to(dtype)
    cache = _poison(rows, page_size, stored.shape[1], stored.dtype)
    cache.flatten(0, 1)[slots] = stored
    return {
        "q_latent": normal(heads, len(rows), PACKED_LATENT).to(dtype).transpose(0, 1),
        "q_rope": normal(len(rows), heads, PACKED_ROPE).to(dtype),
        "cache": cache,
        "rows": rows,
        "positions": positions,
        "scale": SCORE_DEVIATION * width**-0.5,
        "cache_scale": cache_scale,
    }


def describe_wrong_choice(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    """Compare (scores, positions), or (positions,), exactly but in any order."""
    ordered = (
        torch.stack([part.cpu().double().gather(1, choice[-1].cpu().argsort(1)) for part in choice])
        for choice in (actual, expected)
    )
    wrong_rows = torch.ne(*ordered).any(0).any(1).nonzero()
    return (
        f"the choice of row {int(wrong_rows[0])} is not the reference's"
        if len(wrong_rows)
        else None
    )


def _generator() -> torch.Generator:
    return torch.Generator("cpu").manual_seed(0)


def _poison(rows: Rows, page_size: int, width: int, dtype: torch.dtype) -> Tensor:
    size = (rows.block_table.numel() + 1, page_size, width * dtype.itemsize)
    return torch.full(size, POISON_BYTE, dtype=torch.uint8).view(dtype)
