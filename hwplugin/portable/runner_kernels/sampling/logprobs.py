"""Forms of the kernels that report on the logits: logprobs, ranks, NaNs and sampling masks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hwplugin.portable.runner_kernels.indexing import (
    arange_like,
    locate,
    pack_bits,
    read_clamped,
)


def _gather_tokens(scores: Tensor, token_ids: Tensor) -> Tensor:
    # A prompt can hold placeholder ids past the vocabulary.
    return scores.gather(1, token_ids.clamp(0, scores.shape[1] - 1).long())


def topk_log_softmax(
    output_ptr: Tensor,
    logits_ptr: Tensor,
    logits_stride: int,
    topk_ids_ptr: Tensor,
    topk_ids_stride: int,
    topk: int,
    vocab_size: int,
    BLOCK_SIZE: int,
    TOPK_BLOCK_SIZE: int,
) -> None:
    logprobs = logits_ptr.log_softmax(dim=1, dtype=torch.float32)
    output_ptr.copy_(_gather_tokens(logprobs, topk_ids_ptr))


def ranks(
    output_ptr: Tensor,
    logits_ptr: Tensor,
    logits_stride: int,
    token_ids_ptr: Tensor,
    vocab_size: int,
    BLOCK_SIZE: int,
) -> None:
    chosen = _gather_tokens(logits_ptr, token_ids_ptr.view(-1, 1))
    output_ptr.copy_((logits_ptr >= chosen).sum(dim=1, dtype=torch.int32))


def fill_logprob_token_ids(
    out_token_ids_ptr: Tensor,
    out_token_ids_stride: int,
    out_valid_mask_ptr: Tensor,
    out_valid_mask_stride: int,
    sampled_token_ids_ptr: Tensor,
    topk_indices_ptr: Tensor,
    topk_indices_stride: int,
    expanded_idx_mapping_ptr: Tensor,
    num_per_req_token_ids_ptr: Tensor,
    per_req_token_ids_ptr: Tensor,
    per_req_token_ids_stride: int,
    NUM_TOPK: int,
    PADDED_COLS: int,
) -> None:
    rows = expanded_idx_mapping_ptr.unsqueeze(1)
    num_requested = num_per_req_token_ids_ptr[rows]
    columns = arange_like(num_requested, out_token_ids_ptr.shape[1] - 1)
    token_ids = read_clamped(per_req_token_ids_ptr, rows, columns)
    if NUM_TOPK:
        most_likely = F.pad(topk_indices_ptr, (0, len(columns) - NUM_TOPK))
        token_ids = torch.where(num_requested > 0, token_ids, most_likely)
    is_valid = columns < torch.where(num_requested > 0, num_requested, NUM_TOPK)

    out_token_ids_ptr[:, 0] = sampled_token_ids_ptr
    out_token_ids_ptr[:, 1:] = token_ids * is_valid
    out_valid_mask_ptr[:, 0].fill_(True)
    out_valid_mask_ptr[:, 1:] = is_valid


def prompt_logprobs_token_ids(
    prompt_logprobs_token_ids_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    num_computed_tokens_ptr: Tensor,
    all_token_ids_ptr: Tensor,
    all_token_ids_stride: int,
    BLOCK_SIZE: int,
) -> None:
    query_starts = query_start_loc_ptr[: len(idx_mapping_ptr) + 1]
    requests, offsets = locate(query_starts, len(prompt_logprobs_token_ids_ptr))
    states = idx_mapping_ptr[requests]
    next_positions = num_computed_tokens_ptr[states] + offsets + 1
    prompt_logprobs_token_ids_ptr.copy_(read_clamped(all_token_ids_ptr, states, next_positions))


def num_nans(
    logits_ptr: Tensor, logits_stride: int, num_nans_ptr: Tensor, vocab_size: int, BLOCK_SIZE: int
) -> None:
    num_nans_ptr.copy_(logits_ptr.isnan().sum(dim=1, dtype=torch.int32))


def compact_sampling_mask(
    logits_ptr: Tensor,
    logits_row_stride: int,
    logits_col_stride: int,
    cu_num_logits_ptr: Tensor,
    num_sampled_tokens_ptr: Tensor,
    token_ids_ptr: Tensor,
    token_ids_row_stride: int,
    packed_mask_ptr: Tensor,
    packed_mask_row_stride: int,
    counts_ptr: Tensor,
    vocab_size: int,
    max_num_kept: int,
    ROWS_PER_REQUEST: int,
    BLOCK_SIZE: int,
) -> None:
    slots = arange_like(cu_num_logits_ptr, ROWS_PER_REQUEST)
    is_sampled = (slots < num_sampled_tokens_ptr.unsqueeze(1)).view(-1, 1)
    rows = cu_num_logits_ptr[: len(num_sampled_tokens_ptr)].unsqueeze(1) + slots
    is_kept = logits_ptr[rows.view(-1).clamp(max=len(logits_ptr) - 1)].isfinite() & is_sampled

    kept_so_far = is_kept.cumsum(dim=1, dtype=torch.int32)
    counts_ptr.copy_(kept_so_far[:, -1])
    ordinals = arange_like(kept_so_far, max_num_kept).repeat(len(is_kept), 1)
    token_ids_ptr.copy_(torch.searchsorted(kept_so_far, ordinals, right=True))
    packed_mask_ptr.copy_(pack_bits(is_kept).view(torch.uint8)[:, : packed_mask_ptr.shape[1]])
