"""RMSNorm as one torch call. vLLM's own torch form makes eight."""

import torch
from torch.nn import functional
from vllm import ir

PROVIDER = "hwplugin"


def _is_plain(
    x: torch.Tensor, weight: torch.Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return variance_size is None and (weight is None or weight.dtype == x.dtype)


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, epsilon: float, variance_size: int | None = None
) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, epsilon)


def register() -> None:
    if PROVIDER not in ir.ops.rms_norm.impls:
        ir.ops.rms_norm.register_impl(PROVIDER, supports_args=_is_plain)(rms_norm)
