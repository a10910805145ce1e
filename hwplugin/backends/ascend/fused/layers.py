"""RMSNorm, rotary embeddings and SwiGLU on the fused operators."""

from typing import Any

import torch
from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    Llama3RotaryEmbedding,
    RotaryEmbedding,
    YaRNScalingRotaryEmbedding,
)

from hwplugin.backends.ascend.operators import contracts, int8, ops
from hwplugin.backends.ascend.operators.fallback import is_fused

PROVIDER = "hwplugin_ascend"


def _takes_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if x.device.type != "npu" or not x.numel():
        return False
    is_plain = variance_size is None and weight is not None and weight.dtype == x.dtype
    objection = "it covers part of a row, or has no weight of its input's type"
    return is_fused("an RMSNorm", None if is_plain else objection)


def _takes_add_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return x.dtype == x_residual.dtype and _takes_norm(x, weight, epsilon, variance_size)


def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    assert weight is not None
    return ops.rms_norm(x, weight, epsilon)


def _add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    assert weight is not None
    return ops.add_rms_norm(x, x_residual, weight, epsilon)


def register_norms() -> None:
    if PROVIDER not in ir.ops.rms_norm.impls:
        ir.ops.rms_norm.register_impl(PROVIDER, supports_args=_takes_norm)(_rms_norm)
        register = ir.ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=_takes_add_norm)
        register(_add_rms_norm)


class AscendSiluAndMul(SiluAndMul):
    quantises = False  # for an int8 projection that comes next

    def forward_oot(self, x: Tensor) -> Tensor | int8.Quantised:
        if self.quantises and x.ndim == 2 and x.numel():
            return int8.swiglu(x)
        return ops.swiglu(x) if x.numel() else self.forward_native(x)


class FusedRotation:
    """For vLLM's rotary classes that differ only in their table of cosines and sines."""

    def forward_oot(
        self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None, *offsets: Any
    ) -> tuple[Tensor, Tensor | None]:
        tokens = positions.numel()
        heads = query.numel() // max(1, tokens * self.head_size)
        objection = contracts.against_rotary(heads, self.rotary_dim, getattr(self, "mscale", 1))
        if offsets or not tokens or not is_fused("a rotary embedding", objection):
            return self.forward_native(positions, query, key, *offsets)

        angles = self._match_cos_sin_cache_dtype(query).index_select(0, positions.flatten())
        # vLLM stores each angle once, and the operator wants it for both values of a pair.
        angles = angles.view(tokens, 2, -1).transpose(0, 1)
        cos, sin = torch.stack((angles, angles), dim=2 if self.is_neox_style else 3).flatten(2)

        def rotate(x: Tensor) -> Tensor:
            rows = x.reshape(tokens, -1, self.head_size)
            rotated = ops.rotate(rows[..., : self.rotary_dim], cos, sin, self.is_neox_style)
            if self.rotary_dim < self.head_size:
                rotated = torch.cat((rotated, rows[..., self.rotary_dim :]), dim=-1)
            return rotated.view(x.shape)

        return rotate(query), None if key is None else rotate(key)


class AscendRotary(FusedRotation, RotaryEmbedding):
    pass


class AscendLlama3Rotary(FusedRotation, Llama3RotaryEmbedding):
    pass


class AscendYarnRotary(FusedRotation, YaRNScalingRotaryEmbedding):
    pass


class AscendDeepseekRotary(FusedRotation, DeepseekScalingRotaryEmbedding):
    pass
