"""The operators that take or give int8 activations, and the tiled layout of their weights."""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

_NZ = 29  # FRACTAL_NZ, the layout in which the matrix unit reads
_COUNTS = 1
_BY_TOKEN = 1


class Quantised(NamedTuple):
    values: Tensor  # int8 [tokens, width]
    scales: Tensor  # float32 [tokens]

    @property
    def ndim(self) -> int:
        """vLLM's linear layers ask before they pass their input on."""
        return self.values.ndim

    def widened(self, dtype: torch.dtype) -> Tensor:
        return (self.values * self.scales[:, None]).to(dtype)


def tiled(weight: Tensor) -> Tensor:
    """A copy that only matmuls may read. It must not be sliced or reshaped."""
    torch_npu.npu.config.allow_internal_format = True
    return torch_npu.npu_format_cast(weight.clone(memory_format=torch.contiguous_format), _NZ)


def quantise(x: Tensor | Quantised) -> Quantised:
    if isinstance(x, Quantised):
        return x
    return Quantised(*torch_npu.npu_dynamic_quant(x.contiguous()))


def linear(x: Quantised, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """weight is int8 [in, out], scale [out]."""
    return torch_npu.npu_quant_matmul(
        x.values, weight, scale, pertoken_scale=x.scales, output_dtype=dtype
    )


def swiglu(x: Tensor) -> Quantised:
    """x is [tokens, 2 x width], with the gates first."""
    return Quantised(
        *torch_npu.npu_dequant_swiglu_quant(x, activate_left=True, quant_mode=_BY_TOKEN)
    )


def grouped_swiglu(x: Quantised, weight: Tensor, scale: Tensor, counts: Tensor) -> Quantised:
    """The experts' first product and their activation.

    weight is `tiled`, [experts, in, out], and `scale` is float32.
    """
    return Quantised(
        *torch_npu.npu_grouped_matmul_swiglu_quant_v2(
            x.values, [weight], [scale], x.scales, counts, group_list_type=_COUNTS
        )
    )
