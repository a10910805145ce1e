"""Tile sizes and program counts of the MLA decode kernel, for each kind of card."""

import functools
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch


@dataclass(frozen=True)
class Card:
    """What the launcher needs to know about a GPU."""

    capability: int
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one program may have."""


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

    def query_tiles(self, queries: int) -> int:
        return -(-queries // self.queries)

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

_HOPPER = 90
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
    """Every tiling that this card uses, the preferred first."""
    if card == INTERPRETER:
        return _INTERPRETED
    if card.shared_bytes >= 227 * _KIB:
        # After Hopper, Triton puts a wide tile's output in tensor memory, where it does not fit.
        return (_WIDE, *_FOR_227_KIB) if card.capability == _HOPPER else _FOR_227_KIB
    if card.shared_bytes >= 163 * _KIB:
        return _FOR_163_KIB_FP8 if fp8 else _FOR_163_KIB
    return _FOR_99_KIB


def choose_tiling(card: Card, fp8: bool, queries: int) -> Tiling:
    """The tiling with the least padding, of those that halve the narrow tile's cache loads."""
    most_loads = max(1, _NARROW.query_tiles(queries) // 2)

    def cost(tiling: Tiling) -> tuple[bool, int]:
        loads = tiling.query_tiles(queries)
        return loads > most_loads, loads * tiling.queries

    return min(tilings(card, fp8), key=cost)
