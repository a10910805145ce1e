"""Forms of the kernels that build a step's model inputs from the request state."""

import torch
from torch import Tensor

from hwplugin.kernels.shard import Shard
from hwplugin.portable.runner_kernels import shortcuts
from hwplugin.portable.runner_kernels.indexing import (
    arange_like,
    locate,
    locate_tokens,
    read_clamped,
)


def prepare_prefill_inputs(
    input_ids_ptr: Tensor,
    next_prefill_tokens_ptr: Tensor,
    next_prefill_tokens_stride: int,
    num_lookahead: int,
    idx_mapping_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    all_token_ids_ptr: Tensor,
    all_token_ids_stride: int,
    prefill_lens_ptr: Tensor,
    num_computed_tokens_ptr: Tensor,
    BLOCK_SIZE: int,
    LOOKAHEAD_BLOCK: int,
) -> None:
    states = idx_mapping_ptr
    query_starts = query_start_loc_ptr[: len(states) + 1]
    computed, prefill_lens = num_computed_tokens_ptr[states], prefill_lens_ptr[states]
    is_prefilling = computed < prefill_lens

    requests, offsets, is_scheduled = locate_tokens(query_starts, len(input_ids_ptr))
    tokens = read_clamped(all_token_ids_ptr, states[requests], computed[requests] + offsets)
    input_ids = input_ids_ptr[: len(tokens)]
    input_ids.copy_(torch.where(is_scheduled & is_prefilling[requests], tokens, input_ids))

    ahead = computed + query_starts.diff() + arange_like(computed, num_lookahead).unsqueeze(1)
    upcoming = read_clamped(all_token_ids_ptr, states, ahead) * (ahead < prefill_lens)
    next_prefill_tokens_ptr[:, states] = torch.where(
        is_prefilling, upcoming, next_prefill_tokens_ptr[:, states]
    )


def prepare_pos_seq_lens(
    pos_ptr: Tensor,
    seq_lens_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    num_computed_tokens_ptr: Tensor,
    max_num_reqs: int,
    BLOCK_SIZE: int,
) -> None:
    num_reqs = len(idx_mapping_ptr)
    query_starts = query_start_loc_ptr[: num_reqs + 1]
    computed = num_computed_tokens_ptr[idx_mapping_ptr]
    seq_lens_ptr[num_reqs:].zero_()
    if shortcuts.is_plain_decode():
        torch.add(computed, 1, out=seq_lens_ptr[:num_reqs])
        pos_ptr[:num_reqs] = computed
        return

    seq_lens_ptr[:num_reqs] = computed + query_starts.diff()
    requests, offsets, is_scheduled = locate_tokens(query_starts, len(pos_ptr))
    positions = pos_ptr[: len(offsets)]
    positions.copy_(torch.where(is_scheduled, computed[requests] + offsets, positions))


def combine_sampled_and_draft_tokens(
    input_ids_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    last_sampled_tokens_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    seq_lens_ptr: Tensor,
    prefill_len_ptr: Tensor,
    draft_tokens_ptr: Tensor,
    draft_tokens_stride: int,
    cu_num_logits_ptr: Tensor,
    logits_indices_ptr: Tensor,
    BLOCK_SIZE: int,
    NUM_NEW_SAMPLED_TOKENS: int = 1,
) -> None:
    states = idx_mapping_ptr
    num_reqs = len(states)
    tokens = last_sampled_tokens_ptr.view(-1)[states]
    if shortcuts.is_plain_decode():
        logits_indices_ptr.copy_(query_start_loc_ptr[:num_reqs])
        input_ids_ptr[:num_reqs] = tokens
        return

    query_ends = query_start_loc_ptr[1 : num_reqs + 1]
    num_generated = seq_lens_ptr[:num_reqs] - prefill_len_ptr[states]
    if NUM_NEW_SAMPLED_TOKENS == 1 and len(logits_indices_ptr) == num_reqs:
        # No drafts: each request's one logit is its last token.
        logits_indices_ptr.copy_(query_ends - 1)
        is_generated = num_generated > 0
    else:
        logit_starts = cu_num_logits_ptr[: num_reqs + 1]
        num_logits = logit_starts.diff()
        requests, offsets = locate(logit_starts, len(logits_indices_ptr))
        logits_indices_ptr.copy_((query_ends - num_logits)[requests] + offsets)
        columns = offsets + (1 - NUM_NEW_SAMPLED_TOKENS)
        tokens = torch.cat([tokens.unsqueeze(1), draft_tokens_ptr[states]], 1)[requests, columns]
        # Ahead of the drafts there may be the prompt's last token, which must stay.
        is_generated = num_generated[requests] >= torch.where(columns > 0, 1, num_logits[requests])

    input_ids_ptr[logits_indices_ptr] = torch.where(
        is_generated, tokens.to(input_ids_ptr.dtype), input_ids_ptr[logits_indices_ptr]
    )


def expand_idx_mapping(
    idx_mapping_ptr: Tensor,
    expanded_idx_mapping_ptr: Tensor,
    expanded_local_pos_ptr: Tensor,
    cu_num_logits_ptr: Tensor,
    BLOCK_SIZE: int,
) -> None:
    logit_starts = cu_num_logits_ptr[: len(idx_mapping_ptr) + 1]
    requests, offsets = locate(logit_starts, len(expanded_idx_mapping_ptr))
    expanded_idx_mapping_ptr.copy_(idx_mapping_ptr[requests])
    expanded_local_pos_ptr.copy_(offsets)


def dcp_local_seq_lens(
    out_ptr: Tensor,
    seq_lens_ptr: Tensor,
    dcp_size: int,
    dcp_rank: int,
    cp_interleave: int,
    num_reqs: int,
    max_num_reqs: int,
    BLOCK_SIZE: int,
) -> None:
    shard = Shard(dcp_rank, dcp_size, cp_interleave)
    out_ptr[:num_reqs] = shard.keys_below(seq_lens_ptr[:num_reqs])
    out_ptr[num_reqs:].zero_()


def prepare_rope_positions(
    positions_ptr: Tensor,
    positions_stride: int,
    prefill_positions_ptr: Tensor,
    prefill_positions_stride0: int,
    prefill_positions_stride1: int,
    prefill_delta_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    prefill_lens_ptr: Tensor,
    input_positions_ptr: Tensor,
    BLOCK_SIZE: int,
    NUM_DIMS: int,
) -> None:
    query_starts = query_start_loc_ptr[: len(idx_mapping_ptr) + 1]
    requests, offsets, is_scheduled = locate_tokens(query_starts, len(input_positions_ptr))
    states = idx_mapping_ptr[requests]
    flat_positions = input_positions_ptr[: len(states)]

    rows = states * NUM_DIMS + arange_like(states, NUM_DIMS).unsqueeze(1)
    updated = torch.where(
        flat_positions - offsets < prefill_lens_ptr[states],
        read_clamped(prefill_positions_ptr, rows, flat_positions),
        flat_positions + prefill_delta_ptr[states],
    )
    positions = positions_ptr[:, : len(states)]
    positions.copy_(torch.where(is_scheduled, updated, positions))
