"""Finds the request of each token in a ragged batch, with no host sync."""

import torch


def count_reached(bounds: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """For each value, how many of the ascending `bounds` are at or below it."""
    if values.is_cpu:
        return torch.searchsorted(bounds, values, right=True)
    # An NPU searches on its slow AI CPU, and compares on its vector cores.
    return (values[:, None] >= bounds).sum(1, dtype=torch.int32)
