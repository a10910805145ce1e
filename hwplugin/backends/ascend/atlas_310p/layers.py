"""Rotary embeddings, SwiGLU and experts on the operators that a 310P has."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from hwplugin.backends.ascend import step
from hwplugin.backends.ascend.atlas_310p import operators
from hwplugin.backends.ascend.fused import layers
from hwplugin.backends.ascend.fused.moe import Products, Rows
from hwplugin.backends.ascend.operators import int8, ops
from hwplugin.backends.ascend.operators.fallback import is_fused
from hwplugin.portable import moe


class SiluAndMul(layers.AscendSiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor | int8.Quantised:
        if x.shape[-1] % operators.SWIGLU_ALIGNMENT:
            return self.forward_native(x)
        return super().forward_oot(x)


class Rotation:
    def forward_oot(
        self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None, *offsets: Any
    ) -> tuple[Tensor, Tensor | None]:
        dim, tokens = self.head_size, positions.numel()
        is_taken = self.is_neox_style and self.rotary_dim == dim in operators.ROTARY_DIMS
        objection = None if is_taken else "it does not turn the halves of a head of 64 or 128"
        if offsets or key is None or not tokens or not is_fused("a rotary embedding", objection):
            return self.forward_native(positions, query, key, *offsets)

        def angles() -> Tensor:
            table = self._match_cos_sin_cache_dtype(query).index_select(0, positions.flatten())
            halves = table.view(tokens, 2, -1).transpose(0, 1)
            return torch.cat((halves, halves), dim=2).contiguous()

        cos, sin = step.once_a_step(self, angles)
        shape = (tokens, -1, dim)
        turned_query, turned_key = operators.rotate(
            query.reshape(shape), key.reshape(shape), cos, sin
        )
        return turned_query.view(query.shape), turned_key.view(key.shape)


class Rotary(Rotation, layers.AscendRotary):
    pass


class Llama3Rotary(Rotation, layers.AscendLlama3Rotary):
    pass


class YarnRotary(Rotation, layers.AscendYarnRotary):
    pass


class DeepseekRotary(Rotation, layers.AscendDeepseekRotary):
    pass


# Each takes the place of the Ascend layer that it extends.
LAYERS = (SiluAndMul, Rotary, Llama3Rotary, YarnRotary, DeepseekRotary)


class TiledProducts(Products):
    """Its `counts` are running totals."""

    def __init__(self, layer: RoutedExperts) -> None:
        super().__init__(layer)
        for weight in (layer.w13_weight, layer.w2_weight):
            weight.data = int8.tiled(weight.data if weight.dtype == torch.int8 else weight.data.mT)

    def weighted_sum(
        self, x: Tensor, chosen: Tensor, weights: Tensor, is_padding: Tensor | None = None
    ) -> Tensor:
        """Every row must have an expert here, so one of ours stands in, with a weight of 0."""
        own = self.own_experts
        if len(own) < self.layer.global_num_experts:
            weights = weights * ((chosen >= own.start) & (chosen < own.stop))
            chosen = (chosen - own.start).clamp(0, len(own) - 1)
        rows, places, totals = operators.sort_by_expert(x, chosen, len(own))
        rows = self.up(rows, totals)
        return ops.sum_by_token(self.down(rows, totals), places, weights)

    def up(self, rows: Rows, counts: Tensor) -> Tensor:
        rows, config = self.project("w13", rows, counts), self.layer.moe_config
        is_taken = moe.is_plain_swiglu(config) and not rows.shape[1] % operators.SWIGLU_ALIGNMENT
        return ops.swiglu(rows) if is_taken else moe.activate(config, rows)

    def project(self, name: str, rows: Rows, counts: Tensor) -> Tensor:
        assert isinstance(rows, Tensor)
        weight = getattr(self.layer, f"{name}_weight")
        if weight.dtype == torch.int8:
            scale = getattr(self.layer, f"{name}_weight_scale")
            return operators.grouped_int8_linear(rows, weight, scale, counts)
        bias = getattr(self.layer, f"{name}_bias", None)
        return operators.grouped_linear(rows, weight, bias, counts)
