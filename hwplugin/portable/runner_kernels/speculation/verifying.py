"""Verifies drafts by sampling every position, and keeping the samples while the drafts agree.

For a draft that was chosen and not drawn, that is rejection sampling. It also gives a seeded
request the tokens that it would get without speculation.
"""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from hwplugin.portable.runner_kernels.indexing import arange_like, locate, read_clamped
from hwplugin.portable.runner_kernels.sampling.history import NO_TOKEN


def gather_draft_sampled(
    draft_sampled_ptr: Tensor,
    pos_ptr: Tensor,
    input_ids_ptr: Tensor,
    positions_ptr: Tensor,
    logits_indices_ptr: Tensor,
    expanded_idx_mapping_ptr: Tensor,
    expanded_local_pos_ptr: Tensor,
    prefill_len_ptr: Tensor,
    num_logits: int,
    BLOCK_SIZE: int,
) -> None:
    pos_ptr.copy_(positions_ptr[logits_indices_ptr])
    is_in_prompt = pos_ptr - expanded_local_pos_ptr < prefill_len_ptr[expanded_idx_mapping_ptr]
    is_placeholder = (expanded_local_pos_ptr > 0) & is_in_prompt
    draft_sampled_ptr.copy_(
        torch.where(is_placeholder, NO_TOKEN, input_ids_ptr[logits_indices_ptr])
    )


def flatten_sampled(
    flat_sampled_ptr: Tensor,
    sampled_ptr: Tensor,
    sampled_stride: int,
    num_sampled_ptr: Tensor,
    cu_num_logits_ptr: Tensor,
) -> None:
    requests, offsets = locate(cu_num_logits_ptr, len(flat_sampled_ptr))
    tokens = read_clamped(sampled_ptr, requests, offsets)
    flat_sampled_ptr.copy_(
        torch.where(offsets < num_sampled_ptr[requests], tokens, flat_sampled_ptr)
    )


def accept(samples: Tensor, inputs: Tensor, starts: Tensor, drafts: int) -> tuple[Tensor, Tensor]:
    """Each request's samples, [requests, drafts + 1], and how many of them stand.

    A request's rows begin at `starts`. A row's input is the draft of the sample before it.
    """
    rows = starts[:-1, None] + arange_like(starts, drafts + 1)
    is_own, rows = rows < starts[1:, None], rows.clamp(max=len(samples) - 1)
    is_refused = ~is_own[:, 1:] | (inputs[rows[:, 1:]] != samples[rows[:, :-1]])
    accepted = (is_refused.cumsum(1, dtype=torch.int32) == 0).sum(1, dtype=torch.int32)
    return samples[rows], accepted + 1


class PortableRejectionSampler(RejectionSampler):
    def _verify(
        self,
        logits: Tensor,
        draft_logits: None,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        samples, processed_logits = self.sampler.sample(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            draft_sampled,
            expanded_local_pos,
            seq_lens_upper_bound_np,
        )
        drafts = self.num_speculative_steps
        return processed_logits, *accept(samples, draft_sampled, cu_num_logits, drafts)
