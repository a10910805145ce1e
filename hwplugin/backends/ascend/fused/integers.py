"""Linear and expert layers that keep a ModelSlim checkpoint's integer weights."""

from collections.abc import Callable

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
from vllm.model_executor.parameter import ChannelQuantScaleParameter, ModelWeightParameter
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from hwplugin.backends.ascend.fused.moe import FusedExperts
from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.operators.fallback import is_fused
from hwplugin.errors import UnsupportedError
from hwplugin.portable.quantised.integers import Form

PROJECTIONS = ("w13", "w2")


def method_for(layer: LinearBase | RoutedExperts, form: Form) -> QuantizeMethodBase | None:
    if isinstance(layer, RoutedExperts):
        return IntegerExperts(layer.moe_config, form)
    objection = contracts.against_int8_linear(
        getattr(layer, "input_size_per_partition", layer.input_size),
        getattr(layer, "output_size_per_partition", layer.output_size),
        is_mla_projection=layer.prefix.endswith("kv_b_proj"),
    )
    return IntegerLinear(form) if is_fused("an int8 layer, widened,", objection) else None


def _row_parts(form: Form) -> tuple[str, ...]:
    return ("weight_scale", "weight_offset") if form is Form.W8A16 else ("weight_scale",)


@register_weight_loader_v2_supported_method
class IntegerLinear(LinearMethodBase):
    def __init__(self, form: Form) -> None:
        self.form = form

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *args: object,
        weight_loader: Callable[..., None],
        **kwargs: object,
    ) -> None:
        rows = sum(output_partition_sizes)
        by_row = {"output_dim": 0, "weight_loader": weight_loader}
        values = torch.empty(rows, input_size_per_partition, dtype=torch.int8)
        layer.weight = ModelWeightParameter(data=values, input_dim=1, **by_row)
        for part in _row_parts(self.form):
            column = torch.empty(rows, 1, dtype=torch.float32)
            layer.register_parameter(part, ChannelQuantScaleParameter(data=column, **by_row))

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        scale = layer.weight_scale.data.flatten()
        if self.form is Form.W8A8:
            replace_parameter(layer, "weight", layer.weight.data.T.contiguous())
            replace_parameter(layer, "weight_scale", scale)
            return
        # The operator adds its offset, which the checkpoint subtracts.
        offset = -layer.weight_offset.data.flatten()
        replace_parameter(layer, "weight_offset", offset.to(layer.params_dtype))
        replace_parameter(layer, "weight_scale", scale.to(layer.params_dtype))

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows, weight, scale = x.flatten(0, -2), layer.weight, layer.weight_scale
        if self.form is Form.W8A8:
            rows = ops.int8_linear(rows, weight, scale)
        else:
            rows = ops.weight_only_linear(rows, weight, scale, layer.weight_offset)
        output = rows.unflatten(0, x.shape[:-1])
        return output if bias is None else output + bias


class _IntegerExpertWeights(FusedMoEMethodBase):
    def __init__(self, moe: FusedMoEConfig, form: Form) -> None:
        super().__init__(moe)
        self.form = form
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
        **attributes: object,
    ) -> None:
        width = intermediate_size_per_partition
        shapes = ((width * (1 + self.moe.is_act_and_mul), hidden_size), (hidden_size, width))
        is_packed = self.form is Form.W4A16
        if is_packed and (width % contracts.INT4_PER_WORD or hidden_size % contracts.INT4_PER_WORD):
            raise UnsupportedError(
                f"A device's part of a 4-bit expert is {width} by {hidden_size}, and both must be "
                f"multiples of {contracts.INT4_PER_WORD}.",
                "Keep the experts whole with -ep.",
            )
        attributes |= {"quant_method": FusedMoeWeightScaleSupported.CHANNEL.value}

        def add(name: str, rows: int, columns: int, dtype: torch.dtype) -> None:
            empty = torch.empty(num_experts, rows, columns, dtype=dtype)
            layer.register_parameter(name, Parameter(empty, requires_grad=False))
            set_weight_attrs(getattr(layer, name), attributes)

        for name, (rows, columns) in zip(PROJECTIONS, shapes, strict=True):
            add(f"{name}_weight", rows // 2 if is_packed else rows, columns, torch.int8)
            for part in _row_parts(self.form):
                add(f"{name}_{part}", rows, 1, torch.float32)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        dtype = layer.params_dtype
        for name in PROJECTIONS:
            weight = getattr(layer, f"{name}_weight").data
            scale = getattr(layer, f"{name}_weight_scale").data.squeeze(2)
            if self.form is Form.W8A8:
                scale = scale.to(ops.grouped_scale_dtype(dtype))
                replace_parameter(layer, f"{name}_weight_scale", scale)
                continue
            if self.form is Form.W4A16:
                replace_parameter(layer, f"{name}_weight", ops.int4_words(weight))
                offset = torch.zeros_like(scale)
            else:
                offset = -getattr(layer, f"{name}_weight_offset").data.squeeze(2)
            replace_parameter(layer, f"{name}_weight_offset", offset.to(dtype))
            replace_parameter(layer, f"{name}_weight_scale", scale.to(dtype))

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels read one."""


class IntegerExperts(FusedExperts, _IntegerExpertWeights):
    def _project(self, layer: RoutedExperts, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        if self.form is Form.W8A8:
            return super()._project(layer, name, rows, counts)
        parts = (getattr(layer, f"{name}_weight{part}") for part in ("", "_scale", "_offset"))
        weight, scale, offset = parts
        return ops.weight_only_grouped_linear(rows, weight, scale, offset, counts)
