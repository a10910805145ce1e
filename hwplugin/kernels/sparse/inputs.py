"""The two steps that lead from a sparse MLA layer's projections to its attention.

`sparse_inputs_torch` and `sparse_inputs_triton` both have them. Each works in float32, and rounds
once. Only the last dimension of a tensor has to be contiguous.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or with a bias a layer norm."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Rotary:
    table: Tensor  # [positions, rope], contiguous: the cosines and then the sines
    is_neox: bool  # a value's partner is in the other half, and not beside it


@dataclass(frozen=True)
class Keys:
    """A step's new keys, and where they go. `sparse_shapes` describes the two caches."""

    values: Tensor  # [tokens, width]
    norm: Norm
    rotary: Rotary
    cache: Tensor
    slots: Tensor  # int64, for the first tokens; those of slot -1 are lost, or go to slot 0
    cache_scale: Tensor | None = None  # of an e4m3 latent cache


@dataclass(frozen=True)
class Queries:
    values: Tensor  # [tokens, heads, width]
    rotary: Rotary


class InputKernels(Protocol):
    def prepare_keys(
        self,
        positions: Tensor,
        q_lora: Tensor,
        q_norm: Norm,
        latents: Keys | None,
        index: Keys | None,
    ) -> Tensor:
        """Cache the keys, and return the norm of `q_lora`, the queries' low-rank form.

        Of `latents`, the latent part is normalised and the rope part behind it is rotated. An index
        key is normalised as a whole, and then its first values are rotated.
        """

    def rotate_queries(
        self, positions: Tensor, queries: Queries, rotated: Tensor, index: Queries | None
    ) -> Tensor:
        """Rotate each query's last values into `rotated`, and return the others head-major.

        The first values of each index query are rotated in place.
        """
