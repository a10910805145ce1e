"""Forms of the kernels that write the request state: staged writes, and a step's results."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hwplugin.portable.runner_kernels import shortcuts
from hwplugin.portable.runner_kernels.indexing import (
    alike,
    arange_like,
    as_words,
    locate,
    write_where,
)


def apply_write(
    output_ptr: Tensor,
    output_stride: int,
    write_indices_ptr: Tensor,
    write_starts_ptr: Tensor,
    write_contents_ptr: Tensor,
    write_cu_lens_ptr: Tensor,
    write_group_ids_ptr: Tensor | None,
    BLOCK_SIZE: int,
    MULTI_GROUP: bool,
) -> None:
    if MULTI_GROUP:
        raise NotImplementedError("A fused write passes raw addresses; use PortableBlockTables.")
    writes, offsets = locate(F.pad(write_cu_lens_ptr, (1, 0)), len(write_contents_ptr))
    first_elements = write_indices_ptr.long() * output_stride + write_starts_ptr
    output_ptr.view(-1)[first_elements[writes] + offsets] = write_contents_ptr


def get_num_sampled_and_rejected(
    num_sampled_ptr: Tensor,
    num_rejected_ptr: Tensor,
    seq_lens_ptr: Tensor,
    cu_num_logits_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    prefill_len_ptr: Tensor,
) -> None:
    num_reqs = len(idx_mapping_ptr)
    if shortcuts.is_plain_decode():
        num_rejected_ptr[:num_reqs].zero_()
        return
    is_past_prefill = seq_lens_ptr[:num_reqs] >= prefill_len_ptr[idx_mapping_ptr]
    num_sampled = num_sampled_ptr[:num_reqs].mul_(is_past_prefill)
    num_logits = cu_num_logits_ptr[: num_reqs + 1].diff()
    num_rejected_ptr[:num_reqs] = (num_logits - num_sampled) * is_past_prefill


def post_update(
    idx_mapping_ptr: Tensor,
    num_computed_tokens_ptr: Tensor,
    last_sampled_tokens_ptr: Tensor,
    output_bin_counts_ptr: Tensor | None,
    output_bin_counts_stride: int,
    sampled_tokens_ptr: Tensor,
    sampled_tokens_stride: int,
    num_sampled_ptr: Tensor,
    num_rejected_ptr: Tensor,
    query_start_loc_ptr: Tensor | None,
    all_token_ids_ptr: Tensor,
    all_token_ids_stride: int,
    total_len_ptr: Tensor,
    draft_tokens_ptr: Tensor | None,
    draft_tokens_out_ptr: Tensor | None,
    num_draft_tokens: int,
) -> None:
    num_reqs = len(idx_mapping_ptr)
    if shortcuts.is_plain_decode():
        states, ones = idx_mapping_ptr, num_sampled_ptr[:num_reqs]
        newest = sampled_tokens_ptr[:num_reqs, 0].long()
        as_words(last_sampled_tokens_ptr.view(-1))[states] = as_words(newest)
        all_token_ids_ptr[states, total_len_ptr[states]] = newest.to(all_token_ids_ptr.dtype)
        total_len_ptr.index_add_(0, states, ones)
        num_computed_tokens_ptr.index_add_(0, states, ones)
        if output_bin_counts_ptr is not None:
            output_bin_counts_ptr.index_put_((states, newest), ones, accumulate=True)
        return

    # Under pipeline parallelism, a request that left while its step was in flight is negative.
    is_live = idx_mapping_ptr >= 0
    states = idx_mapping_ptr.clamp(min=0)
    rows = states.unsqueeze(1)
    tokens = sampled_tokens_ptr[:num_reqs]
    num_sampled = num_sampled_ptr[:num_reqs] * is_live

    if draft_tokens_ptr is not None and draft_tokens_out_ptr is not None:
        drafts = draft_tokens_ptr[:num_reqs]
        write_where(draft_tokens_out_ptr, (states,), drafts, is_live.unsqueeze(1))

    steps = arange_like(num_sampled, tokens.shape[1])
    remaining = num_sampled.unsqueeze(1) - steps
    is_sampled = remaining > 0
    write_where(last_sampled_tokens_ptr.view(-1), (rows.expand_as(tokens),), tokens, remaining == 1)

    positions = total_len_ptr[rows] + steps
    columns = positions.clamp(max=all_token_ids_ptr.shape[1] - 1)
    write_where(all_token_ids_ptr, (rows, columns), tokens, is_sampled & (columns == positions))
    total_len_ptr.index_add_(0, states, num_sampled)

    if output_bin_counts_ptr is not None:
        bins = tokens.clamp(0, output_bin_counts_ptr.shape[1] - 1)
        counts = (is_sampled & (bins == tokens)).to(output_bin_counts_ptr.dtype)
        output_bin_counts_ptr.index_put_(alike(rows, bins), counts, accumulate=True)

    advance = -num_rejected_ptr[:num_reqs]
    if query_start_loc_ptr is not None:
        advance += query_start_loc_ptr[: num_reqs + 1].diff()
    num_computed_tokens_ptr.index_add_(0, states, advance * is_live)


def post_update_num_computed_tokens(
    idx_mapping_ptr: Tensor, num_computed_tokens_ptr: Tensor, query_start_loc_ptr: Tensor
) -> None:
    query_lens = torch.diff(query_start_loc_ptr[: len(idx_mapping_ptr) + 1])
    num_computed_tokens_ptr.index_add_(0, idx_mapping_ptr, query_lens)
