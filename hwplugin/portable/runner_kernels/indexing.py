"""Ragged batches, masked writes and bit sets, all with shapes that the host knows."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from hwplugin.kernels.ragged import count_reached
from hwplugin.portable.runner_kernels import shortcuts

BITS_PER_WORD = 32


def arange_like(tensor: Tensor, count: int) -> Tensor:
    return torch.arange(count, dtype=tensor.dtype, device=tensor.device)


def locate(starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The segment of each of the first `count` elements, and its offset in that segment.

    `starts` holds each segment's first element and then the total. Elements past the total count
    as a continuation of the last segment.
    """
    elements = arange_like(starts, count)
    segments = count_reached(starts[1:-1], elements)
    return segments, elements - starts[segments]


def locate_tokens(query_starts: Tensor, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """`locate` for a leading part of a token buffer, and which of those tokens are scheduled."""
    total = query_starts[-1]
    count = shortcuts.upper_bound(total, capacity)
    return *locate(query_starts, count), arange_like(total, count) < total


def read_clamped(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`table[rows, columns]`, with an arbitrary value where the column is out of range."""
    return table[alike(rows, columns.clamp(0, table.shape[1] - 1))]


def alike(*index: Tensor) -> tuple[Tensor, ...]:
    """Of one shape. An NPU would broadcast an index on its slow general-purpose cores."""
    return tuple(torch.broadcast_tensors(*index))


def as_words(values: Tensor) -> Tensor:
    """int64 as pairs of int32, along a new last axis. An NPU scatters int64 on those cores too."""
    return values.unsqueeze(-1).view(torch.int32)


def write_where(target: Tensor, index: tuple[Tensor, ...], values: Tensor, mask: Tensor) -> None:
    """`target[index] = values` where `mask` is set, for integers.

    Every index must be in range, but a masked one may repeat a real one. Writing the old value
    back would then race with the real write, so the difference is added instead.
    """
    index, values = alike(*index), values.to(target.dtype)
    if target.dtype == torch.int64:
        target, values, mask = as_words(target), as_words(values.contiguous()), mask.unsqueeze(-1)
    target.index_put_(index, (values - target[index]) * mask, accumulate=True)


def token_set(token_ids: Tensor, mask: Tensor, vocab_size: int) -> Tensor:
    """Marks, per row, the tokens listed where `mask` is set. Ids out of range are dropped."""
    spill_column = vocab_size
    columns = torch.where(mask & (token_ids >= 0), token_ids, spill_column).clamp(max=spill_column)
    marks = mask.new_zeros(len(token_ids), vocab_size + 1)
    return marks.scatter_(1, columns.long(), True)[:, :vocab_size]


@functools.cache
def _bit_values(device: torch.device) -> Tensor:
    bits = torch.arange(BITS_PER_WORD, dtype=torch.int32, device=device)
    return torch.ones_like(bits) << bits


def pack_bits(marks: Tensor) -> Tensor:
    """Rows of booleans as int32 words, lowest bit first."""
    padded = F.pad(marks, (0, -marks.shape[1] % BITS_PER_WORD))
    bits = padded.unflatten(1, (-1, BITS_PER_WORD)) * _bit_values(marks.device)
    return bits.sum(dim=2, dtype=torch.int32)


def unpack_bits(words: Tensor, count: int) -> Tensor:
    """The first `count` bits of each row of int32 words."""
    return (words.unsqueeze(2) & _bit_values(words.device)).bool().flatten(1)[:, :count]
