"""Forms of the kernels that bias or forbid given tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hwplugin.portable.runner_kernels import shortcuts
from hwplugin.portable.runner_kernels.indexing import (
    arange_like,
    token_set,
    unpack_bits,
)
from hwplugin.portable.runner_kernels.sampling.history import History


def _listed(table: Tensor, states: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's list from a padded table, and which entries are within its length."""
    width = shortcuts.upper_bound(lengths, table.shape[1])
    return table[states, :width], arange_like(lengths, width) < lengths.unsqueeze(1)


def bias(
    logits_ptr: Tensor,
    logits_stride: int,
    vocab_size: int,
    expanded_idx_mapping_ptr: Tensor,
    num_allowed_token_ids_ptr: Tensor,
    allowed_token_ids_ptr: Tensor,
    allowed_token_ids_stride: int,
    num_logit_bias_ptr: Tensor,
    bias_token_ids_ptr: Tensor,
    bias_token_ids_stride: int,
    bias_ptr: Tensor,
    bias_stride: int,
    pos_ptr: Tensor,
    min_lens_ptr: Tensor,
    num_stop_token_ids_ptr: Tensor,
    restore_when_all_masked_ptr: Tensor,
    stop_token_ids_ptr: Tensor,
    stop_token_ids_stride: int,
    BLOCK_SIZE: int,
    LOGITS_BLOCK_SIZE: int,
    CHECK_ALL_MASKED_ROWS: bool,
) -> None:
    """Allowed token ids, then logit bias, then the ban on stop tokens before `min_tokens`."""
    logits, states = logits_ptr, expanded_idx_mapping_ptr

    num_allowed = num_allowed_token_ids_ptr[states]
    if shortcuts.may_be_any(num_allowed):
        is_allowed = token_set(*_listed(allowed_token_ids_ptr, states, num_allowed), vocab_size)
        logits.masked_fill_(~is_allowed & (num_allowed > 0).unsqueeze(1), -torch.inf)

    token_ids, is_listed = _listed(bias_token_ids_ptr, states, num_logit_bias_ptr[states])
    columns = token_ids.clamp(0, vocab_size - 1)
    biases = torch.where(
        is_listed & (columns == token_ids), bias_ptr[states, : columns.shape[1]], 0
    )
    logits.scatter_add_(1, columns.long(), biases.to(logits.dtype))

    is_too_early = pos_ptr[: len(states)] + 1 < min_lens_ptr[states]
    num_stops = num_stop_token_ids_ptr[states] * is_too_early
    if shortcuts.may_be_any(num_stops):
        is_banned = token_set(*_listed(stop_token_ids_ptr, states, num_stops), vocab_size)
        if CHECK_ALL_MASKED_ROWS:
            # A grammar that allows nothing but stopping wins over `min_tokens`.
            must_stop = logits.masked_fill(is_banned, -torch.inf).amax(dim=1) == -torch.inf
            must_stop &= restore_when_all_masked_ptr[states] != 0
            is_banned = is_banned & ~(must_stop.unsqueeze(1) & logits.isfinite())
        logits.masked_fill_(is_banned, -torch.inf)


def bad_words(
    logits_ptr: Tensor,
    logits_stride: int,
    expanded_idx_mapping_ptr: Tensor,
    bad_word_token_ids_ptr: Tensor,
    bad_word_token_ids_stride: int,
    bad_word_offsets_ptr: Tensor,
    bad_word_offsets_stride: int,
    num_bad_words_ptr: Tensor,
    all_token_ids_ptr: Tensor,
    all_token_ids_stride: int,
    prompt_len_ptr: Tensor,
    total_len_ptr: Tensor,
    input_ids_ptr: Tensor,
    expanded_local_pos_ptr: Tensor,
) -> None:
    """Bans a word's last token where the output ends in the rest of the word."""
    states = expanded_idx_mapping_ptr
    # A request's words lie end to end in one row, and the offsets say where each one ends.
    ends, is_word = _listed(bad_word_offsets_ptr[:, 1:], states, num_bad_words_ptr[states])
    width = shortcuts.upper_bound(ends * is_word, bad_word_token_ids_ptr.shape[1])
    word_tokens = bad_word_token_ids_ptr[states, :width]
    ends = F.pad(torch.where(is_word, ends, width + 1), (0, 1), value=width + 1)

    slots = arange_like(ends, width).repeat(len(states), 1)
    words = torch.searchsorted(ends, slots, right=True)
    slot_ends = ends.gather(1, words)
    distances = slot_ends - 1 - slots

    history = History(
        all_token_ids_ptr, states, input_ids_ptr, total_len_ptr[states], expanded_local_pos_ptr
    )
    output = history.look_back(distances, first_position=prompt_len_ptr[states].unsqueeze(1))
    differs = (distances > 0) & (output != word_tokens)
    num_differences = torch.zeros_like(ends).scatter_add_(1, words, differs.to(ends.dtype))
    completes_word = (distances == 0) & (num_differences.gather(1, words) == 0)
    logits_ptr.masked_fill_(token_set(word_tokens, completes_word, logits_ptr.shape[1]), -torch.inf)


def apply_grammar_bitmask(
    logits_ptr: Tensor,
    logits_stride: int,
    logits_indices_ptr: Tensor,
    cu_num_logits_ptr: Tensor,
    bitmask_ptr: Tensor,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
    BLOCK_SIZE: int | None = None,
) -> None:
    requests, offsets = logits_indices_ptr // MASK_STRIDE, logits_indices_ptr % MASK_STRIDE
    rows = cu_num_logits_ptr[requests] + offsets
    # A request has a mask for each draft that it might have; the surplus goes to a spare row.
    spare_row = len(logits_ptr)
    rows = torch.where(rows < cu_num_logits_ptr[requests + 1], rows, spare_row)
    forbidden = bitmask_ptr.new_zeros(spare_row + 1, bitmask_ptr.shape[1])
    forbidden[rows] = ~bitmask_ptr
    is_forbidden = unpack_bits(forbidden[:spare_row], vocab_size)
    logits_ptr[:, : is_forbidden.shape[1]].masked_fill_(is_forbidden, -torch.inf)
