"""Casts to fp8 and fp4, in `_C`."""

import torch

from tests.stub_driver.rules.checks import (
    FLOATS,
    FP8,
    HALVES,
    ceil_div,
    contiguous,
    dense_rows,
    exactly,
    require,
    round_up,
    shaped,
    typed,
)

SCALES_PER_WORD = 4
WORDS_PER_VECTOR = 4
BLACKWELL = 100
FP4_GROUP = 16
SWIZZLED_ROWS = 128
NORM_VECTOR = 4  # values that a thread of the fused norm loads at once


def _groups_in(width, group_size):
    require(width % group_size == 0, f"{width} values do not make groups of {group_size}")
    return width // group_size


def per_token_group_fp8_quant(input, output_q, output_s, group_size):
    typed(FLOATS, input=input)
    contiguous(input=input)
    exactly(FP8, input.shape, output_q=output_q)
    typed(torch.float32, output_s=output_s)
    shaped((len(input), _groups_in(input.shape[-1], group_size)), output_s=output_s)
    if output_s.stride(0) < output_s.stride(1):
        require(output_s.stride(0) == 1, "column-major scales must have dense columns")
    else:
        contiguous(output_s=output_s)


def per_token_group_fp8_quant_packed(input, output_q, output_s_packed, group_size):
    require(group_size in (32, 128), f"no kernel has groups of {group_size}")
    typed(HALVES, input=input)
    typed(FP8, output_q=output_q)
    contiguous(input=input, output_q=output_q)
    require(output_q.numel() >= input.numel(), "output_q has too few rows")
    rows, groups = input.numel() // input.shape[-1], _groups_in(input.shape[-1], group_size)
    words = ceil_div(groups, SCALES_PER_WORD)
    typed(torch.int32, output_s_packed=output_s_packed)
    shaped((rows, words), output_s_packed=output_s_packed)
    first, second = output_s_packed.stride()
    is_by_column = first == 1 and (words == 1 or second == round_up(rows, WORDS_PER_VECTOR))
    require(is_by_column, "packed scales must be column-major, with aligned columns")


def static_scaled_fp8_quant(result, input, scale, group_shape):
    typed(FLOATS, input=input)
    typed(FP8, result=result)
    shaped(input.shape, result=result)
    dense_rows(input=input, result=result)
    typed(torch.float32, scale=scale)
    require(scale.dim() <= 2, "scale must have at most 2 dimensions")
    require(scale.dim() != 1 or scale.numel() == 1 or group_shape, "a row of scales needs a shape")


def scaled_fp4_quant(input, input_scale, is_sf_swizzled_layout, output, output_scale, machine):
    require(machine.capability >= BLACKWELL, "it needs sm100 or later")
    rows, width = input.shape
    exactly(HALVES, (rows, width), input=input)
    typed(torch.float32, input_scale=input_scale)
    exactly(torch.uint8, (rows, width // 2), output=output)
    groups = _groups_in(width, FP4_GROUP)
    if is_sf_swizzled_layout:
        rows, groups = round_up(rows, SWIZZLED_ROWS), round_up(groups, SCALES_PER_WORD)
    contiguous(output_scale=output_scale)
    require(output_scale.nbytes >= rows * groups, "output_scale is too small")


def _check_block_scales(result, scales, group_size):
    require(group_size in (64, 128), f"no kernel has groups of {group_size}")
    typed(FP8, result=result)
    contiguous(result=result)
    typed(torch.float32, scales=scales)
    _groups_in(result.shape[-1], group_size)
    require(scales.numel() >= result.numel() // group_size, "scales is too small")


def rms_norm_per_block_quant(
    result, input, weight, scale, residual, group_size, is_scale_transposed
):
    typed(FLOATS, input=input)
    dense_rows(input=input)
    require(input.stride(-2) % NORM_VECTOR == 0, "the rows of input must be aligned")
    shaped(input.shape, result=result)
    exactly(input.dtype, input.shape[-1:], weight=weight)
    exactly(input.dtype, input.shape, residual=residual)
    require(is_scale_transposed or scale.stride(1) == 1, "scale must be row-major")
    _check_block_scales(result, scale, group_size)


def silu_and_mul_per_block_quant(out, input, scales, group_size):
    exactly(HALVES, (len(out), 2 * out.shape[-1]), input=input)
    _check_block_scales(out, scales, group_size)
