"""vLLM's Gumbel noise: MurmurHash3 of (seed, position, token), so a seed means the same on CUDA.

The hash is defined on uint32. It is computed in int32, which wraps to the same bits.
"""

import torch
from torch import Tensor


def _signed(word: int) -> int:
    return word - 2**32 if word >= 2**31 else word


_KEY_FACTORS = (_signed(0xCC9E2D51), _signed(0x1B873593))
_KEY_ROTATION = 15
_STATE_ROTATION = 13
_STATE_FACTOR = 5
_STATE_INCREMENT = _signed(0xE6546B64)
_MESSAGE_BYTES = 16
_AVALANCHE = ((16, _signed(0x85EBCA6B)), (13, _signed(0xC2B2AE35)))
_LAST_SHIFT = 16
# The initial state of the second hash, which supplies the high bits of a float64 draw.
_HIGH_WORD_STATE = _signed(0x9E3779B9)


def _shift_right(words: Tensor, bits: int) -> Tensor:
    """A logical shift; `>>` alone copies the sign."""
    return (words >> bits).bitwise_and_(2 ** (32 - bits) - 1)


def _rotate_left(words: Tensor, bits: int) -> Tensor:
    # Not add_'s alpha, with which an NPU computes in float32.
    return _shift_right(words, 32 - bits).add_(words * 2**bits)


def _scramble(keys: Tensor) -> Tensor:
    return _rotate_left(keys.int() * _KEY_FACTORS[0], _KEY_ROTATION).mul_(_KEY_FACTORS[1])


def _hash(seeds: Tensor, positions: Tensor, tokens: Tensor, initial_state: int = 0) -> Tensor:
    """[rows, tokens] int32, from a seed and a position per row."""
    state = torch.full_like(seeds, initial_state, dtype=torch.int32)
    for key in _scramble(torch.stack([seeds, seeds >> 32, positions.long()])):
        state = _rotate_left(state ^ key, _STATE_ROTATION) * _STATE_FACTOR + _STATE_INCREMENT
    # Rotation distributes over xor, so it is done before the two sides are broadcast.
    words = _rotate_left(state, _STATE_ROTATION).unsqueeze(1)
    words = words ^ _rotate_left(_scramble(tokens), _STATE_ROTATION)
    words.mul_(_STATE_FACTOR).add_(_STATE_INCREMENT).bitwise_xor_(_MESSAGE_BYTES)
    for shift, factor in _AVALANCHE:
        words.bitwise_xor_(_shift_right(words, shift)).mul_(factor)
    return words.bitwise_xor_(_shift_right(words, _LAST_SHIFT))


def gumbel_noise_fp32(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    words = _hash(seeds, positions, tokens)
    # (word + 0.5) / 2^32, from halves that convert exactly.
    high_half = _shift_right(words, 16).float()
    uniform = words.bitwise_and_(0xFFFF).float().add_(0.5).add_(high_half, alpha=2.0**16)
    uniform.mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    # The winners are draws near 0, which 1 - uniform rounds away. Adding back the rounding error
    # gives log1p's precision at a fraction of its cost.
    complement = 1 - uniform
    rounding_error = uniform.add_(torch.sub(complement, 1, out=high_half)).div_(complement)
    return rounding_error.sub_(complement.log_()).log_().neg_()


def gumbel_noise_fp64(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    low = _shift_right(_hash(seeds, positions, tokens), 11)
    high = _hash(seeds, positions, tokens, _HIGH_WORD_STATE).long() & 0xFFFFFFFF
    uniform = ((high * 2**21 + low).double() + 0.5) * 2.0**-53
    return uniform.clamp_(max=1 - 2.0**-53).log_().neg_().log_().neg_()
