"""`index_fill_`, which a 310P lacks."""

import torch
from torch import Tensor

from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import OPAQUE, Patch, Phase

# The model runner applies it, since the backend's patches come before the chip is known.
PATCH = Patch(
    name="310p-index-fill",
    target="torch:Tensor.index_fill_",
    replacement=f"{__name__}:index_fill_",
    phase=Phase.WORKER,
    backends=frozenset({Backend.ASCEND}),
    signature=OPAQUE,
    reason="vLLM's sampler clears a new request's rows with it, and masks tokens.",
    removable_when="CANN has the operator for this chip.",
)


def index_fill_(tensor: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    """Through a mask, so that the CPU need not wait to learn which places it holds."""
    size = tensor.shape[dim]
    places = torch.arange(size, dtype=torch.int32, device=tensor.device)
    wanted = index.int().view(-1, 1)
    is_filled = ((places == wanted) | (places - size == wanted)).any(0)
    shape = [1] * tensor.ndim
    shape[dim] = size
    return tensor.masked_fill_(is_filled.view(shape), value)
