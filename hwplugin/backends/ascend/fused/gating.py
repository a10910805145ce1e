"""The choice of experts on the fused operator, in place of vLLM's three routing functions."""

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import (
    grouped_topk as plain_grouped_topk,
)

from hwplugin.backends.ascend.chip import lack_of
from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.operators.fallback import is_fused
from hwplugin.portable import moe


def _choose(
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    scoring: str,
    bias: Tensor | None,
    is_padding: Tensor | None,
    groups: int = 1,
    top_groups: int = 1,
    factor: float = 1.0,
) -> tuple[Tensor, Tensor] | None:
    objection = lack_of("npu_moe_gating_top_k") or contracts.against_gating(
        logits.shape[1], groups, scoring, bias is not None, renormalize
    )
    if not is_fused("a layer's choice of experts", objection):
        return None
    is_sigmoid = scoring == "sigmoid"
    weights, experts = ops.choose_experts(
        logits, bias, top_k, groups, top_groups, is_sigmoid, factor
    )
    if renormalize and not is_sigmoid:
        weights = weights / weights.sum(1, keepdim=True)
        weights = weights if factor == 1 else weights * factor
    if is_padding is not None:
        experts = torch.where(is_padding[:, None], moe.NO_EXPERT, experts)
    return weights, experts


def _choose_into(
    weights: Tensor,
    experts: Tensor,
    logits: Tensor,
    renormalize: bool,
    scoring: str,
    bias: Tensor | None,
    is_padding: Tensor | None,
) -> None:
    if chosen := _choose(logits, experts.shape[1], renormalize, scoring, bias, is_padding):
        weights.copy_(chosen[0])
        experts.copy_(chosen[1])
    else:
        scores = logits.float().sigmoid() if scoring == "sigmoid" else logits.float().softmax(-1)
        moe.route(scores, weights, experts, renormalize, bias, is_padding)


def grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    bias, groups = e_score_correction_bias, (num_expert_group, topk_group)
    scoring, factor = scoring_func, routed_scaling_factor
    chosen = _choose(gating_output, topk, renormalize, scoring, bias, is_padding, *groups, factor)
    rest = (scoring, factor, bias, is_padding)
    return chosen or plain_grouped_topk(
        hidden_states, gating_output, topk, renormalize, *groups, *rest
    )


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    rest = (e_score_correction_bias, is_padding)
    _choose_into(topk_weights, topk_ids, gating_output, renormalize, "softmax", *rest)


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    rest = (e_score_correction_bias, is_padding)
    _choose_into(topk_weights, topk_ids, gating_output, renormalize, "sigmoid", *rest)
    if routed_scaling_factor != 1:
        topk_weights.mul_(routed_scaling_factor)
