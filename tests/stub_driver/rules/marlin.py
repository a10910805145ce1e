"""Marlin, which serves quantised weights on cards that lack their type. In `_C` and `_moe_C`."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    FP8,
    HALVES,
    aligned,
    contiguous,
    dense_rows,
    exactly,
    require,
    typed,
)

TILE = 16
WORD_BITS = 32
MIN_THREAD_N = 64
# The depths and widths that a block of threads can take.
THREAD_TILES = ((128, 128), (64, 256), (64, 128), (128, 64))
MOST_BLOCKS_PER_MULTIPROCESSOR = 4
E8M0 = torch.float8_e8m0fnu


def _packed_shape(depth, width, bits):
    require(depth % TILE == 0, f"a depth of {depth} makes no whole tiles")
    require(width % MIN_THREAD_N == 0, f"a width of {width} is no multiple of {MIN_THREAD_N}")
    return depth // TILE, width * TILE * bits // WORD_BITS


def gptq_marlin_repack(b_q_weight, size_k, size_n, num_bits):
    require(num_bits in (4, 8), f"no kernel has {num_bits} bits")
    exactly(torch.int32, (size_k * num_bits // WORD_BITS, size_n), b_q_weight=b_q_weight)
    return b_q_weight.new_empty(_packed_shape(size_k, size_n, num_bits))


def _check_product(a, weight, scales, global_scale, type_id, rows, width, depth, experts=()):
    from vllm.scalar_type import ScalarType, scalar_types

    weight_type = ScalarType.from_id(type_id)
    typed(HALVES, a=a)
    require(a.shape == (rows, depth), f"a must have the shape {(rows, depth)}")
    fits = any(depth % k == 0 and width % n == 0 for k, n in THREAD_TILES)
    require(fits, f"no tile of threads divides {depth} by {width}")
    shape = _packed_shape(depth, width, weight_type.size_bits)
    exactly(torch.int32, (*experts, *shape), b_q_weight=weight)
    is_fp4 = weight_type == scalar_types.float4_e2m1f
    exactly((FP8, E8M0) if is_fp4 else a.dtype, (*experts, ANY, width), b_scales=scales)
    require(depth % scales.shape[-2] == 0, "the groups of scales must divide the depth")
    is_nvfp4 = is_fp4 and scales.dtype == FP8
    require((global_scale is not None) == is_nvfp4, "global_scale goes with NVFP4")
    typed(torch.float32, global_scale=global_scale)


def marlin_gemm(
    a,
    c_or_none,
    b_q_weight,
    b_scales,
    global_scale,
    workspace,
    b_type_id,
    size_m,
    size_n,
    size_k,
    machine,
):
    _check_product(a, b_q_weight, b_scales, global_scale, b_type_id, size_m, size_n, size_k)
    dense_rows(a=a)
    aligned(a=a)
    exactly(a.dtype, (size_m, size_n), c=c_or_none)
    require(workspace.numel() >= machine.card.multiprocessors, "workspace is too small")
    return a.new_empty(size_m, size_n) if c_or_none is None else c_or_none


def moe_wna16_marlin_gemm(
    a,
    c_or_none,
    b_q_weight,
    b_scales,
    global_scale,
    workspace,
    sorted_token_ids,
    expert_ids,
    topk_weights,
    moe_block_size,
    top_k,
    mul_topk_weights,
    b_type_id,
    size_m,
    size_n,
    size_k,
    machine,
):
    sizes = (size_m, size_n, size_k, b_q_weight.shape[:1])
    _check_product(a, b_q_weight, b_scales, global_scale, b_type_id, *sizes)
    contiguous(a=a, topk_weights=topk_weights)
    require(moe_block_size in (8, 16, 32, 48, 64), f"no kernel has blocks of {moe_block_size}")
    exactly(torch.int32, (ANY,), sorted_token_ids=sorted_token_ids, expert_ids=expert_ids)
    if mul_topk_weights:
        typed(torch.float32, topk_weights=topk_weights)
    exactly(a.dtype, (size_m * top_k, size_n), c=c_or_none)
    tiles = size_n // MIN_THREAD_N * (len(sorted_token_ids) // moe_block_size)
    locks = min(tiles, machine.card.multiprocessors * MOST_BLOCKS_PER_MULTIPROCESSOR)
    require(workspace.numel() >= locks, "workspace is too small")
    return a.new_empty(size_m * top_k, size_n) if c_or_none is None else c_or_none
