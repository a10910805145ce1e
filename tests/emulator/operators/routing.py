"""MoE routing: choosing experts, sorting tokens by expert, and putting them back."""

import math

import torch

from tests.emulator import chips, memory
from tests.emulator.operators.quantising import quantise
from tests.emulator.operators.registry import reference
from tests.emulator.operators.rules import (
    FLOATS,
    emulated,
    require,
    require_dtype,
    require_shape,
)

PARAMETERS = "page, Parameters"
UNPERMUTE = "aclnnMoeTokenUnpermute, Parameters"
ON_310P = "vllm-ascend, _310p/fused_moe"
UNQUANTISED, DYNAMIC_INT8 = -1, 1


def _best(scores, count):
    """Ties go to the lower index, as in the page's equivalent code."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


@reference("npu_moe_gating_top_k")
def gating_top_k(
    x,
    k,
    bias,
    k_group,
    group_count,
    group_select_mode,
    renorm,
    norm_type,
    out_flag,
    routed_scaling_factor,
    eps,
):
    require_dtype(FLOATS, PARAMETERS, x=x)
    require(x.dim() == 2, "x must have 2 axes", PARAMETERS)
    tokens, experts = x.shape
    require_dtype((x.dtype,), PARAMETERS, bias=bias)
    require_shape((experts,), PARAMETERS, bias=bias)
    require(group_count > 0 and experts % group_count == 0, "groups must be equal", PARAMETERS)
    per_group = experts // group_count
    require(per_group > 2, "a group needs more than 2 experts", PARAMETERS)
    padded = math.ceil(per_group / 32) * 32 * group_count
    require(padded <= 2048, "groups, each padded to 32, hold at most 2048 experts", PARAMETERS)
    require(1 <= k_group <= group_count, "k_group must be from 1 to group_count", PARAMETERS)
    require(1 <= k <= per_group * k_group, "k must fit in the chosen groups", PARAMETERS)
    require(renorm == 0, "renorm must be 0", PARAMETERS)
    require({norm_type, group_select_mode} <= {0, 1}, "the modes must be 0 or 1", PARAMETERS)

    def kernel():
        scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
        ranked = scores if bias is None else scores + bias.float()
        groups = ranked.reshape(tokens, group_count, per_group)
        merit = groups.topk(2 if group_select_mode else 1).values.sum(-1)
        dropped = torch.ones_like(merit, dtype=torch.bool).scatter(1, _best(merit, k_group), False)
        chosen = _best(groups.masked_fill(dropped[..., None], -math.inf).flatten(1), k)
        weights = scores.gather(1, chosen)
        if norm_type:
            weights = weights / (weights.sum(-1, keepdim=True) + eps)
        return weights * routed_scaling_factor, chosen, scores if out_flag else None

    return kernel


@reference("npu_moe_gating_top_k_softmax", on=(chips.A2, chips.A3, chips.ASCEND_310P))
def gating_top_k_softmax(x, k):
    require_dtype(FLOATS, PARAMETERS, x=x)
    emulated(x.dim() != 3, "gating of 3 axes")
    require(x.dim() == 2, "x must have 2 or 3 axes", PARAMETERS)
    require(0 < k <= min(x.shape[1], 1024), "k is at most the experts, and 1024", PARAMETERS)
    if chips.is_310p():
        require_dtype((torch.float16,), ON_310P, x=x)
        require(len(x) <= 1024, "a 310P takes 1024 tokens a call", ON_310P)

    def kernel():
        scores = x.float().softmax(-1)
        chosen = _best(scores, k)
        return scores.gather(1, chosen), chosen, torch.arange(chosen.numel()).view(k, len(x)).T

    return kernel


def _check_routing_on_310p(x, scale, quant_mode, experts, expert_range):
    source = "page, Constraints, Atlas inference products"
    require_dtype((torch.float16, torch.float32), source, x=x)
    require(quant_mode == UNQUANTISED and scale is None, "a 310P has no scales", source)
    require(x.shape[1] % 16 == 0, "a 310P needs H in 16s", ON_310P)
    rule = "a 310P's kernel is not told active_expert_range, so it must be all the experts"
    require(expert_range == (0, experts), rule, "torch_npu, MoeInitRoutingV2KernelNpuOpApi.cpp")


@reference("npu_moe_init_routing_v2", on=chips.ALL)
def init_routing(
    x,
    expert_idx,
    scale,
    active_num,
    expert_num,
    expert_tokens_num_type,
    expert_tokens_num_flag,
    quant_mode,
    active_expert_range,
):
    require_dtype((*FLOATS, torch.int8), PARAMETERS, x=x)
    require_dtype((torch.int32,), PARAMETERS, expert_idx=expert_idx)
    require(x.dim() == expert_idx.dim() == 2, "x and expert_idx must have 2 axes", PARAMETERS)
    require(len(x) == len(expert_idx), "expert_idx needs a row for each token", PARAMETERS)
    require_dtype((torch.float32,), PARAMETERS, scale=scale)
    require(0 < expert_num <= 10240, "expert_num must be given, up to 10240", PARAMETERS)
    first, end = active_expert_range or (0, expert_num)
    require(0 <= first < end <= expert_num, "active_expert_range is out of range", PARAMETERS)
    emulated(quant_mode in (UNQUANTISED, DYNAMIC_INT8), f"quant_mode {quant_mode}")
    if quant_mode == UNQUANTISED:
        require_shape(x.shape[:1], PARAMETERS, scale=scale)
    else:
        require_dtype(FLOATS, "page, Returns", x=x)
        shapes = [(experts, x.shape[1]) for experts in (1, end - first)]
        smooths = scale is None or scale.shape in shapes
        require(smooths, "a smoothing scale is (1 or active experts, H)", PARAMETERS)
    require(active_num >= -1, "active_num must be at least -1", PARAMETERS)
    rows, top_k = expert_idx.numel(), expert_idx.shape[1]
    emulated(active_num <= 0 or active_num >= rows, "an active_num that drops rows")
    emulated(expert_tokens_num_type in (0, 1), "counts as key-value pairs")
    if chips.is_310p():
        _check_routing_on_310p(x, scale, quant_mode, expert_num, (first, end))
        expert_tokens_num_type, expert_tokens_num_flag = 0, True  # whatever was asked for

    def kernel():
        ids = expert_idx.flatten().long()
        require((ids < expert_num).all(), "an expert id exceeds expert_num", PARAMETERS)
        if chips.is_310p():
            require((ids >= 0).all(), "a 310P cannot leave out an expert id", ON_310P)
        (active,) = ((ids >= first) & (ids < end)).nonzero(as_tuple=True)
        order = active[ids[active].argsort(stable=True)]
        row_index = torch.full((rows,), -1)
        row_index[order] = torch.arange(len(order))
        counts = torch.bincount(ids[order] - first, minlength=end - first)
        if expert_tokens_num_type == 0:
            counts = counts.cumsum(0)
        tokens, scales = x[order // top_k], None
        if quant_mode == DYNAMIC_INT8:
            smoothing = 1 if scale is None else scale.expand(end - first, -1)[ids[order] - first]
            tokens, scales = quantise(tokens.float() * smoothing)
        elif scale is not None:
            scales = scale[order // top_k]
        # Page, Returns: only the rows of active experts are valid.
        tokens, scales = (x if x is None else memory.padded(x, rows) for x in (tokens, scales))
        return tokens, row_index, counts if expert_tokens_num_flag else None, scales

    return kernel


@reference("npu_moe_token_unpermute", "_npu_moe_token_unpermute", on=chips.ALL)
def token_unpermute(permuted_tokens, sorted_indices, probs):
    require_dtype(FLOATS, UNPERMUTE, permuted_tokens=permuted_tokens, probs=probs)
    require_dtype((torch.int32,), UNPERMUTE, sorted_indices=sorted_indices)
    require(permuted_tokens.dim() == 2, "permuted_tokens must have 2 axes", UNPERMUTE)
    rows, hidden = permuted_tokens.shape
    require_shape((rows,), UNPERMUTE, sorted_indices=sorted_indices)
    if probs is not None:
        require(probs.dim() == 2 and probs.numel() == rows, "probs must be (tokens, k)", UNPERMUTE)
        require(probs.shape[1] <= 512, "k is at most 512", "aclnnMoeTokenUnpermute, Constraints")

    def kernel():
        indices = sorted_indices.long()
        weights = torch.ones(rows, 1) if probs is None else probs
        # The kernel does not read the row of a choice whose weight is 0, and vllm-ascend repeats
        # one index for all of those. A 950 runs MoeFinalizeRoutingV2, which skips only -1.
        is_950 = chips.current() is chips.ASCEND_950
        read = indices != -1 if is_950 else weights.flatten() != 0
        checked = indices[read] if is_950 else indices
        require(((checked >= 0) & (checked < rows)).all(), "an index is out of range", UNPERMUTE)
        require(len(indices[read].unique()) == read.sum(), "indices must not repeat", UNPERMUTE)
        gathered = permuted_tokens[indices].float().masked_fill(~read[:, None], 0)
        return ((gathered.view(*weights.shape, hidden) * weights.float()[..., None]).sum(1),)

    return kernel
