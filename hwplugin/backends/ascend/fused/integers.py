"""Linear and expert layers that keep a checkpoint's integer weights."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    FusedMoeWeightScaleSupported,
    RoutedExperts,
)
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.parameter import (
    ChannelQuantScaleParameter,
    GroupQuantScaleParameter,
    ModelWeightParameter,
    PackedvLLMParameter,
)
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from hwplugin.backends.ascend.chip import lack_of
from hwplugin.backends.ascend.fused.moe import FusedExperts
from hwplugin.backends.ascend.fused.w8a8 import int8_product, lay_out_int8
from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.operators.fallback import is_fused
from hwplugin.errors import UnsupportedError
from hwplugin.hardware.records import WEIGHT_ONLY_MATMUL
from hwplugin.portable.quantised.integers import Form, Holding

PROJECTIONS = ("w13", "w2")


def method_for(layer: LinearBase | RoutedExperts, stored: Holding) -> QuantizeMethodBase | None:
    lack = None if stored.form is Form.W8A8 else lack_of(WEIGHT_ONLY_MATMUL)
    if not is_fused("a quantised layer, widened,", lack):
        return None
    if isinstance(layer, RoutedExperts):
        moe = layer.moe_config
        holding = _regrouped(stored, moe.hidden_dim, moe.intermediate_size_per_partition)
        return IntegerExperts(moe, holding)
    inputs = getattr(layer, "input_size_per_partition", layer.input_size)
    outputs = getattr(layer, "output_partition_sizes", [layer.output_size])
    holding = _regrouped(stored, inputs)
    objection = contracts.against_int8_linear(
        inputs, sum(outputs), is_mla_projection=layer.prefix.endswith("kv_b_proj")
    )
    if holding.form is Form.W4A16:
        objection = objection or contracts.against_int4(math.gcd(*outputs), holding.group)
    return IntegerLinear(holding) if is_fused("a quantised layer, widened,", objection) else None


def _regrouped(stored: Holding, *inputs: int) -> Holding:
    """With the largest groups that neither the checkpoint's nor this rank's share cuts."""
    return replace(stored, group=math.gcd(stored.group, *inputs)) if stored.group else stored


def _scale_names(holding: Holding) -> tuple[str, ...]:
    return ("weight_scale", "weight_offset") if holding.has_offsets else ("weight_scale",)


def _empty_scales(holding: Holding, rows: tuple[int, ...], inputs: int) -> Tensor:
    """Only the int8 product takes them in float32. Otherwise they have the model's type."""
    groups = inputs // holding.group if holding.group else 1
    dtype = torch.float32 if holding.form is Form.W8A8 else torch.get_default_dtype()
    return torch.empty(*rows, groups, dtype=dtype)


def _lay_out_scales(layer: torch.nn.Module, prefix: str, holding: Holding) -> None:
    """From [..., outputs, groups] to [..., groups, outputs], or [..., outputs] for one group."""
    for name in _scale_names(holding):
        values = getattr(layer, prefix + name).data.mT.squeeze(-2).contiguous()
        # The operators add their offset, which a checkpoint subtracts.
        replace_parameter(layer, prefix + name, -values if name == "weight_offset" else values)


@register_weight_loader_v2_supported_method
class IntegerLinear(LinearMethodBase):
    def __init__(self, holding: Holding) -> None:
        self.holding = holding

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *args: object,
        weight_loader: Callable[..., None],
        **kwargs: object,
    ) -> None:
        rows, inputs = sum(output_partition_sizes), input_size_per_partition
        by_row = {"output_dim": 0, "weight_loader": weight_loader}
        by_both = by_row | {"input_dim": 1}
        if self.holding.form is Form.W4A16:
            pairs = torch.empty(rows // 2, inputs, dtype=torch.int8)
            layer.weight = PackedvLLMParameter(data=pairs, packed_dim=0, packed_factor=2, **by_both)
        else:
            values = torch.empty(rows, inputs, dtype=torch.int8)
            layer.weight = ModelWeightParameter(data=values, **by_both)
        for name in _scale_names(self.holding):
            scales = _empty_scales(self.holding, (rows,), inputs)
            if self.holding.group:
                layer.register_parameter(name, GroupQuantScaleParameter(data=scales, **by_both))
            else:
                layer.register_parameter(name, ChannelQuantScaleParameter(data=scales, **by_row))

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        _lay_out_scales(layer, "", self.holding)
        if self.holding.form is Form.W8A8:
            lay_out_int8(layer, layer.weight.data, layer.weight_scale.data)
        elif self.holding.form is Form.W4A16:
            replace_parameter(layer, "weight", ops.int4_words(layer.weight.data))

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.holding.form is Form.W8A8:
            return int8_product(layer, x, bias)
        offset = layer.weight_offset if self.holding.has_offsets else None
        rows = ops.weight_only_linear(x.flatten(0, -2), layer.weight, layer.weight_scale, offset)
        output = rows.unflatten(0, x.shape[:-1])
        return output if bias is None else output + bias


@functools.cache
def _no_offsets(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The grouped operator insists on offsets, and all layers can share the same zeros."""
    return torch.zeros(shape, dtype=dtype, device=device)


class _IntegerExpertWeights(FusedMoEMethodBase):
    def __init__(self, moe: FusedMoEConfig, holding: Holding) -> None:
        super().__init__(moe)
        self.holding = holding
        if moe.has_bias:
            raise UnsupportedError(
                "Integer experts cannot have a bias.", "Use the model's bf16 checkpoint."
            )

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: object,
    ) -> None:
        width, holding = intermediate_size_per_partition, self.holding
        shapes = ((width * (1 + self.moe.is_act_and_mul), hidden_size), (hidden_size, width))
        is_packed = holding.form is Form.W4A16
        objection = contracts.against_int4(math.gcd(width, hidden_size), holding.group)
        if is_packed and objection:
            raise UnsupportedError(
                f"A device's part of a 4-bit expert is {width} by {hidden_size}, and {objection}.",
                "Keep the experts whole with -ep.",
            )
        scales = FusedMoeWeightScaleSupported["GROUP" if holding.group else "CHANNEL"]
        attributes = extra_weight_attrs | {"quant_method": scales.value}

        def add(name: str, empty: Tensor) -> None:
            layer.register_parameter(name, Parameter(empty, requires_grad=False))
            set_weight_attrs(getattr(layer, name), attributes)

        for name, (rows, columns) in zip(PROJECTIONS, shapes, strict=True):
            stored_rows = rows // 2 if is_packed else rows
            add(f"{name}_weight", torch.empty(num_experts, stored_rows, columns, dtype=torch.int8))
            for part in _scale_names(holding):
                add(f"{name}_{part}", _empty_scales(holding, (num_experts, rows), columns))

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        for name in PROJECTIONS:
            _lay_out_scales(layer, f"{name}_", self.holding)
            weight = getattr(layer, f"{name}_weight").data
            scale = getattr(layer, f"{name}_weight_scale").data
            if self.holding.form is Form.W8A8:
                scale = scale.to(ops.grouped_scale_dtype(layer.params_dtype))
                replace_parameter(layer, f"{name}_weight_scale", scale)
                continue
            if self.holding.form is Form.W4A16:
                replace_parameter(layer, f"{name}_weight", ops.int4_words(weight))
            if not self.holding.has_offsets:
                zeros = _no_offsets(scale.shape, scale.dtype, scale.device)
                setattr(layer, f"{name}_weight_offset", zeros)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels read one."""


class IntegerExperts(FusedExperts, _IntegerExpertWeights):
    pass
