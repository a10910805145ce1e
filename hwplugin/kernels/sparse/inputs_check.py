"""A small problem for `InputKernels`, and the judging of what they make of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hwplugin.kernels.mla.cases import FP8_CACHE_SCALE, POISON_BYTE
from hwplugin.kernels.mla.shapes import CacheFormat
from hwplugin.kernels.sparse import inputs_torch as sparse_inputs_torch
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.cases import moved
from hwplugin.kernels.sparse.inputs import InputKernels, Keys, Norm, Queries, Rotary
from hwplugin.kernels.sparse.shapes import (
    NO_TOKEN,
    PACKED_BYTES,
    PACKED_LATENT,
    PACKED_ROPE,
    SCALE_BYTES,
)

_TOKENS = 7
_PAGES = 3
_POSITIONS = 50
# Large enough to show if it is left out.
_EPSILON = 0.1
# Relative to a row's largest value. It covers float32's own errors, and e4m3's subnormal steps.
_SLACK = 2e-5


@dataclass(frozen=True)
class LayerShape:
    """What the kernels are compiled for. The defaults are DeepSeek-V3.2's on one of eight ranks."""

    q_lora: int = 1536
    heads: int = 16
    plain_dim: int = 128
    index_heads: int = 64
    index_dim: int = 128
    index_is_neox: bool = True


@dataclass(frozen=True)
class InputCase:
    positions: Tensor
    q_lora: Tensor
    q_norm: Norm
    latents: Keys
    index_keys: Keys
    queries: Queries
    index_queries: Queries
    absorbed: Tensor  # [tokens, heads, latent + rope], of which only the rope part is written

    def run(self, kernels: InputKernels) -> tuple[Tensor, Tensor]:
        """The normalised `q_lora` and the queries' plain part. The other results are in place."""
        keys = (self.latents, self.index_keys)
        rotated = self.absorbed[..., PACKED_LATENT:]
        return (
            kernels.prepare_keys(self.positions, self.q_lora, self.q_norm, *keys),
            kernels.rotate_queries(self.positions, self.queries, rotated, self.index_queries),
        )

    def on(self, device: torch.device | str) -> "InputCase":
        return replace(self, **moved(vars(self), device))


