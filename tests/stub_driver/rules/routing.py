"""The choice of experts, and the sum of their results, in `_moe_C`."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    FLOATS,
    ceil_div,
    contiguous,
    exactly,
    require,
    round_up,
    shaped,
    typed,
)

WARP = 32
MOST_THREADS = 1024
INDICES = (torch.int32, torch.int64)


def grouped_topk(scores, n_group, topk_group, topk, bias, scoring_func, is_padding):
    exactly(FLOATS, (ANY, ANY), scores=scores)
    tokens, experts = scores.shape
    exactly(FLOATS, (experts,), bias=bias)
    exactly(torch.bool, (tokens,), is_padding=is_padding)
    require(0 < topk_group <= n_group <= WARP, f"no kernel picks {topk_group} of {n_group} groups")
    require(experts % n_group == 0, "the groups must divide the experts")
    require(0 < topk <= min(WARP, topk_group * experts // n_group), f"no kernel picks {topk}")
    require(scoring_func in (0, 1), "scoring_func must be none or sigmoid")
    return tuple(scores.new_empty(tokens, topk, dtype=x) for x in (torch.float32, torch.int32))


def moe_align_block_size(
    topk_ids, num_experts, block_size, sorted_token_ids, experts_ids, num_tokens_post_pad
):
    typed(INDICES, topk_ids=topk_ids)
    contiguous(topk_ids=topk_ids)
    require(round_up(num_experts, WARP) < MOST_THREADS, f"no kernel has {num_experts} experts")
    exactly(torch.int32, (ANY,), sorted_token_ids=sorted_token_ids, experts_ids=experts_ids)
    exactly(torch.int32, (1,), num_tokens_post_pad=num_tokens_post_pad)
    blocks = ceil_div(len(sorted_token_ids), block_size)
    require(len(experts_ids) >= blocks, "experts_ids needs an entry for each block")


def moe_sum(input, output, topk_ids, expert_map):
    typed(FLOATS, input=input)
    shaped((ANY, ANY, ANY), input=input)
    exactly(input.dtype, (len(input), input.shape[2]), output=output)
    shaped(input.shape[:2], topk_ids=topk_ids)
    typed(torch.int32, expert_map=expert_map)
