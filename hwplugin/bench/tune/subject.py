"""What the tuner's jobs work on: a card, and the variants of the attention kernels for it."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import MappingProxyType

import torch

from hwplugin.bench.kernel.grid import Grid
from hwplugin.bench.kernel.problem import Problem
from hwplugin.kernels.mla.candidates import WORKLOADS, candidates
from hwplugin.kernels.mla.shapes import CacheFormat
from hwplugin.kernels.mla.tiling import TUNED_PAGE_SIZE, Card, Family, Tiling, Workload

PAGE_SIZE = TUNED_PAGE_SIZE
DTYPE = torch.bfloat16
KV_DTYPES = MappingProxyType({"plain": "bf16", "fp8": "fp8", "packed": "fp8_ds_mla"})
MOST_HEADS = 128
FEWEST_QUERIES = min(workload.queries for workload in WORKLOADS)


@dataclass(frozen=True)
class Subject:
    """The device that runs the kernels, and the card whose kernels those are."""

    device: torch.device
    card: Card
    override: str = ""
    """The value of TRITON_OVERRIDE_ARCH, if `card` is an older one than the device."""

    @property
    def label(self) -> str:
        return "interpreter" if self.card.is_interpreter else f"sm{self.card.capability}"

    @property
    def workloads(self) -> list[Workload]:
        """The interpreter would take many minutes over the wider ones."""
        is_slow = self.card.is_interpreter
        return [one for one in WORKLOADS if not is_slow or one.queries == FEWEST_QUERIES]


@dataclass(frozen=True)
class Variant:
    """One compiled form of an attention kernel."""

    family: Family
    cache_format: CacheFormat
    tiling: Tiling

    @classmethod
    def of(cls, workload: Workload, tiling: Tiling) -> "Variant":
        return cls(workload.family, workload.cache_format, tiling)

    def __str__(self) -> str:
        return f"{self.family} {self.cache_format}, {self.tiling}"


def variants(card: Card, workloads: Iterable[Workload] = WORKLOADS) -> list[Variant]:
    """All that the tuner may pick. The defaults come first, in case the time runs out."""
    ranked = sorted(
        (
            (place > 0, Variant.of(workload, tiling))
            for workload in workloads
            for place, tiling in enumerate(candidates(card, workload))
        ),
        key=lambda pair: pair[0],
    )
    return list(dict.fromkeys(variant for _, variant in ranked))


def make_problem(kv_dtype: str, queries: int, batch: int, context: int) -> Problem:
    """More queries than a model has heads are several query tokens."""
    heads = min(queries, MOST_HEADS)
    return Problem(Grid((kv_dtype,), PAGE_SIZE), kv_dtype, heads, queries // heads, batch, context)
