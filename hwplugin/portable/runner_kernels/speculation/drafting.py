"""Forms of the kernels that prepare a draft model's inputs, and n-gram drafting."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from hwplugin.portable.runner_kernels.indexing import arange_like, locate_tokens


def prepare_prefill_inputs(
    last_token_indices_ptr: Tensor,
    draft_current_step_ptr: Tensor,
    draft_input_ids_ptr: Tensor,
    draft_positions_ptr: Tensor,
    draft_query_start_loc_ptr: Tensor,
    draft_seq_lens_ptr: Tensor,
    target_input_ids_ptr: Tensor,
    target_positions_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    last_sampled_ptr: Tensor,
    next_prefill_tokens_ptr: Tensor,
    num_sampled_ptr: Tensor,
    num_rejected_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    seq_lens_ptr: Tensor,
    max_num_reqs: int,
    BLOCK_SIZE: int,
    *,
    grid: tuple[int],
) -> None:
    """The draft model reads the accepted tokens, moved one to the left, and then the newest."""
    (count,) = grid
    states, starts = idx_mapping_ptr[:count], query_start_loc_ptr[: count + 1]
    lasts = starts[1:] - num_rejected_ptr[:count] - 1
    newest = torch.where(
        num_sampled_ptr[:count] > 0,
        last_sampled_ptr.flatten()[states],
        next_prefill_tokens_ptr.flatten()[states],
    )
    requests, offsets, _ = locate_tokens(starts, len(target_input_ids_ptr))
    tokens = len(offsets)
    to_last = lasts[requests] - arange_like(starts, tokens)
    moved = target_input_ids_ptr[:tokens].roll(-1)
    moved = torch.where(to_last == 0, newest[requests], moved)
    for draft, new in ((draft_input_ids_ptr, moved), (draft_positions_ptr, target_positions_ptr)):
        draft[:tokens] = torch.where(to_last >= 0, new[:tokens], draft[:tokens])

    for buffer, values in ((last_token_indices_ptr, lasts), (draft_seq_lens_ptr, seq_lens_ptr)):
        buffer[:count] = values[:count]
        buffer[count:max_num_reqs].zero_()
    draft_query_start_loc_ptr[:count] = starts[:-1]
    draft_query_start_loc_ptr[count : max_num_reqs + 1] = starts[-1:]
    draft_current_step_ptr.zero_()


def prepare_decode_inputs(
    draft_tokens_ptr: Tensor,
    draft_tokens_stride: int,
    target_seq_lens_ptr: Tensor,
    num_rejected_ptr: Tensor,
    input_ids_ptr: Tensor,
    positions_ptr: Tensor,
    sample_src_positions_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    seq_lens_ptr: Tensor,
    max_model_len: int,
    max_num_reqs: int,
    BLOCK_SIZE: int,
    ADVANCE_DRAFT_POSITIONS: bool,
) -> None:
    count = len(draft_tokens_ptr)
    starts = arange_like(query_start_loc_ptr, max_num_reqs + 1)
    query_start_loc_ptr[: max_num_reqs + 1] = starts.clamp(max=count)
    input_ids_ptr[:count] = draft_tokens_ptr
    sample_src_positions_ptr[:count] += 1
    seq_lens_ptr[:count] = target_seq_lens_ptr[:count] - num_rejected_ptr[:count]
    seq_lens_ptr[count:max_num_reqs].zero_()
    if ADVANCE_DRAFT_POSITIONS:
        positions_ptr[:count].add_(1).clamp_(max=max_model_len - 1)
        seq_lens_ptr[:count].add_(1).clamp_(max=max_model_len)


def update_draft_inputs(
    output_draft_tokens_ptr: Tensor,
    output_draft_tokens_stride: int,
    next_input_hidden_states_ptr: Tensor,
    next_input_hidden_states_stride: int,
    input_ids_ptr: Tensor,
    positions_ptr: Tensor,
    sample_src_positions_ptr: Tensor,
    seq_lens_ptr: Tensor,
    draft_tokens_ptr: Tensor,
    current_draft_step_ptr: Tensor,
    hidden_states_ptr: Tensor,
    hidden_states_stride: int,
    hidden_size: int,
    max_model_len_ptr: Tensor,
    num_speculative_steps: int,
    BLOCK_SIZE: int,
    ADVANCE_DRAFT_POSITIONS: bool,
    *,
    grid: tuple[int],
) -> None:
    (count,) = grid
    step, tokens = current_draft_step_ptr, draft_tokens_ptr[:count]
    drafts = output_draft_tokens_ptr[:count]
    drafts.copy_(torch.where(arange_like(step, drafts.shape[1]) == step, tokens[:, None], drafts))
    updates = [
        (sample_src_positions_ptr, sample_src_positions_ptr[:count] + 1),
        (input_ids_ptr, tokens),
        (next_input_hidden_states_ptr, hidden_states_ptr[:count]),
    ]
    if ADVANCE_DRAFT_POSITIONS:
        updates.append((positions_ptr, (positions_ptr[:count] + 1).minimum(max_model_len_ptr - 1)))
        updates.append((seq_lens_ptr, (seq_lens_ptr[:count] + 1).minimum(max_model_len_ptr)))
    has_next_step = step < num_speculative_steps - 1
    for buffer, values in updates:
        buffer[:count] = torch.where(has_next_step, values, buffer[:count])


def look_up_drafts(
    tokens: Tensor, lengths: Tensor, shortest: int, longest: int, count: int
) -> tuple[Tensor, Tensor]:
    """What followed the latest of the longest earlier matches of each row's end.

    Returns [rows, count] tokens, and which of them were found.
    """
    width, lengths = tokens.shape[1], lengths[:, None]
    starts = arange_like(lengths, width)  # of what follows a match
    is_match, scores = starts < lengths, torch.zeros_like(tokens)
    for size in range(1, longest + 1):
        wanted = tokens.gather(1, (lengths - size).clamp(min=0).long())
        is_match = is_match & (starts >= size) & (tokens.roll(size, 1) == wanted)
        if size >= shortest:
            scores = torch.where(is_match, size * width + starts, scores)
    best = scores.amax(1, keepdim=True)
    places = best % width + arange_like(lengths, count)
    return tokens.gather(1, places.clamp(max=width - 1).long()), (best > 0) & (places < lengths)


class PortableNgramSpeculator(NgramGPUSpeculator):
    """Scans up to the batch's longest request, not the model's limit."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, req_states: Any) -> None:
        self.req_states, self.speculative_config = req_states, vllm_config.speculative_config
        self.num_speculative_steps = self.speculative_config.num_speculative_tokens

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        *others: Any,
        dummy_run: bool = False,
        **options: Any,
    ) -> Tensor:
        config, count, states = self.speculative_config, input_batch.num_reqs, self.req_states
        if dummy_run:
            return last_sampled.new_zeros(count, self.num_speculative_steps)
        requests = input_batch.idx_mapping[:count]
        # The token just sampled is beyond this step's lengths.
        width = int(input_batch.seq_lens_cpu_upper_bound[:count].max()) + 1
        history = states.all_token_ids.gpu[:, :width][requests]
        drafts, is_found = look_up_drafts(
            history,
            states.total_len.gpu[requests].clamp(max=history.shape[1]),
            config.prompt_lookup_min,
            config.prompt_lookup_max,
            self.num_speculative_steps,
        )
        is_found &= num_sampled[:count, None] > 0
        return torch.where(is_found, drafts, last_sampled.view(-1, 1)[requests])
