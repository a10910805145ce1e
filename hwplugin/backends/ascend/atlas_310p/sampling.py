"""Sampling on a chip that has no random numbers of its own."""

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d


class HostDraws:
    """The CPU draws one number for each row, which picks a place in the row's running total."""

    def __init__(self, *seeds: int) -> None:
        """Tensor-parallel ranks must be given the same seeds."""
        self._generator = np.random.default_rng([seed % 2**64 for seed in seeds])

    def __call__(self, logits: Tensor) -> Tensor:
        shares = 1 - self._generator.random((len(logits), 1), dtype=np.float32)  # never 0
        chances = logits.float().softmax(1)
        # Whatever the sum's roundings, a token that has no chance cannot be reached.
        totals = chances.cumsum(1).masked_fill_(chances == 0, 0)
        marks = totals.amax(1, keepdim=True) * async_tensor_h2d(shares, device=logits.device)
        # Not argmax, which may take any of several equal values.
        tokens = torch.arange(logits.shape[1], dtype=torch.float32, device=logits.device)
        return torch.where(totals >= marks, tokens, len(tokens) - 1).amin(1).long()
