"""What the torch and Triton forms of sparse MLA have in common: their calls and cache formats.

A position is a token's place in its whole sequence, and -1 is padding.

The latent cache is [pages, page size, width]. It holds the queries' dtype, or e4m3 with one scale
for all, or it is uint8 and PACKED_BYTES wide: vLLM's fp8_ds_mla.

The index cache is [pages, page size, dim] of the queries' dtype, or [pages, page size, dim + 4] of
uint8. A page of the latter holds all its keys in e4m3, and then their float32 scales.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import torch

from hwplugin.kernels import head_major
from hwplugin.kernels.mla.shapes import PACKED_GROUP, PACKED_LATENT
from hwplugin.kernels.shard import Shard

NO_TOKEN = -1
SCALE_BYTES = 4
# A packed token is its latent in e4m3, a float32 scale for each group of that, and bfloat16 rope.
PACKED_ROPE = 64
PACKED_BYTES = PACKED_LATENT + PACKED_LATENT // PACKED_GROUP * SCALE_BYTES + 2 * PACKED_ROPE
E4M3_MAX = 448.0
SMALLEST_INDEX_PEAK = 1e-4  # as in the model's own indexer
SMALLEST_PACKED_SCALE = 1e-4  # as in vLLM's writer

Choice = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Rows:
    """The query tokens of a step, whether of prefill or of decode. All tensors are int32."""

    requests: torch.Tensor  # [rows], each one's row of the block table
    keys: torch.Tensor  # [rows], how many of this shard's keys it may see; 0 for padding
    block_table: torch.Tensor  # [requests, pages]
    most_keys: int  # at least the largest of `keys`, and within the block table
    shard: Shard = Shard()  # noqa: RUF009
    step: int = 1  # these are every n-th of the batch's rows

    def __len__(self) -> int:
        return self.keys.shape[0]

    def __getitem__(self, rows: slice) -> "Rows":
        return replace(
            self,
            requests=self.requests[rows].contiguous(),
            keys=self.keys[rows].contiguous(),
            step=self.step * (rows.step or 1),
        )


def new_choice(rows: int, count: int, device: torch.device) -> Choice:
    return (
        torch.empty((rows, count), dtype=torch.float32, device=device),
        torch.empty((rows, count), dtype=torch.int32, device=device),
    )


def new_output(
    rows: int, heads: int, dim: int, like: torch.Tensor, token_major: bool
) -> torch.Tensor:
    if token_major:
        return like.new_empty(rows, heads, dim)
    return head_major.empty(rows, heads, dim, like)


class SparseKernels(Protocol):
    """What `sparse_torch` and `sparse_triton` both have. None of it waits for the device.

    A choice is scores (float32) and positions (int32), both [rows, count]. It holds each row's
    best tokens in any fixed order, with ties going to the earlier position. Its padding, which may
    stand anywhere, is (-inf, -1). An `out` is contiguous, and is filled and returned.
    """

    def write_index_keys(
        self, keys: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
    ) -> None:
        """Store [tokens, dim] at int64 `slots`. Those of slot -1 are lost, or go to slot 0.

        A key's scale is the least power of two that brings it into e4m3's range.
        """

    def choose_tokens(
        self,
        queries: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        rows: Rows,
        count: int,
        *,
        out: Choice | None = None,
    ) -> Choice:
        """This shard's choice. Queries are [rows, heads, dim], and weights [rows, heads].

        A key's score is the weighted sum over heads of relu(query . key).
        """

    def merge_choices(
        self,
        scores: torch.Tensor,
        positions: torch.Tensor,
        count: int,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The positions of the choice among several shards', which are [shards, rows, count]."""

    def attend(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        cache: torch.Tensor,
        rows: Rows,
        positions: torch.Tensor,
        scale: float,
        cache_scale: torch.Tensor | None = None,
        *,
        token_major: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attention over the positions that this shard holds and that the row may see.

        Queries are [rows, heads, width], or [rows, groups, heads of a group, width].
        The output is [rows, heads, latent], stored head-major unless `token_major`. The natural LSE
        is float32 [rows, heads]. A row with no such position gets 0 and -inf.
        """
