"""The only code in this package that reads tensor values, and it does so only on the CPU.

There a read costs nothing, and it saves work that an accelerator does blindly to avoid a sync.
A runner may also say what it knows of a step. A caller gets the same final result from either
branch.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

# Few enough logits that a chain of elementwise ops stays in the CPU's cache.
_CHUNK_ELEMENTS = 400_000


_IS_PLAIN_DECODE = ContextVar("is_plain_decode", default=False)


@contextlib.contextmanager
def plain_decode(holds: bool) -> Iterator[None]:
    """Promises that every request is live, is past its prompt, and has one token with no draft.

    Each also has room for the token that it is about to get.
    """
    token = _IS_PLAIN_DECODE.set(holds)
    try:
        yield
    finally:
        _IS_PLAIN_DECODE.reset(token)


def is_plain_decode() -> bool:
    return _IS_PLAIN_DECODE.get()


def is_readable(tensor: Tensor) -> bool:
    return tensor.is_cpu


def upper_bound(values: Tensor, limit: int) -> int:
    """The largest value, held within [0, limit]; on an accelerator, `limit`."""
    return max(0, min(int(values.max()), limit)) if is_readable(values) else limit


def may_be_any(mask: Tensor) -> bool:
    """False only if no element is set."""
    return bool(mask.any()) if is_readable(mask) else True


def covering_index(mask: Tensor) -> Tensor | slice:
    """An index that selects at least the set elements of a vector."""
    # A gather and a scatter cost more than they save on a dense selection.
    if is_readable(mask) and 2 * int(mask.count_nonzero()) <= len(mask):
        return mask.nonzero().squeeze(1)
    return slice(None)


def row_chunks(scores: Tensor) -> list[slice]:
    """The rows in groups to work through in turn; on an accelerator, one group."""
    if not is_readable(scores):
        return [slice(None)]
    size = max(1, _CHUNK_ELEMENTS // scores.shape[1])
    return [slice(first, first + size) for first in range(0, len(scores), size)]


def row_argmax(scores: Tensor) -> Tensor:
    """Each row's first NaN, or else its first maximum."""
    if not is_readable(scores):
        return scores.argmax(dim=1)
    # NumPy's argmax and sort use SIMD and torch's do not. NumPy has no bfloat16.
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return torch.from_numpy(scores.numpy().argmax(axis=1))


def largest_values(scores: Tensor, count: int) -> Tensor:
    """Each row's `count` largest float32 values, in descending order."""
    if not is_readable(scores):
        return scores.topk(count, dim=1).values
    values = scores.numpy()
    if count < values.shape[1]:
        values = np.partition(values, -count, axis=1)[:, -count:]
    return torch.from_numpy(np.sort(values, axis=1)).flip(1)
