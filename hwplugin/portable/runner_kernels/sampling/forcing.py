"""Forms of the kernels that force a token: the thinking budget, and trace replay."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hwplugin.portable.runner_kernels import shortcuts
from hwplugin.portable.runner_kernels.indexing import arange_like, read_clamped
from hwplugin.portable.runner_kernels.sampling.history import NO_TOKEN, History

_NOT_FOUND = -1
_FORCED_LOGIT = 1e9


def _last_match(tokens: Tensor, positions: Tensor, marker: Tensor) -> Tensor:
    """Per row, the position at which `marker` last begins."""
    width = tokens.shape[1]
    padded = F.pad(tokens, (0, len(marker)), value=NO_TOKEN)
    matches = tokens == marker[0]
    for offset in range(1, len(marker)):
        matches &= padded[:, offset : offset + width] == marker[offset]
    return torch.where(matches, positions, _NOT_FOUND).amax(dim=1)


def update_committed_marker_cache(
    req_ids_ptr: Tensor,
    thinking_token_budget_ptr: Tensor,
    all_token_ids_ptr: Tensor,
    all_token_ids_stride: int,
    total_len_ptr: Tensor,
    cached_last_start_ptr: Tensor,
    cached_last_end_ptr: Tensor,
    cached_scan_pos_ptr: Tensor,
    reasoning_start_token_ids_ptr: Tensor,
    natural_reasoning_end_token_ids_ptr: Tensor,
    START_LEN: int,
    NATURAL_END_LEN: int,
    MAX_LEN: int,
    BLOCK: int,
) -> None:
    """Records where reasoning last started and ended, looking only at tokens not yet scanned."""
    states = req_ids_ptr
    has_budget = thinking_token_budget_ptr[states] >= 0
    lengths, scanned = total_len_ptr[states], cached_scan_pos_ptr[states]
    is_cache_stale = has_budget & (scanned > lengths)
    scanned = scanned * ~is_cache_stale

    unscanned = (lengths - scanned) * has_budget
    width = max(1, shortcuts.upper_bound(unscanned, all_token_ids_ptr.shape[1]))
    offsets = arange_like(lengths, width)
    positions = scanned.unsqueeze(1) + offsets
    tokens = read_clamped(all_token_ids_ptr, states.unsqueeze(1), positions)
    tokens.masked_fill_(offsets >= unscanned.unsqueeze(1), NO_TOKEN)

    for cache, marker in (
        (cached_last_start_ptr, reasoning_start_token_ids_ptr),
        (cached_last_end_ptr, natural_reasoning_end_token_ids_ptr),
    ):
        earlier = cache[states].masked_fill_(is_cache_stale, _NOT_FOUND)
        cache[states] = torch.maximum(earlier, _last_match(tokens, positions, marker))
    # A marker may have begun in the last few tokens, so they are scanned again.
    resume_at = (lengths - (MAX_LEN - 1)).clamp(min=0)
    cached_scan_pos_ptr[states] = torch.where(has_budget, resume_at, scanned)


def _marker_progress(recent: Tensor, marker: Tensor) -> Tensor:
    """Per row, the length of the longest proper prefix of `marker` that `recent` ends in."""
    progress = recent.new_zeros(len(recent), dtype=torch.int64)
    for length in range(1, len(marker)):
        progress.masked_fill_((recent[:, -length:] == marker[:length]).all(dim=1), length)
    return progress


def thinking_budget(
    logits_ptr: Tensor,
    logits_stride: int,
    expanded_idx_mapping_ptr: Tensor,
    thinking_token_budget_ptr: Tensor,
    all_token_ids_ptr: Tensor,
    all_token_ids_stride: int,
    total_len_ptr: Tensor,
    input_ids_ptr: Tensor,
    expanded_local_pos_ptr: Tensor,
    cached_last_start_ptr: Tensor,
    cached_last_end_ptr: Tensor,
    reasoning_start_token_ids_ptr: Tensor,
    natural_reasoning_end_token_ids_ptr: Tensor,
    reasoning_end_token_ids_ptr: Tensor,
    START_LEN: int,
    NATURAL_END_LEN: int,
    END_LEN: int,
) -> None:
    """Forces the next token of the end marker on each row that has used up its budget."""
    states, num_drafts = expanded_idx_mapping_ptr, expanded_local_pos_ptr
    history = History(all_token_ids_ptr, states, input_ids_ptr, total_len_ptr[states], num_drafts)
    # The cache knows nothing of markers that end in a draft.
    width = shortcuts.upper_bound(num_drafts, len(states) - 1)
    width += max(START_LEN, NATURAL_END_LEN, END_LEN)
    distances = width - arange_like(num_drafts, width)
    recent, positions = history.look_back(distances), history.lengths - distances
    last_start = _last_match(recent, positions, reasoning_start_token_ids_ptr)
    last_start = torch.maximum(last_start, cached_last_start_ptr[states])
    last_end = _last_match(recent, positions, natural_reasoning_end_token_ids_ptr)
    last_end = torch.maximum(last_end, cached_last_end_ptr[states])

    budgets = thinking_token_budget_ptr[states]
    spent = history.lengths.squeeze(1) - last_start - START_LEN
    must_end = (budgets >= 0) & (last_start > last_end) & (spent >= budgets)

    forced = reasoning_end_token_ids_ptr[_marker_progress(recent, reasoning_end_token_ids_ptr)]
    columns = forced.clamp(max=logits_ptr.shape[1] - 1).long().unsqueeze(1)
    updated = logits_ptr.gather(1, columns).masked_fill_(must_end.unsqueeze(1), _FORCED_LOGIT)
    logits_ptr.scatter_(1, columns, updated)


def trace_replay(
    sampled_ptr: Tensor,
    idx_mapping_ptr: Tensor,
    trace_token_ids_ptr: Tensor,
    trace_token_ids_stride: int,
    trace_len_ptr: Tensor,
    total_len_ptr: Tensor,
    prompt_len_ptr: Tensor,
) -> None:
    states = idx_mapping_ptr.clamp(min=0)
    steps = total_len_ptr[states] - prompt_len_ptr[states]
    is_replaying = (idx_mapping_ptr >= 0) & (steps >= 0) & (steps < trace_len_ptr[states])
    traced = read_clamped(trace_token_ids_ptr, states, steps)
    sampled_ptr.copy_(torch.where(is_replaying, traced, sampled_ptr))