def input_case(
    shape: LayerShape,
    dtype: torch.dtype,
    cache_format: CacheFormat,
    page_size: int,
    quantised_index: bool,
) -> InputCase:
    """On the CPU, with poisoned caches. One token has no slot, and the last is padding."""
    generator = torch.Generator("cpu").manual_seed(0)
    width = PACKED_LATENT + PACKED_ROPE

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32)

    def rotary(is_neox: bool) -> Rotary:
        angles = normal(_POSITIONS, PACKED_ROPE // 2)
        return Rotary(torch.cat((angles.cos(), angles.sin()), 1).to(dtype), is_neox)

    def slots() -> Tensor:
        chosen = torch.randperm(_PAGES * page_size - 1, generator=generator)[: _TOKENS - 1] + 1
        return chosen.index_fill_(0, torch.tensor(2), NO_TOKEN)

    def poison(row_bytes: int, stored: torch.dtype) -> Tensor:
        size = (_PAGES, page_size, row_bytes)
        return torch.full(size, POISON_BYTE, dtype=torch.uint8).view(stored)

    latent_cache = {
        "plain": poison(width * dtype.itemsize, dtype),
        "fp8": poison(width, torch.uint8),
        "packed": poison(PACKED_BYTES, torch.uint8),
    }[cache_format]
    dim = shape.index_dim
    index_row = (
        (dim + SCALE_BYTES, torch.uint8) if quantised_index else (dim * dtype.itemsize, dtype)
    )
    # A ramp gives each packed group a scale of its own.
    latent_weight = normal(PACKED_LATENT) * torch.logspace(-1, 0.3, PACKED_LATENT)
    latent_rotary = rotary(is_neox=False)
    index_rotary = rotary(shape.index_is_neox)
    return InputCase(
        positions=torch.randint(_POSITIONS, (_TOKENS,), generator=generator),
        q_lora=normal(_TOKENS, shape.q_lora).to(dtype),
        q_norm=Norm(normal(shape.q_lora).to(dtype), _EPSILON),
        latents=Keys(
            normal(_TOKENS, width).to(dtype),
            Norm(latent_weight.to(dtype), _EPSILON),
            latent_rotary,
            latent_cache,
            slots(),
            torch.tensor([FP8_CACHE_SCALE / 10], dtype=torch.float32),
        ),
        index_keys=Keys(
            (normal(_TOKENS, dim) + 1).to(dtype),
            Norm(normal(dim), _EPSILON, normal(dim)),
            index_rotary,
            poison(*index_row),
            slots(),
        ),
        queries=Queries(
            normal(_TOKENS, shape.heads, shape.plain_dim + PACKED_ROPE).to(dtype), latent_rotary
        ),
        index_queries=Queries(normal(_TOKENS, shape.index_heads, dim).to(dtype), index_rotary),
        absorbed=torch.zeros(_TOKENS, shape.heads, width, dtype=dtype),
    )


def compare_inputs(
    kernels: InputKernels, case: InputCase, device: torch.device | str
) -> str | None:
    """None if every result is the exact one, rounded once to the type that holds it."""
    ran = case.on(device)
    q_lora, plain = ran.run(kernels)
    return describe_wrong_inputs(case, ran.on("cpu"), q_lora.cpu(), plain.cpu())


def describe_wrong_inputs(
    case: InputCase, ran: InputCase, q_lora: Tensor, plain: Tensor
) -> str | None:
    for name, actual, exact, dtype in _results(case, ran, q_lora, plain):
        allowed = exact.abs() * torch.finfo(dtype).eps / 2 + _SLACK * exact.abs().amax(-1, True)
        if not ((actual.float() - exact).abs() <= allowed).all():
            return f"the {name} are not the reference's"
    for name, (keys, rows) in _caches(ran).items():
        if _has_stray_writes(rows, keys.slots):
            return f"the {name} were also written to other slots"
    return None


def _results(
    case: InputCase, ran: InputCase, q_lora: Tensor, plain: Tensor
) -> Iterator[tuple[str, Tensor, Tensor, torch.dtype]]:
    """Each result's name, its value, its exact value, and the type that it was rounded to."""
    dtype, positions = q_lora.dtype, case.positions
    yield (
        "normalised queries",
        q_lora,
        sparse_inputs_torch.normalise(case.q_lora, case.q_norm),
        dtype,
    )

    queries = Queries(case.queries.values.float(), case.queries.rotary)
    index = Queries(case.index_queries.values.float().clone(), case.index_queries.rotary)
    absorbed = case.absorbed.float().clone()
    rotated = absorbed[..., PACKED_LATENT:]
    exact_plain = sparse_inputs_torch.rotate_queries(positions, queries, rotated, index)
    yield "queries' plain parts", plain, exact_plain, torch.float32
    yield "rotated queries", ran.absorbed, absorbed, dtype
    yield "rotated index queries", ran.index_queries.values, index.values, dtype

    exact_rows = (
        sparse_inputs_torch.latent_rows(positions, case.latents),
        sparse_inputs_torch.index_rows(positions, case.index_keys),
    )
    for (name, (keys, rows)), exact in zip(_caches(ran).items(), exact_rows, strict=True):
        has_slot = keys.slots >= 0
        precision = sparse_torch.E4M3 if keys.cache.element_size() == 1 else dtype
        yield name, rows[keys.slots[has_slot]], exact[: len(has_slot)][has_slot], precision


def _caches(ran: InputCase) -> dict[str, tuple[Keys, Tensor]]:
    """Both kinds of keys, each with the decoded rows of all its cache's slots."""
    latents, index = ran.latents, ran.index_keys
    slots = torch.arange(latents.cache.shape[:2].numel())
    return {
        "cached latents": (
            latents,
            sparse_torch.read_latents(latents.cache, slots, latents.cache_scale),
        ),
        "index keys": (index, sparse_torch.read_index_keys(index.cache).flatten(0, 1)),
    }


def _has_stray_writes(rows: Tensor, slots: Tensor) -> bool:
    """Poison reads as NaN. Slot 0 is vLLM's spare."""
    is_untouched = rows.isnan().all(1)
    is_untouched[slots.clamp(min=0)] = True
    return not is_untouched.all()
