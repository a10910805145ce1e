"""CUTLASS's fp8 product, and the small products of DeepSeek's layers, in `_C`."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    FP8,
    HALVES,
    HOPPER,
    aligned,
    ceil_div,
    contiguous,
    dense_rows,
    exactly,
    needs_hopper,
    require,
    shaped,
    typed,
)

ADA = 89
BLOCK = 128
MOST_FUSED_A_TOKENS = 16


def cutlass_scaled_mm(out, a, b, a_scales, b_scales, bias, machine):
    require(machine.capability >= ADA, "fp8 products need sm89 or later")
    depth, width = b.shape
    typed(FP8, a=a, b=b)
    typed(HALVES, out=out)
    shaped((ANY, depth), a=a)
    shaped((len(a), width), out=out)
    dense_rows(a=a, columns_of_b=b.T, out=out)
    aligned(a=a, columns_of_b=b.T, out=out)
    if machine.capability >= HOPPER:
        contiguous(a=a, columns_of_b=b.T, out=out)
    typed(torch.float32, a_scales=a_scales, b_scales=b_scales)
    exactly(out.dtype, (width,), bias=bias)
    if a_scales.numel() in (1, len(a)) and b_scales.numel() in (1, width):
        contiguous(a_scales=a_scales, b_scales=b_scales)
        return
    needs_hopper(machine)
    require(bias is None, "a product with block scales takes no bias")
    shaped((len(a), ceil_div(depth, BLOCK)), a_scales=a_scales)
    shaped((ceil_div(depth, BLOCK), ceil_div(width, BLOCK)), b_scales=b_scales)


def dsv3_fused_a_gemm(output, mat_a, mat_b, machine):
    needs_hopper(machine)
    require(1 <= len(mat_a) <= MOST_FUSED_A_TOKENS, f"no kernel has {len(mat_a)} tokens")
    typed(torch.bfloat16, mat_a=mat_a)
    dense_rows(mat_a=mat_a)
    aligned(mat_a=mat_a)
    exactly(torch.bfloat16, (ANY, mat_a.shape[1]), columns_of_mat_b=mat_b.T)
    exactly(torch.bfloat16, (len(mat_a), mat_b.shape[1]), output=output)
