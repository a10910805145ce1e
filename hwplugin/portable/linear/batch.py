"""How a step's tokens are laid out for the delta rule. It is planned once, for all layers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from hwplugin.kernels.delta_rule import CHUNK

Integers = NDArray[np.int64]
# Bounds the scratch memory of a step, however many tokens it has.
CHUNKS_AT_ONCE = 32


@dataclass(frozen=True)
class Rows:
    """Runs of tokens, padded to one length by repeating a request's last."""

    tokens: Tensor  # [rows, length], places in the batch
    is_token: Tensor  # likewise
    # [rows, history + length]: the convolution's inputs, among the batch's and then the histories'.
    windows: Tensor
    outputs: Tensor  # [rows x length]: as `tokens`, but padding goes to a spare row after the batch


@dataclass(frozen=True)
class Slab:
    """Chunks that are prepared together. Each turn advances some of them and as many states."""

    rows: Rows
    turns: tuple[tuple[slice, slice], ...]


@dataclass(frozen=True)
class Short:
    """Requests that go token by token, and keep the state after each: a draft may be rejected."""

    requests: Tensor
    rows: Rows


@dataclass(frozen=True)
class Long:
    """Requests that go chunk by chunk, longest first, and keep only the last state."""

    requests: Tensor
    slabs: tuple[Slab, ...]
    tails: Tensor  # [requests, history]: the new histories, numbered as in `Rows.windows`


@dataclass(frozen=True)
class Batch:
    tokens: int
    short: Short | None
    long: Long | None

    @classmethod
    def of(cls, lengths: Integers, most_short: int, history: int, device: torch.device) -> "Batch":
        """`history` is how many earlier inputs the convolution reads."""
        short = np.flatnonzero(lengths <= most_short)
        long = np.argsort(-lengths, kind="stable")[: len(lengths) - len(short)]
        return cls(
            int(lengths.sum()),
            _Planner(lengths, short, history, device).short() if len(short) else None,
            _Planner(lengths, long, history, device).long() if len(long) else None,
        )


class _Planner:
    def __init__(
        self, lengths: Integers, requests: Integers, history: int, device: torch.device
    ) -> None:
        self._requests = requests
        self._lengths = lengths[requests]
        self._starts = (lengths.cumsum() - lengths)[requests]
        self._tokens = lengths.sum()
        self._history = history
        self._device = device

    def short(self) -> Short:
        members = np.arange(len(self._requests))
        rows = self._rows(members, np.zeros_like(members), self._lengths.max())
        return Short(self._send(self._requests), rows)

    def long(self) -> Long:
        firsts = np.arange(0, self._lengths[0], CHUNK)
        rounds, members = np.nonzero(firsts[:, None] < self._lengths)
        slabs = []
        for start in range(0, len(members), CHUNKS_AT_ONCE):
            part = slice(start, start + CHUNKS_AT_ONCE)
            rows = self._rows(members[part], firsts[rounds[part]], CHUNK)
            slabs.append(Slab(rows, tuple(_turns(rounds[part], members[part]))))
        last = self._lengths[:, None] + np.arange(-self._history, 0)
        tails = self._inputs(np.arange(len(self._requests)), last)
        return Long(self._send(self._requests), tuple(slabs), self._send(tails))

    def _rows(self, members: Integers, firsts: Integers, length: int) -> Rows:
        offsets = firsts[:, None] + np.arange(-self._history, length)
        windows = self._inputs(members, offsets)
        tokens = windows[:, self._history :]
        is_token = offsets[:, self._history :] < self._lengths[members, None]
        outputs = np.where(is_token, tokens, self._tokens).flatten()
        return Rows(*map(self._send, (tokens, is_token, windows, outputs)))

    def _inputs(self, members: Integers, offsets: Integers) -> Integers:
        """A negative offset from a request's first token reaches into its history."""
        members = members[:, None]
        in_batch = self._starts[members] + np.minimum(offsets, self._lengths[members] - 1)
        in_history = self._tokens + (members + 1) * self._history + offsets
        return np.where(offsets < 0, in_history, in_batch)

    def _send(self, values: NDArray[np.generic]) -> Tensor:
        return async_tensor_h2d(np.ascontiguousarray(values), device=self._device)


def _turns(rounds: Integers, members: Integers) -> Iterator[tuple[slice, slice]]:
    """The chunks of one round belong to neighbouring requests, since the longest come first."""
    edges = [0, *(np.flatnonzero(np.diff(rounds)) + 1).tolist(), len(rounds)]
    for start, end in itertools.pairwise(edges):
        yield slice(start, end), slice(int(members[start]), int(members[end - 1]) + 1)
