"""Min-p, top-k and top-p: each masks the unlikely tail of a row, in place."""

import torch
from torch import Tensor

from hwplugin.portable.runner_kernels import shortcuts
from hwplugin.portable.runner_kernels.indexing import arange_like


def min_p(
    logits_ptr: Tensor,
    logits_stride: int,
    expanded_idx_mapping_ptr: Tensor,
    min_p_ptr: Tensor,
    vocab_size: int,
    BLOCK_SIZE: int,
) -> None:
    floors = logits_ptr.amax(dim=1) + min_p_ptr[expanded_idx_mapping_ptr].log()
    logits_ptr.masked_fill_(logits_ptr < floors.unsqueeze(1), -torch.inf)


def apply_top_k_top_p(
    logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, max_kept: int
) -> None:
    """Keeps each row's `top_k` best tokens, and of those the fewest with `top_p` of their mass.

    Ties at the cut go to the lowest ids. No row that is cut at all keeps more than `max_kept`,
    which spares sorting the rest.
    """
    num_rows, vocab_size = logits.shape
    if top_k is None:
        top_k = torch.full((num_rows,), vocab_size, dtype=torch.int32, device=logits.device)
    for rows in shortcuts.row_chunks(logits):
        _truncate(logits[rows], top_k[rows], None if top_p is None else top_p[rows], max_kept)


def _truncate(logits: Tensor, top_k: Tensor, top_p: Tensor | None, max_kept: int) -> None:
    vocab_size = logits.shape[1]
    best = shortcuts.largest_values(logits, min(max_kept, vocab_size))
    num_kept = top_k.unsqueeze(1)

    if top_p is not None:
        top_p = top_p.unsqueeze(1)
        is_candidate = arange_like(num_kept, best.shape[1]) < num_kept
        mass = (best - best[:, :1]).exp_().mul_(is_candidate).cumsum_(dim=1)
        nucleus = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True, dtype=torch.int32) + 1
        num_kept = torch.where(top_p < 1, nucleus, num_kept)

    last_kept = best.gather(1, num_kept.clamp(1, best.shape[1]).long() - 1)
    floors = torch.where(num_kept < vocab_size, last_kept, -torch.inf)
    logits.masked_fill_(logits < floors, -torch.inf)

    # Nothing equals NaN, so masked tokens never count as ties.
    is_tied = logits == torch.where(floors == -torch.inf, torch.nan, floors)
    tied = shortcuts.covering_index(is_tied.amax(dim=0))
    places_left = num_kept - (best > floors).sum(dim=1, keepdim=True, dtype=torch.int32)
    is_tied = is_tied[:, tied]
    is_surplus = is_tied & (is_tied.cumsum(dim=1, dtype=torch.int32) > places_left)
    logits[:, tied] = logits[:, tied].masked_fill(is_surplus, -torch.inf)
