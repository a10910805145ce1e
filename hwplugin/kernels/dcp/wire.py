"""The buffer of the all-to-all merge, in which each row's LSE travels behind its values."""

import torch

from hwplugin.kernels.dcp.partials import DcpKernels, Partials

# Triton moves whole vectors only where it knows that strides are multiples of this.
ALIGNMENT = 16


def pack(kernels: DcpKernels, partials: Partials) -> torch.Tensor:
    """[heads, tokens, width]. Equal cuts along the heads go to the ranks in order."""
    tokens, heads, dim = partials.values.shape
    wire = partials.values.new_empty(heads, tokens, _lse_column(dim) + ALIGNMENT)
    kernels.pack(partials, *_split(wire, dim))
    return wire


def merge(kernels: DcpKernels, received: torch.Tensor, out: torch.Tensor) -> None:
    """Merge one cut from each rank, laid end to end, into `out` [tokens, own heads, dim]."""
    _, heads, dim = out.shape
    kernels.merge(*_split(received.unflatten(0, (-1, heads)), dim), out.transpose(0, 1))


def _lse_column(dim: int) -> int:
    return -(-dim // ALIGNMENT) * ALIGNMENT


def _split(wire: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    word = _lse_column(dim) * wire.element_size() // torch.float32.itemsize
    return wire[..., :dim], wire.view(torch.float32)[..., word]
