"""Inputs for the DCP merges with their right answers, for the start-up check and for tests."""

import math
from dataclasses import dataclass

import torch

from hwplugin.kernels import head_major
from hwplugin.kernels.dcp import wire as dcp_wire
from hwplugin.kernels.dcp.partials import DcpKernels, Partials

TOKENS_PER_REQUEST = 2
# In units of the dtype's precision. ag_rs rounds every rank's share before it sums them.
TOLERANCE = 4
_FLOAT32_PRECISION = 1e-5
_MEAN_LSE = 100  # its exponential overflows float32


@dataclass(frozen=True)
class MergeCase:
    """The same on every rank that makes it with the same arguments."""

    ranks: list[Partials]
    merged: torch.Tensor  # float64 [tokens, heads, dim]

    def describe_mismatch(self, rank: int, actual: torch.Tensor) -> str | None:
        expected = self.merged.chunk(len(self.ranks), dim=1)[rank]
        if actual.shape != expected.shape:
            return f"the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}"
        allowed = allowed_error(actual.dtype)
        errors = (actual.cpu().double() - expected).abs()
        if (errors <= allowed).all():
            return None
        return f"the output is off by {errors.max():.3g}, where {allowed:.3g} is allowed"


def allowed_error(dtype: torch.dtype) -> float:
    return TOLERANCE * max(torch.finfo(dtype).eps, _FLOAT32_PRECISION)


def make_case(
    world: int,
    tokens: int,
    heads: int,
    dim: int,
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
    natural_log: bool = True,
    seed: int = 0,
) -> MergeCase:
    """With empty shards, rows that report no keys, and a padding row, all holding NaN."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.empty(world, tokens, heads, dim, dtype=dtype)
    values.uniform_(-1, 1, generator=generator)
    lses = torch.empty(world, tokens, heads, dtype=torch.float32)
    lses.normal_(_MEAN_LSE, 2, generator=generator)
    real_tokens = tokens - 1 if tokens > 1 else tokens
    starts = torch.tensor([*range(0, real_tokens, TOKENS_PER_REQUEST), real_tokens]).int()
    seq_lens = torch.randint(4, (world, len(starts) - 1), generator=generator).int()

    has_keys = torch.zeros(world, tokens, 1, dtype=torch.bool)
    has_keys[:, :real_tokens, 0] = seq_lens.repeat_interleave(starts.diff().long(), dim=1) > 0
    for bad, residue in ((-torch.inf, 3), (torch.inf, 7), (torch.nan, 11)):
        lses.view(-1)[residue::13] = bad
    counts = has_keys & lses.isfinite()
    exponents = lses.double() * (1 if natural_log else math.log(2))
    weights = exponents.masked_fill(~counts, -torch.inf).softmax(0).nan_to_num(0)
    merged = (weights[..., None] * values.double()).sum(0)
    values[~counts] = torch.nan
    ranks = [
        Partials(own.to(device), lse.to(device), lens.to(device), starts.to(device), natural_log)
        for own, lse, lens in zip(values, lses, seq_lens, strict=True)
    ]
    return MergeCase(ranks, merged)


def merge_alone(kernels: DcpKernels, case: MergeCase, rank: int) -> torch.Tensor:
    """The all-to-all merge of `rank`, with the other ranks played by this process."""
    world = len(case.ranks)
    cuts = [dcp_wire.pack(kernels, partials).chunk(world)[rank] for partials in case.ranks]
    tokens, heads, dim = case.merged.shape
    out = head_major.empty(tokens, heads // world, dim, cuts[0])
    dcp_wire.merge(kernels, torch.cat(cuts), out)
    return out
