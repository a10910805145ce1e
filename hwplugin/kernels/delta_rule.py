"""The gated delta rule of Qwen3.5 and Qwen3-Next, in plain torch and float32.

A head's state is a matrix [value dim, key dim]. At each token it decays, and is then corrected so
that it maps the token's key closer to its value. The output is what it maps the query to.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 64  # a power of two


class Tokens(NamedTuple):
    """Each is [rows, heads, tokens, dim]. A token with no decay and no strength changes nothing."""

    query: Tensor
    key: Tensor  # of unit length
    value: Tensor
    log_decay: Tensor  # its dim is 1
    strength: Tensor  # likewise


def step(tokens: Tokens, index: int, state: Tensor) -> Tensor:
    """Takes the token `index` of each row into `state`, and returns [rows, heads, 1, value dim]."""
    query, key, value, log_decay, strength = (part[:, :, index, None] for part in tokens)
    state.mul_(log_decay.exp())
    correction = strength * (value - key @ state.mT)
    state.addcmul_(correction.mT, key)
    return query @ state.mT


@dataclass(frozen=True)
class Chunks:
    """All that can be worked out for rows of CHUNK tokens before their first states are known."""

    values: Tensor  # the corrections, if the first state is zero
    probes: Tensor  # what the first state takes away from them
    queries: Tensor  # decayed from the start
    scores: Tensor
    keys: Tensor  # decayed to the end
    decay: Tensor  # over the whole chunk

    @classmethod
    def of(cls, tokens: Tokens) -> "Chunks":
        query, key, value, log_decay, strength = tokens
        since_start = log_decay.cumsum(2)
        at_end = since_start[:, :, -1:]
        # Above the diagonal the exponent is positive, and could overflow.
        between = (since_start - since_start.mT).clamp_(max=0).exp_().tril_()
        solver = _invert_unit_lower(strength * (key @ key.mT) * between) * strength.mT
        decayed = since_start.exp()
        return cls(
            values=solver @ value,
            probes=solver @ (key * decayed),
            queries=query * decayed,
            scores=(query @ key.mT) * between,
            keys=key * (at_end - since_start).exp(),
            decay=at_end.exp(),
        )

    def advance(self, rows: slice, state: Tensor) -> Tensor:
        """Takes these chunks into their states, and returns [rows, heads, CHUNK, value dim]."""
        corrections = self.values[rows] - self.probes[rows] @ state.mT
        output = self.queries[rows] @ state.mT + self.scores[rows] @ corrections
        state.mul_(self.decay[rows]).add_(corrections.mT @ self.keys[rows])
        return output


def _invert_unit_lower(matrix: Tensor) -> Tensor:
    """As if it had ones on its diagonal and zeros above. It doubles the inverted blocks each turn.

    That needs matrix products alone. The shorter series in powers of the matrix would lose every
    digit where keys repeat.
    """
    identity, first, *others = _corners(matrix.device)
    inverse = identity - matrix * first
    for corners in others:
        inverse = inverse - inverse @ (matrix * corners) @ inverse
    return inverse


@functools.cache
def _corners(device: torch.device) -> tuple[Tensor, ...]:
    """The diagonal, and then the lower left quarters of its blocks of 2, 4, 8 and so on."""
    places = torch.arange(CHUNK, device="cpu")
    differing = places[:, None] ^ places
    sizes = (1 << power for power in range(CHUNK.bit_length() - 1))
    masks = [differing == 0, *((differing // size == 1).tril() for size in sizes)]
    return torch.stack(masks).float().to(device).unbind()
