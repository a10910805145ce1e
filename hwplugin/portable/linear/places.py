"""Which of its pages holds a request's state, before and after a step.

A page holds all that a layer needs to go on from one length. A request has a running page, and one
more for each draft. With prefix caching the running page moves on with each block of tokens, and
the one left behind must hold the state at its block's end.

A step reads where the last one wrote, so no state is moved in between.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hwplugin.portable.fixed_rows import FixedRows
from hwplugin.portable.linear.batch import Batch

NULL_PAGE = 0
_NOWHERE = -1


@dataclass(frozen=True)
class Places:
    """Columns of a block table, or the pages that they name. Each has a row for each request."""

    first: Tensor  # the state before the step
    later: Tensor  # [requests, most short]: after each token of a short request
    last: Tensor  # after the step
    block_end: Tensor | None  # [requests, 2]: a page to copy from, and the finished block's own

    def in_table(self, block_table: Tensor) -> "Places":
        def pages(columns: Tensor) -> Tensor:
            named = block_table[: len(columns)].gather(1, columns.clamp(min=0))
            return named.long().masked_fill_(columns == _NOWHERE, NULL_PAGE)

        block_end = None if self.block_end is None else pages(self.block_end)
        return Places(pages(self.first), pages(self.later), pages(self.last), block_end)


@dataclass(frozen=True)
class Step:
    batch: Batch
    places: Places
    is_new: Tensor  # of each request: it starts from a state of zeros


class FixedStep:
    """One cache group's step, at addresses that a graph can read."""

    def __init__(self, most_requests: int) -> None:
        self._first, self._later, self._block_end, self._is_new = (
            FixedRows(most_requests) for _ in range(4)
        )

    def hold(self, step: Step, batch: Batch) -> Step:
        """The further requests of `batch` start from zeros, and write to the null page."""
        assert batch.short is not None
        requests, places = len(batch.short.requests), step.places
        first = self._first.hold(places.first, requests, NULL_PAGE)
        later = self._later.hold(places.later, requests, NULL_PAGE)
        block_end = places.block_end
        if block_end is not None:
            block_end = self._block_end.hold(block_end, requests, NULL_PAGE)
        is_new = self._is_new.hold(step.is_new, requests, True)
        return Step(batch, Places(first, later, places.last, block_end), is_new)


class Bookmarks:
    """For each of the runner's requests: its running column, and the length whose state is there.

    The state of a length that is n tokens away is n columns further on. Only the device knows how
    many drafts stood, so all of this stays there.
    """

    def __init__(self, requests: int, drafts: int, device: torch.device) -> None:
        self._columns = torch.zeros(requests, dtype=torch.long, device=device)
        self._lengths = torch.zeros_like(self._columns)
        self._offsets = torch.arange(1, drafts + 2, device=device)

    def start(self, request: int, length: int, block: int | None) -> None:
        self._columns[request].fill_(max(0, length - 1) // block if block else 0)
        self._lengths[request].fill_(length)

    def advance(
        self, requests: Tensor, starts: Tensor, ends: Tensor, has_drafts: Tensor, block: int | None
    ) -> Places:
        """`block` is the tokens of a cached block, or None without prefix caching."""
        first = self._columns[requests] + (starts - self._lengths[requests]).abs()
        running = (ends - 1) // block if block else torch.zeros_like(ends)
        # vLLM expects the running page to hold the surest state, or that of a whole block.
        keeps_first = has_drafts & (ends % block != 0) if block else has_drafts
        anchors = torch.where(keeps_first, starts + 1, ends)
        self._columns[requests] = running
        self._lengths[requests] = anchors

        def column_of(lengths: Tensor) -> Tensor:
            return running[:, None] + (lengths - anchors[:, None]).abs()

        lengths = starts[:, None] + self._offsets
        is_kept = (lengths <= ends[:, None]) & (ends - starts <= len(self._offsets))[:, None]
        later = torch.where(is_kept, column_of(lengths), _NOWHERE)
        block_end = None
        if block and len(self._offsets) > 1:
            boundaries = running[:, None] * block
            is_crossed = (boundaries > starts[:, None]) & is_kept[:, :1]
            pair = torch.cat((column_of(boundaries), running[:, None] - 1), dim=1)
            block_end = torch.where(is_crossed, pair, _NOWHERE)
        return Places(first[:, None], later, running[:, None], block_end)
