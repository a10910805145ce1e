"""Tile sizes and program counts of the MLA decode kernel, for each kind of card."""

import functools
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Literal

import torch

from hwplugin.kernels.mla.shapes import PACKED_GROUP, CacheFormat

Family = Literal["dense", "sparse"]
# The latent and rope widths that tilings are tuned for.
TUNED_HEAD_SHAPE = (512, 64)
# vLLM's default, and FlashMLA's only one. The dense kernel is compiled anew for any other.
TUNED_PAGE_SIZE = 64
# A tiling that was tuned at one of these also serves the counts down to the one before.
QUERY_COUNTS = MappingProxyType({"dense": (16, 32, 64, 128, 512), "sparse": (16, 32, 64, 128)})


@dataclass(frozen=True)
class Workload:
    """All that the choice of a tiling depends on, besides the card."""

    family: Family
    cache_format: CacheFormat
    queries: int
    """Those that read the same keys: heads x query tokens if dense, and heads if sparse."""

    def __str__(self) -> str:
        return f"{self.family} {self.cache_format}, {self.queries} queries"

    def as_tuned(self) -> "Workload":
        """With the next count of queries that is tuned, or else the largest."""
        counts = QUERY_COUNTS[self.family]
        count = next((count for count in counts if count >= self.queries), counts[-1])
        return replace(self, queries=count)


