"""Mixture-of-experts layers in plain torch, around a grouped matmul that a backend supplies."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from hwplugin.errors import UnsupportedError
from hwplugin.topology.support import USE_CUDA

GPT_OSS_SLOPE, GPT_OSS_LIMIT = 1.702, 7.0
# By vLLM's name, less the "_no_mul" that marks an ungated expert.
_ACTIVATIONS: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = MappingProxyType(
    {
        "silu": functional.silu,
        "gelu": functional.gelu,
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
        "relu2": lambda x: functional.relu(x).square(),
        "swigluoai": lambda x: x * (GPT_OSS_SLOPE * x).sigmoid(),
    }
)
NO_EXPERT = -1


class PortableMoEMethod(UnquantizedFusedMoEMethod):
    """Sorts tokens by expert, runs each projection as one grouped matmul, and sums them back."""

    is_monolithic = False  # vLLM's router picks the experts

    @abstractmethod
    def grouped_linear(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, counts: torch.Tensor
    ) -> torch.Tensor:
        """Pass the first counts[0] rows through expert 0, the next counts[1] through 1, and so on.

        Rows beyond those belong to no local expert, and may come back holding anything.
        """

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        require_activation(self.moe)
        super().create_weights(layer, *args, **kwargs)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """The routed experts' sum. vLLM's runner adds the shared experts."""
        tokens, top_k = topk_ids.shape
        local_experts = layer.w13_weight.shape[0]
        experts = local_expert_ids(layer, topk_ids.flatten()).long()
        is_local = experts != NO_EXPERT
        experts = torch.where(is_local, experts, local_experts)  # sorts the others last
        order = experts.argsort(stable=True)
        counts = experts.new_zeros(local_experts + 1).index_add_(0, experts, is_local.long())[:-1]

        hidden = x.index_select(0, order // top_k)
        weights = topk_weights.reshape(-1, 1)
        if layer.apply_router_weight_on_input:
            hidden = hidden * weights[order].to(x.dtype)
            weights = torch.ones_like(weights)
        hidden = self.grouped_linear(
            hidden, layer.w13_weight, getattr(layer, "w13_bias", None), counts
        )
        hidden = activate(self.moe, hidden)
        hidden = self.grouped_linear(
            hidden, layer.w2_weight, getattr(layer, "w2_bias", None), counts
        )

        routed = torch.empty_like(hidden).index_copy_(0, order, hidden)
        weighted = torch.where(is_local[:, None], routed * weights, 0)
        return weighted.view(tokens, top_k, hidden.shape[1]).sum(1).to(x.dtype)


def local_expert_ids(layer: Any, experts: torch.Tensor) -> torch.Tensor:
    """NO_EXPERT for padding, and for an expert on another rank."""
    if layer.expert_map is None:
        return experts
    return torch.where(experts == NO_EXPERT, NO_EXPERT, layer.expert_map[experts.clamp(min=0)])


def require_activation(moe: Any) -> None:
    if _activation_name(moe.activation) not in _ACTIVATIONS:
        raise UnsupportedError(
            f"This model's experts use the {moe.activation.value} activation, and this "
            f"backend has only {', '.join(_ACTIVATIONS)}.",
            USE_CUDA,
        )


def is_plain_swiglu(moe: Any) -> bool:
    return moe.activation.value == "silu" and moe.swiglu_limit is None


def activate(moe: Any, hidden: torch.Tensor) -> torch.Tensor:
    name = _activation_name(moe.activation)
    if not moe.activation.is_gated:
        return _ACTIVATIONS[name](hidden)
    if name == "swigluoai":  # its gates and values take turns
        gate, up = hidden.clamp(max=GPT_OSS_LIMIT).unflatten(-1, (-1, 2)).unbind(-1)
        return _ACTIVATIONS[name](gate) * (up.clamp(min=-GPT_OSS_LIMIT) + 1)
    gate, up = hidden.chunk(2, dim=-1)
    if name == "silu" and (limit := moe.swiglu_limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return _ACTIVATIONS[name](gate) * up


def _activation_name(activation: Any) -> str:
    return activation.value.removesuffix("_no_mul")


def route(
    scores: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None,
    is_padding: torch.Tensor | None,
) -> None:
    """The bias steers the choice of experts, but is no part of their weights."""
    chosen = (scores if bias is None else scores + bias).topk(topk_ids.shape[1]).indices
    weights = scores.gather(1, chosen)
    if renormalize:
        weights = weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)
    topk_weights.copy_(weights)
    topk_ids.copy_(chosen)
    if is_padding is not None:
        topk_ids.masked_fill_(is_padding[:, None], NO_EXPERT)


def topk_softmax(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
) -> None:
    scores = gating_output.float().softmax(-1)
    route(scores, topk_weights, topk_ids, renormalize, e_score_correction_bias, is_padding)


def topk_sigmoid(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> None:
    scores = gating_output.float().sigmoid()
    route(scores, topk_weights, topk_ids, renormalize, e_score_correction_bias, is_padding)
    topk_weights.mul_(routed_scaling_factor)
