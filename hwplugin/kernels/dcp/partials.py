"""One rank's attention over its shard of the cache, as the DCP merges take it."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from hwplugin.errors import BadInputError


@dataclass(slots=True)
class Partials:
    """A row is empty if it is padding, its shard has no keys, or its LSE is not finite.

    An empty row's values may be anything. Tokens and heads may have any strides.
    """

    values: torch.Tensor  # [tokens, the whole group's heads, dim]
    lse: torch.Tensor  # [tokens, heads]
    seq_lens: torch.Tensor | None = None  # [requests], the keys in this shard
    query_starts: torch.Tensor | None = None  # [requests + 1], from 0; later rows are padding
    natural_log: bool = True  # or else base 2

    def __post_init__(self) -> None:
        if self.values.ndim != 3 or self.lse.shape != self.values.shape[:2]:
            raise BadInputError(
                f"Partial outputs of shape {tuple(self.values.shape)} came with an LSE of shape "
                f"{tuple(self.lse.shape)}.",
                "Pass [tokens, heads, dim] and [tokens, heads].",
            )
        if self.values.stride(2) != 1:
            raise BadInputError(
                f"Partial outputs have strides {self.values.stride()}.",
                "Make the last dimension contiguous.",
            )
        boundaries = None if self.seq_lens is None else (self.seq_lens.numel() + 1,)
        if boundaries != (None if self.query_starts is None else self.query_starts.shape):
            raise BadInputError(
                "The query starts do not match the shard's lengths.",
                "Pass [requests] lengths with [requests + 1] starts, or neither.",
            )

    def rows(self, first: int, end: int) -> "Partials":
        starts = None if self.query_starts is None else (self.query_starts - first).clamp(min=0)
        return replace(
            self, values=self.values[first:end], lse=self.lse[first:end], query_starts=starts
        )

    @property
    def lse_scale(self) -> float:
        return 1.0 if self.natural_log else math.log(2)


class DcpKernels(Protocol):
    """What `dcp_torch` and `dcp_triton` both have. All their tensors put heads before tokens."""

    def pack(self, partials: Partials, values: torch.Tensor | None, lses: torch.Tensor) -> None:
        """Fill `lses` [heads, tokens] with natural LSEs, -inf for empty rows, and copy `values`."""

    def merge(
        self, values: torch.Tensor, lses: torch.Tensor, out: torch.Tensor, first_rank: int = 0
    ) -> None:
        """Sum `values` [some ranks, heads, tokens, dim] into `out`, each by its rank's weight.

        `lses` [ranks, heads, tokens] are every rank's, and `values` start at `first_rank`.
        """