@dataclass(frozen=True)
class Card:
    """What the launcher needs to know about a GPU."""

    capability: int
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one program may have."""
    tuned: "tuple[tuple[Workload, Tiling], ...]" = ()
    """The tilings that `hwplugin tune` chose."""

    @property
    def is_interpreter(self) -> bool:
        return self.capability == INTERPRETER.capability


@dataclass(frozen=True)
class Tiling:
    """One compiled form of the attention kernel."""

    queries: int
    keys: int
    warps: int
    buffers: int
    """Tiles of keys that are in shared memory or on their way there."""
    residents: int = 1
    """Programs that fit on one multiprocessor at once."""
    strip_columns: int = 128
    """Latent columns per product. Triton gives warps their own only if this exceeds `queries`."""
    split_columns: bool = False
    """Each warp scores a quarter of the columns, and so reads far less shared memory."""
    held_strips: int = 0
    """With `split_columns`, how many strips of the queries stay in registers."""
    lazy_rescale: bool = False
    """Skip the rescaling of the output while no score is far above the running maximum."""

    def __str__(self) -> str:
        buffers = "1 buffer" if self.buffers == 1 else f"{self.buffers} buffers"
        parts = [f"{self.queries}x{self.keys}", f"{self.warps} warps", buffers]
        extras = {
            f"{self.residents} residents": self.residents > 1,
            f"split columns holding {self.held_strips}": self.split_columns,
            "lazy rescale": self.lazy_rescale,
        }
        return ", ".join(parts + [text for text, applies in extras.items() if applies])

    def kernel_options(self, latent_dim: int) -> dict[str, int]:
        """What the dense and the sparse attention kernel are both compiled with."""
        return {
            "TILE_QUERIES": self.queries,
            "TILE_KEYS": self.keys,
            "STRIPS": max(1, latent_dim // self.strip_columns),
            "STAGES": self.buffers + 1,
            "DEALT_WARPS": self.warps if self.split_columns else 0,
            "HELD_STRIPS": self.held_strips,
            "LAZY_RESCALE": self.lazy_rescale,
            "num_warps": self.warps,
        }

    def query_tiles(self, queries: int) -> int:
        return -(-queries // self.queries)

    def padded(self, queries: int) -> int:
        return self.query_tiles(queries) * self.queries

    def grid(self, card: Card, queries: int) -> tuple[int, int]:
        """Query tiles and workers: as many programs as the card runs at once, and no more."""
        query_tiles = self.query_tiles(queries)
        return query_tiles, max(1, card.multiprocessors * self.residents // query_tiles)


# The interpreter runs programs one after another, and pays per operation rather than per element.
INTERPRETER = Card(capability=0, multiprocessors=2, shared_bytes=0)
_INTERPRETED = (Tiling(queries=64, keys=64, warps=4, buffers=1, strip_columns=512),)

# Shared memory holds the queries and the buffers. An fp8 buffer is half the size, but the tile in
# use is there a second time, widened. A thread's share of the output takes 128 registers at most.
_NARROW = Tiling(queries=16, keys=32, warps=4, buffers=2)
_MEDIUM = Tiling(queries=32, keys=16, warps=4, buffers=2, residents=2)
_WIDE = Tiling(queries=64, keys=32, warps=8, buffers=2)
# The wide tile leaves room for one buffer here, so it comes last.
_FOR_99_KIB = (
    _NARROW,
    replace(_MEDIUM, buffers=3, residents=1),
    replace(_WIDE, keys=16, buffers=1),
)
_FOR_163_KIB = (_WIDE, _MEDIUM, _NARROW)
# One program cannot widen fp8 as fast as these cards deliver it.
_FOR_163_KIB_FP8 = (_WIDE, _MEDIUM, replace(_NARROW, buffers=1, residents=2))
_FOR_227_KIB = (replace(_MEDIUM, buffers=4), replace(_NARROW, residents=2))

HOPPER = 90
_SM120 = 120
_SM120_PACKED_WARPS = 8
_KIB = 1024

# For each target of the compile report, a card that serves MLA models.
KNOWN_CARDS = MappingProxyType(
    {
        "sm80": Card(80, multiprocessors=108, shared_bytes=163 * _KIB),  # A100
        "sm86": Card(86, multiprocessors=84, shared_bytes=99 * _KIB),  # A40
        "sm89": Card(89, multiprocessors=142, shared_bytes=99 * _KIB),  # L40S
        "sm90": Card(90, multiprocessors=132, shared_bytes=227 * _KIB),  # H100
        "sm120": Card(120, multiprocessors=188, shared_bytes=99 * _KIB),  # RTX PRO 6000
    }
)


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    return Card(
        capability=properties.major * 10 + properties.minor,
        multiprocessors=properties.multi_processor_count,
        shared_bytes=properties.shared_memory_per_block_optin,
    )


def tilings(card: Card, fp8: bool) -> tuple[Tiling, ...]:
    """Every tiling that this card uses unless it is tuned, the preferred first."""
    if card.is_interpreter:
        return _INTERPRETED
    if card.shared_bytes >= 227 * _KIB:
        # After Hopper, Triton puts a wide tile's output in tensor memory, where it does not fit.
        return (_WIDE, *_FOR_227_KIB) if card.capability == HOPPER else _FOR_227_KIB
    if card.shared_bytes >= 163 * _KIB:
        return _FOR_163_KIB_FP8 if fp8 else _FOR_163_KIB
    return _FOR_99_KIB


def choose_tiling(card: Card, fp8: bool, queries: int) -> Tiling:
    """The tiling with the least padding, of those that halve the narrow tile's cache loads."""
    most_loads = max(1, _NARROW.query_tiles(queries) // 2)

    def cost(tiling: Tiling) -> tuple[bool, int]:
        return tiling.query_tiles(queries) > most_loads, tiling.padded(queries)

    return min(tilings(card, fp8), key=cost)


def attention_tiling(card: Card, fp8: bool, heads: int) -> Tiling:
    """For sparse attention.

    Rounding up keeps 99 KiB cards off their widest tile, which has no room for slots.
    """
    queries = max(_NARROW.queries, 1 << (heads - 1).bit_length())
    tiling = choose_tiling(card, fp8, queries)
    return replace(tiling, queries=min(tiling.queries, queries))


def default_tiling(card: Card, workload: Workload) -> Tiling:
    choose = choose_tiling if workload.family == "dense" else attention_tiling
    tiling = choose(card, workload.cache_format != "plain", workload.queries)
    if workload.cache_format != "packed":
        return tiling
    if card.capability >= _SM120 and tiling.queries > _NARROW.queries:
        tiling = replace(tiling, warps=_SM120_PACKED_WARPS)  # four would spill
    return replace(tiling, strip_columns=PACKED_GROUP)


def serving_tiling(
    card: Card, workload: Workload, head_shape: tuple[int, int], page_size: int = TUNED_PAGE_SIZE
) -> Tiling:
    """The one that was tuned for this workload, if it pads no more than the default.

    The candidates use nearly every register, and may spill at shapes that they were not tuned for.
    """
    default = default_tiling(card, workload)
    if (head_shape, page_size) != (TUNED_HEAD_SHAPE, TUNED_PAGE_SIZE):
        return default
    nearest = workload.as_tuned()
    tiling = next((tiling for known, tiling in card.tuned if known == nearest), default)
    wastes_more = tiling.padded(workload.queries) > default.padded(workload.queries)
    return default if wastes_more else tiling
