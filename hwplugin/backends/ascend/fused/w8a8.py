"""int8 weights from compressed-tensors checkpoints, with activations quantised by token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from vllm.model_executor.kernels.linear import Int8ScaledMMLinearKernel
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_int8 import (  # noqa: E501
    CompressedTensorsW8A8Int8MoEMethod,
)
from vllm.model_executor.layers.quantization.utils.w8a8_utils import convert_to_channelwise
from vllm.model_executor.utils import replace_parameter

from hwplugin.backends.ascend.fused.moe import FusedExperts
from hwplugin.backends.ascend.operators import contracts, int8, ops
from hwplugin.backends.ascend.operators.fallback import is_fused
from hwplugin.backends.ascend.operators.int8 import Quantised
from hwplugin.errors import UnsupportedError


def lay_out_int8(layer: Module, weight: Tensor, scale: Tensor) -> None:
    """From [out, in], as checkpoints have it."""
    replace_parameter(layer, "weight", weight.T.contiguous())
    replace_parameter(layer, "weight_scale", scale.flatten())
    vars(layer)["has_int8_product"] = True


def has_int8_product(layer: Module) -> bool:
    """Whether it has been through `lay_out_int8`."""
    return vars(layer).get("has_int8_product", False)


def int8_product(layer: LinearBase, x: Tensor | Quantised, bias: Tensor | None) -> Tensor:
    if isinstance(x, Quantised):
        output = int8.linear(x, layer.weight, layer.weight_scale, layer.params_dtype)
    else:
        output = ops.int8_linear(x.flatten(0, -2), layer.weight, layer.weight_scale)
        output = output.unflatten(0, x.shape[:-1])
    return output if bias is None else output + bias


class AscendInt8Linear(Int8ScaledMMLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if config.is_static_input_scheme or not config.input_symmetric:
            return False, "needs dynamic, symmetric activation scales"
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        weight, scale = layer.weight.data, layer.weight_scale.data
        if not self.config.is_channelwise:
            scale = convert_to_channelwise(scale, layer.logical_widths)
        is_mla_projection = getattr(layer, "is_mla_kv_b_proj", False)
        objection = contracts.against_int8_linear(weight.shape[1], len(weight), is_mla_projection)
        if not is_fused("an int8 layer, widened,", objection):
            replace_parameter(layer, "weight", (weight * scale).to(layer.params_dtype))
            return
        lay_out_int8(layer, weight, scale)

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if layer.weight.is_floating_point():
            return functional.linear(x, layer.weight, bias)
        return int8_product(layer, x, bias)


class AscendInt8MoEMethod(FusedExperts, CompressedTensorsW8A8Int8MoEMethod):
    def __init__(
        self, weight_quant: Any, input_quant: Any, moe: Any, layer_name: str | None = None
    ) -> None:
        # The parent's constructor ends by looking for a kernel among vLLM's own.
        FusedMoEMethodBase.__init__(self, moe)
        self.weight_quant, self.input_quant = weight_quant, input_quant
        self.static_input_scales = False
        if weight_quant.strategy != "channel" or moe.has_bias:
            raise UnsupportedError(
                "int8 experts need a scale for each output channel, and no bias.",
                "Use the model's bf16 checkpoint, or quantise it by channel.",
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        dtype = ops.grouped_scale_dtype(layer.params_dtype)
        for name in ("w13_weight_scale", "w2_weight_scale"):
            replace_parameter(layer, name, getattr(layer, name).data.squeeze(2).to(dtype))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""
