"""Tile sizes and program counts of the MLA decode kernel, for each kind of card."""

import functools
from dataclasses import dataclass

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
    residents: int
    """Programs that fit on one multiprocessor at once."""

    def grid(self, card: Card, queries: int) -> tuple[int, int]:
        """Query tiles and workers: as many programs as the card runs at once, and no more."""
        query_tiles = -(-queries // self.queries)
        return query_tiles, max(1, card.multiprocessors * self.residents // query_tiles)


# The interpreter runs programs one after another, and pays per operation rather than per element.
INTERPRETER = Card(capability=0, multiprocessors=2, shared_bytes=0)
_INTERPRETED = (Tiling(16, 128, 4, 1, 1), Tiling(64, 128, 4, 1, 1))
_GPU = (Tiling(16, 32, 4, 2, 1), Tiling(32, 32, 4, 1, 1))


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return Card(
        capability=properties.major * 10 + properties.minor,
        multiprocessors=properties.multi_processor_count,
        shared_bytes=properties.shared_memory_per_block_optin,
    )


def tilings(card: Card, fp8: bool) -> tuple[Tiling, ...]:
    """Every tiling that this card uses, narrowest first."""
    return _INTERPRETED if card == INTERPRETER else _GPU


def choose_tiling(card: Card, fp8: bool, queries: int) -> Tiling:
    """The narrowest tiling that holds all of a request's queries, or else the widest."""
    options = tilings(card, fp8)
    return next((tiling for tiling in options if tiling.queries >= queries), options[-1])
