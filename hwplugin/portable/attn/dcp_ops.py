"""The torch form of the kernel in vLLM's own DCP merge, for HWPLUGIN_DCP_MERGE=vllm."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from hwplugin.portable.runner_kernels import TorchKernel


def weigh_partial_output(
    outputs_ptr: Tensor,
    new_output_ptr: Tensor,
    lses_ptr: Tensor,
    vlse_ptr: Tensor,
    outputs_stride_B: int,
    outputs_stride_H: int,
    outputs_stride_D: int,
    lses_stride_N: int,
    lses_stride_B: int,
    lses_stride_H: int,
    lse_idx: int,
    HEAD_DIM: Any,
    N_ROUNDED: Any,
    IS_BASE_E: bool,
) -> None:
    scale = 1.0 if IS_BASE_E else math.log(2)
    lses = lses_ptr.float().nan_to_num(-torch.inf, -torch.inf, -torch.inf) * scale
    total = lses.logsumexp(0)
    vlse_ptr.copy_(total / scale)
    weight = (lses[lse_idx] - total).exp()[..., None]
    new_output_ptr.copy_(torch.where(weight > 0, outputs_ptr * weight, 0))


KERNEL_OVERRIDES: Mapping[str, TorchKernel] = MappingProxyType(
    {"vllm.v1.attention.ops.dcp.CorrectAttnCPOutKernel.kernel": TorchKernel(weigh_partial_output)}
)
