"""One Gated DeltaNet layer between its projections: the convolution, the gates and the rule."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hwplugin.kernels import delta_rule
from hwplugin.portable.linear.batch import Long, Rows, Short
from hwplugin.portable.linear.places import Step

UNIT_LENGTH_EPSILON = 1e-6


@dataclass(frozen=True)
class Pages:
    """A layer's share of the cache. Each page is a state, a history of inputs, and padding.

    Whole pages are read and written, since an NPU would copy a strided view of the cache first.
    """

    words: Tensor  # int32 [pages, words], contiguous
    state_shape: tuple[int, ...]
    state_dtype: torch.dtype
    history_shape: tuple[int, int]
    history_dtype: torch.dtype

    def read(self, pages: Tensor, is_new: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.words.index_select(0, pages).masked_fill_(is_new[:, None], 0)
        state, history = self._parts(rows)
        return state.to(torch.float32, memory_format=torch.contiguous_format, copy=True), history

    def write(self, pages: Tensor, state: Tensor, history: Tensor) -> None:
        rows = self.words.new_empty(len(pages), self.words.shape[1])
        for part, values in zip(self._parts(rows), (state, history), strict=True):
            part.copy_(values)
        self.words.index_copy_(0, pages, rows)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        self.words.index_copy_(0, targets, self.words.index_select(0, sources))

    def _parts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        elements = math.prod(self.state_shape)
        state = rows.view(self.state_dtype)[:, :elements]
        start = elements * self.state_dtype.itemsize // self.history_dtype.itemsize
        history = rows.view(self.history_dtype)[:, start : start + math.prod(self.history_shape)]
        return state.unflatten(1, self.state_shape), history.unflatten(1, self.history_shape)


@dataclass(frozen=True)
class Mixer:
    """A step's inputs to one layer, with a row for each token."""

    inputs: Tensor  # queries, keys and values side by side, before the convolution
    log_decay: Tensor  # float32 [tokens, value heads]
    strength: Tensor  # likewise
    filters: Tensor  # float32 [history + 1, channels]
    pages: Pages
    step: Step

    def run(self) -> Tensor:
        """[tokens, value heads, value dim], in the type of the inputs."""
        batch = self.step.batch
        output = self.inputs.new_empty(batch.tokens + 1, *self.pages.state_shape[:2])
        if batch.short:
            self._run_short(batch.short, output)
        if batch.long:
            self._run_long(batch.long, output)
        return output[:-1]

    def _run_short(self, short: Short, output: Tensor) -> None:
        places = self.step.places
        state, inputs = self._start(short.requests)
        windows = inputs[short.rows.windows]
        tokens = self._tokens(windows, short.rows)
        targets = places.later[short.requests].T.contiguous()
        outputs = []
        for index in range(short.rows.tokens.shape[1]):
            outputs.append(delta_rule.step(tokens, index, state))
            history = windows[:, index + 1 : index + len(self.filters)]
            self.pages.write(targets[index], state, history)
        if places.block_end is not None:
            self.pages.copy(*places.block_end[short.requests].T.contiguous())
        _store(output, short.rows, torch.cat(outputs, dim=2))

    def _run_long(self, long: Long, output: Tensor) -> None:
        state, inputs = self._start(long.requests)
        for slab in long.slabs:
            chunks = delta_rule.Chunks.of(self._tokens(inputs[slab.rows.windows], slab.rows))
            outputs = [chunks.advance(rows, state[members]) for rows, members in slab.turns]
            _store(output, slab.rows, torch.cat(outputs))
        self.pages.write(self.step.places.last[long.requests, 0], state, inputs[long.tails])

    def _start(self, requests: Tensor) -> tuple[Tensor, Tensor]:
        """These requests' states, and the batch's inputs followed by their histories."""
        first = self.step.places.first[requests, 0]
        state, history = self.pages.read(first, self.step.is_new[requests])
        return state, torch.cat((self.inputs, history.flatten(0, 1).to(self.inputs.dtype)))

    def _tokens(self, windows: Tensor, rows: Rows) -> delta_rule.Tokens:
        length = rows.tokens.shape[1]
        windows = windows.float()
        mixed = windows[:, :length] * self.filters[0]
        for shift in range(1, len(self.filters)):
            mixed.addcmul_(windows[:, shift : shift + length], self.filters[shift])
        mixed = functional.silu(mixed)

        heads, value_dim, key_dim = self.pages.state_shape
        value = mixed[..., -heads * value_dim :].unflatten(2, (heads, value_dim))
        pairs = mixed[..., : -heads * value_dim].unflatten(2, (2, -1, 1, key_dim))
        pairs = pairs * (pairs.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPSILON).rsqrt()
        # Several value heads share each query and key head.
        pairs = pairs.expand(-1, -1, -1, -1, heads // pairs.shape[3], -1).flatten(3, 4)
        query, key = pairs.unbind(2)
        gates = (
            (gate[rows.tokens] * rows.is_token[..., None])[..., None]
            for gate in (self.log_decay, self.strength)
        )
        parts = (query * key_dim**-0.5, key, value, *gates)
        return delta_rule.Tokens(*(part.transpose(1, 2) for part in parts))


def _store(output: Tensor, rows: Rows, values: Tensor) -> None:
    output.index_copy_(0, rows.outputs, values.transpose(1, 2).flatten(0, 1).to(output.dtype))
