"""Tiled int8 weights, and quantisation inside the operators that come before a product."""

from typing import Protocol, TypeGuard

import torch
from torch import Tensor
from torch.nn import Module
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from hwplugin import envs
from hwplugin.backends.ascend.fused.layers import AscendSiluAndMul
from hwplugin.backends.ascend.fused.moe import Products, Rows
from hwplugin.backends.ascend.fused.w8a8 import has_int8_product
from hwplugin.backends.ascend.operators import contracts, int8, ops
from hwplugin.backends.ascend.speedups import trial
from hwplugin.portable import moe

# Those that hand the activation's result to their last projection, and to nothing else.
PLAIN_MLPS = ("DeepseekV2MLP", "Glm4MoeMLP", "LlamaMLP", "Qwen3MoeMLP")


class PlainMLP(Protocol):
    act_fn: AscendSiluAndMul
    down_proj: LinearBase


class Int8Products(Products):
    """Rows arrive as int8 and stay so between the two products."""

    takes_int8 = True

    def __init__(self, layer: RoutedExperts) -> None:
        super().__init__(layer)
        self.dtype = layer.params_dtype
        # EPLB moves experts as slices of these, which a tiled tensor does not have.
        self.is_tiled = not layer.moe_config.moe_parallel_config.enable_eplb
        self.w13 = self._laid_out(layer.w13_weight.data)
        self.w2 = self._laid_out(layer.w2_weight.data)
        # The fused operator's page allows 16 bits, but its kernel reads them as float32.
        self.wide_scale = layer.w13_weight_scale.data.float() if self.is_tiled else None

    def _laid_out(self, weight: Tensor) -> Tensor:
        return int8.tiled(weight.mT) if self.is_tiled else weight.mT

    def install(self) -> None:
        self.layer.quant_method.products = self
        if self.is_tiled:
            self.layer.w13_weight.data, self.layer.w2_weight.data = self.w13, self.w2

    def up(self, rows: Rows, counts: Tensor) -> Rows:
        rows, scale = int8.quantise(rows), self.layer.w13_weight_scale
        if self.wide_scale is not None and self.w13.shape[2] <= contracts.MAX_FUSED_SWIGLU_OUTPUTS:
            return int8.grouped_swiglu(rows, self.w13, self.wide_scale, counts)
        return int8.swiglu(ops.grouped_int8_linear(rows, self.w13, scale, counts, self.dtype))

    def down(self, rows: Rows, counts: Tensor) -> Tensor:
        scale = self.layer.w2_weight_scale
        return ops.grouped_int8_linear(int8.quantise(rows), self.w2, scale, counts, self.dtype)


def adopt(modules: list[Module], like: Tensor, has_lora: bool) -> None:
    linears: list[LinearBase] = [module for module in modules if has_int8_product(module)]
    linears = [layer for layer in linears if layer.weight.numel()]  # the MLA prolog took the others
    experts = [module for module in modules if _has_int8_swiglu_experts(module)]
    # An adapter would need the last projection's input as floats.
    mlps = [] if has_lora else [module for module in modules if _is_int8_mlp(module)]

    def largest_gap() -> float | None:
        gaps = [_linear_gap(layer, like) for layer in linears[:1]]
        gaps += [_activation_gap(mlp, like) for mlp in mlps[:1]]
        gaps += [_experts_gap(layer, like) for layer in experts[:1]]
        return max(gaps, default=None)

    if not trial.passes(envs.ASCEND_FUSED_INT8, "tiled and fused int8 products", largest_gap):
        return
    for layer in linears:
        layer.weight.data = int8.tiled(layer.weight.data)
    for mlp in mlps:
        mlp.act_fn.quantises = True
    for layer in experts:
        Int8Products(layer).install()


def _has_int8_swiglu_experts(module: Module) -> bool:
    return (
        isinstance(module, RoutedExperts)
        and module.w13_weight.dtype == torch.int8
        and not hasattr(module, "w13_weight_offset")
        and moe.is_plain_swiglu(module.moe_config)
    )


def _is_int8_mlp(module: Module) -> TypeGuard[PlainMLP]:
    return (
        type(module).__name__ in PLAIN_MLPS
        and isinstance(module.act_fn, AscendSiluAndMul)
        and has_int8_product(module.get_submodule("down_proj"))
    )


def _linear_gap(layer: LinearBase, like: Tensor) -> float:
    weight, scale = layer.weight.data, layer.weight_scale.data
    x = trial.normal(like, trial.TOKENS, len(weight))
    found = ops.int8_linear(x, int8.tiled(weight), scale)
    return trial.gap([found], [ops.int8_linear(x, weight, scale)])


def _activation_gap(mlp: PlainMLP, like: Tensor) -> float:
    x = trial.normal(like, trial.TOKENS, 2 * len(mlp.down_proj.weight))
    found, expected = int8.swiglu(x), int8.quantise(ops.swiglu(x))
    return trial.gap([found.widened(x.dtype)], [expected.widened(x.dtype)])


def _experts_gap(layer: RoutedExperts, like: Tensor) -> float:
    plain = layer.quant_method.products
    own = plain.own_experts
    x = trial.normal(like, trial.TOKENS, layer.moe_config.hidden_dim)
    chosen = torch.arange(trial.TOKENS, dtype=torch.int32, device=x.device)[:, None]
    chosen = chosen % len(own) + own.start
    inputs = (x, chosen, torch.ones_like(chosen, dtype=torch.float32))
    return trial.gap([Int8Products(layer).weighted_sum(*inputs)], [plain.weighted_sum(*inputs)])
