"""Forms of the kernels that pick a token: temperature, then Gumbel-max or plain argmax."""

import torch
from torch import Tensor

from hwplugin.portable.runner_kernels import shortcuts
from hwplugin.portable.runner_kernels.indexing import write_where
from hwplugin.portable.runner_kernels.sampling.noise import gumbel_noise_fp32, gumbel_noise_fp64

# Added to a draft's position, so that it never shares noise with its verification.
_DRAFT_POSITION_OFFSET = 2**30


def _divisors(temperatures: Tensor) -> Tensor:
    return torch.where(temperatures == 0, 1.0, temperatures).unsqueeze(1)


def temperature(
    logits_ptr: Tensor,
    logits_stride: int,
    expanded_idx_mapping_ptr: Tensor,
    temperature_ptr: Tensor,
    vocab_size: int,
    BLOCK_SIZE: int,
) -> None:
    logits_ptr.div_(_divisors(temperature_ptr[expanded_idx_mapping_ptr]))


def _draw(logits: Tensor, seeds: Tensor, positions: Tensor, noisy: Tensor, fp64: bool) -> Tensor:
    """Gumbel-max on the `noisy` rows, and argmax on the others."""
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    # A token that every row has masked needs no noise. Token 0 is what an all-masked row gives.
    candidates = shortcuts.covering_index((logits.amax(dim=0) != -torch.inf) | (tokens == 0))
    tokens = tokens[candidates]
    noise = (gumbel_noise_fp64 if fp64 else gumbel_noise_fp32)(seeds, positions, tokens)
    scores = noise.mul_(noisy.unsqueeze(1)).add_(logits[:, candidates])
    return tokens[shortcuts.row_argmax(scores)].long()


def _cache_logits(cache: Tensor, rows: Tensor, steps: Tensor, logits: Tensor) -> None:
    """`cache[rows, steps] = logits`, but for negative rows."""
    same_width_integer = torch.int16 if cache.element_size() == 2 else torch.int32
    write_where(
        cache.view(same_width_integer)[:, :, : logits.shape[1]],
        (rows.clamp(min=0), steps.expand_as(rows)),
        logits.view(same_width_integer),
        (rows >= 0).unsqueeze(1),
    )


def gumbel_sample(
    local_argmax_ptr: Tensor,
    local_argmax_stride: int,
    local_max_ptr: Tensor,
    local_max_stride: int,
    logits_cache_ptr: Tensor | None,
    logits_cache_stride_0: int,
    logits_cache_stride_1: int,
    logits_cache_col_ptr: Tensor,
    logits_cache_source_ptr: Tensor | None,
    logits_cache_source_stride: int,
    logits_cache_row_mapping_ptr: Tensor | None,
    logits_ptr: Tensor,
    logits_stride: int,
    bias_ptr: Tensor | None,
    bias_stride: int,
    expanded_idx_mapping_ptr: Tensor,
    seeds_ptr: Tensor,
    pos_ptr: Tensor,
    temp_ptr: Tensor,
    vocab_size: int,
    BLOCK_SIZE: int,
    IS_DRAFTING: bool,
    APPLY_TEMPERATURE: bool,
    USE_FP64: bool,
    PER_TOKEN_COL: bool,
    HAS_BIAS: bool,
) -> None:
    """Leaves each row's token in the first column of `local_argmax_ptr`, for `gumbel_combine`."""
    logits = logits_ptr if bias_ptr is None else logits_ptr + bias_ptr
    is_real = expanded_idx_mapping_ptr >= 0
    states = expanded_idx_mapping_ptr.clamp(min=0)
    temperatures, seeds = temp_ptr[states] * is_real, seeds_ptr[states]

    if logits_cache_ptr is not None:
        mapping = logits_cache_row_mapping_ptr
        slots = torch.where(is_real, states if mapping is None else mapping[states], -1)
        source = logits if logits_cache_source_ptr is None else logits_cache_source_ptr
        _cache_logits(logits_cache_ptr, slots, logits_cache_col_ptr, source)
        seeds = seeds ^ (logits_cache_col_ptr.long() * 2**32)

    winners, noisy = local_argmax_ptr[:, 0], temperatures != 0
    if not shortcuts.may_be_any(noisy):
        winners.copy_(shortcuts.row_argmax(logits))
        return
    if APPLY_TEMPERATURE:
        logits = logits / _divisors(temperatures)
    positions = pos_ptr[: len(states)] + (_DRAFT_POSITION_OFFSET if IS_DRAFTING else 0)
    drawn = shortcuts.covering_index(noisy)
    if isinstance(drawn, Tensor):
        winners.copy_(shortcuts.row_argmax(logits))
        logits, seeds, positions, noisy = (
            logits[drawn],
            seeds[drawn],
            positions[drawn],
            noisy[drawn],
        )
    winners[drawn] = torch.cat(
        [
            _draw(logits[rows], seeds[rows], positions[rows], noisy[rows], USE_FP64)
            for rows in shortcuts.row_chunks(logits)
        ]
    )


def gumbel_combine(
    local_argmax_ptr: Tensor,
    local_argmax_stride: int,
    local_max_ptr: Tensor,
    local_max_stride: int,
    sampled_ptr: Tensor,
    num_blocks: int,
    PADDED_NUM_BLOCKS: int,
) -> None:
    sampled_ptr.copy_(local_argmax_ptr[:, 0])
