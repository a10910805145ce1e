"""How far a result lies from its reference."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hwplugin.kernels.mla.cases import LSE_TOLERANCE, OUTPUT_TOLERANCE


class Gap(NamedTuple):
    what: str
    error: float
    tolerance: float

    def share_of_tolerance(self) -> float:
        return self.error / self.tolerance if self.tolerance else math.inf if self.error else 0


# It is given a device, or a rank, and the dtype to compute in.
Check = Callable[[Any, torch.dtype], Iterator[Gap]]


def absolute(what: str, actual: Tensor, expected: Tensor, tolerance: float = 0) -> Gap:
    return Gap(what, _largest_error(actual, expected, 1), tolerance)


def relative(what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Gap:
    """As a share of the largest value in the reference's row."""
    peaks = expected.float().abs().amax(-1, keepdim=True)
    error = _largest_error(actual, expected, torch.where(peaks > 0, peaks, 1))
    return Gap(what, error, OUTPUT_TOLERANCE[dtype])


def of_attention(
    actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype
) -> Iterator[Gap]:
    yield relative("output", actual[0], expected[0], dtype)
    yield absolute("LSE", actual[1], expected[1], LSE_TOLERANCE)


def _largest_error(actual: Tensor, expected: Tensor, unit: Tensor | float) -> float:
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.cpu().float(), expected.float()
    # Equal infinities have no difference.
    errors = torch.where(actual == expected, 0, (actual - expected).abs() / unit)
    return errors.nan_to_num(math.inf, math.inf).max().item()
