"""Forms of the kernels for repetition, frequency and presence penalties."""

import torch
from torch import Tensor

from hwplugin.portable.runner_kernels import shortcuts
from hwplugin.portable.runner_kernels.indexing import (
    arange_like,
    pack_bits,
    token_set,
    unpack_bits,
)
from hwplugin.portable.runner_kernels.sampling.history import draft_tokens


def _count_tokens(counts: Tensor, token_ids: Tensor, mask: Tensor) -> Tensor:
    bins = token_ids.clamp(0, counts.shape[1] - 1)
    return counts.scatter_add_(1, bins.long(), (mask & (bins == token_ids)).to(counts.dtype))


def bincount(
    expanded_idx_mapping_ptr: Tensor,
    all_token_ids_ptr: Tensor,
    all_token_ids_stride: int,
    prompt_len_ptr: Tensor,
    prefill_len_ptr: Tensor,
    prompt_bin_mask_ptr: Tensor,
    prompt_bin_mask_stride: int,
    output_bin_counts_ptr: Tensor,
    output_bin_counts_stride: int,
    BLOCK_SIZE: int,
    *,
    grid: tuple[int, int],
) -> None:
    states = expanded_idx_mapping_ptr
    # The grid spans the longest prefill.
    tokens = all_token_ids_ptr[states, : grid[1] * BLOCK_SIZE]
    positions = arange_like(tokens, tokens.shape[1])
    is_prompt = positions < prompt_len_ptr[states].unsqueeze(1)
    is_output = ~is_prompt & (positions < prefill_len_ptr[states].unsqueeze(1))

    vocab_size = output_bin_counts_ptr.shape[1]
    prompt_bin_mask_ptr[states] = pack_bits(token_set(tokens, is_prompt, vocab_size))
    output_bin_counts_ptr[states] = _count_tokens(output_bin_counts_ptr[states], tokens, is_output)


def penalties(
    logits_ptr: Tensor,
    logits_stride: int,
    expanded_idx_mapping_ptr: Tensor,
    token_ids_ptr: Tensor,
    expanded_local_pos_ptr: Tensor,
    repetition_penalty_ptr: Tensor,
    frequency_penalty_ptr: Tensor,
    presence_penalty_ptr: Tensor,
    prompt_bin_mask_ptr: Tensor,
    prompt_bin_mask_stride: int,
    output_bin_counts_ptr: Tensor,
    output_bin_counts_stride: int,
    vocab_size: int,
    BLOCK_SIZE: int | None = None,
) -> None:
    states, num_drafts = expanded_idx_mapping_ptr, expanded_local_pos_ptr
    counts = output_bin_counts_ptr.index_select(0, states)[:, :vocab_size]
    distances = arange_like(num_drafts, shortcuts.upper_bound(num_drafts, len(states) - 1)) + 1
    drafts = draft_tokens(token_ids_ptr, distances.expand(len(states), -1))
    _count_tokens(counts, drafts, distances <= num_drafts.unsqueeze(1))
    in_prompt = unpack_bits(prompt_bin_mask_ptr[states], counts.shape[1])

    # Only tokens that some row has seen can change.
    seen = shortcuts.covering_index(counts.amax(dim=0).bool() | in_prompt.amax(dim=0))
    all_logits = logits_ptr[:, : counts.shape[1]]
    logits, counts = all_logits[:, seen], counts[:, seen]
    in_output = counts > 0
    rows = states.unsqueeze(1)
    scale = torch.where(in_prompt[:, seen] | in_output, repetition_penalty_ptr[rows], 1.0)
    logits = logits * torch.where(logits > 0, scale.reciprocal(), scale)
    logits -= frequency_penalty_ptr[rows] * counts
    logits -= presence_penalty_ptr[rows] * in_output
    all_logits[:, seen] = logits.to(all_logits.dtype)
