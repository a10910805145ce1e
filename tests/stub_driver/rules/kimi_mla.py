"""The fused steps of Kimi-K3's MLA layer, in `_C`."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    FP8,
    HALVES,
    dense_rows,
    exactly,
    require,
    shaped,
    typed,
)

LATENT, ROPE, PLAIN, VALUE = 512, 64, 128, 128


def _rows(dtypes, sizes, /, **tensors):
    """The kernels are told the strides of all but the last dimension."""
    typed(dtypes, **tensors)
    shaped(sizes, **tensors)
    dense_rows(**tensors)


def _check_insert(latents, k_pe, k_cache, cache_dtype, slot_mapping, page_size):
    exactly(HALVES, (ANY, LATENT), kv_c_normed=latents)
    _rows(latents.dtype, (len(latents), ROPE), k_pe=k_pe)
    _rows(cache_dtype, (ANY, page_size, LATENT + ROPE), k_cache=k_cache)
    exactly(torch.int64, (ANY,), slot_mapping=slot_mapping)
    require(len(slot_mapping) >= len(latents), "each token needs a slot")


def _check_scales(**scales):
    typed(torch.float32, **scales)
    require(all(scale.numel() == 1 for scale in scales.values()), "each scale is one number")


def _check_keys(k_nope, k_pe, k_out, out_dtype):
    _rows(HALVES, (ANY, ANY, PLAIN), k_nope=k_nope)
    _rows((k_nope.dtype, out_dtype), (len(k_nope), ROPE), k_pe=k_pe)
    exactly(out_dtype, (*k_nope.shape[:2], PLAIN + ROPE), k_out=k_out)


def _check_queries(ql_nope, q_pe, latents, mqa_q, out_dtype):
    _rows(latents.dtype, (len(latents), ANY, LATENT), ql_nope=ql_nope)
    _rows(latents.dtype, (*ql_nope.shape[:2], ROPE), q_pe=q_pe)
    exactly(out_dtype, (*ql_nope.shape[:2], LATENT + ROPE), mqa_q=mqa_q)


def fused_kimi_k3_mla_kv_concat(k_nope, k_pe, k_out):
    _check_keys(k_nope, k_pe, k_out, k_nope.dtype)


def fused_kimi_k3_mla_kv_concat_quant_fp8(k_nope, k_pe, v, k_fp8, v_fp8):
    _check_keys(k_nope, k_pe, k_fp8, FP8)
    _rows(k_nope.dtype, (*k_nope.shape[:2], VALUE), v=v)
    exactly(FP8, v.shape, v_fp8=v_fp8)


def fused_kimi_k3_mla_key_concat_kv_cache_insert(
    q, k_nope, k_pe, kv_c_normed, k_out, k_cache, slot_mapping, cache_block_size
):
    _check_keys(k_nope, k_pe, k_out, k_nope.dtype)
    _rows(k_nope.dtype, k_out.shape, q=q)
    _check_insert(kv_c_normed, k_pe, k_cache, k_nope.dtype, slot_mapping, cache_block_size)


def fused_kimi_k3_mla_qkv_quant_kv_cache_fp8_insert(
    q,
    k_nope,
    k_pe,
    kv_c_normed,
    v,
    q_fp8,
    k_fp8,
    v_fp8,
    k_cache,
    slot_mapping,
    q_scale_inv,
    k_scale_inv,
    v_scale_inv,
    cache_scale_inv,
    cache_block_size,
):
    fused_kimi_k3_mla_kv_concat_quant_fp8(k_nope, k_pe, v, k_fp8, v_fp8)
    _rows(k_nope.dtype, k_fp8.shape, q=q)
    exactly(FP8, q.shape, q_fp8=q_fp8)
    _check_insert(kv_c_normed, k_pe, k_cache, FP8, slot_mapping, cache_block_size)
    _check_scales(q=q_scale_inv, k=k_scale_inv, v=v_scale_inv, cache=cache_scale_inv)


def fused_kimi_k3_mla_decode_q_concat_kv_cache_insert(
    ql_nope, q_pe, kv_c_normed, k_pe, mqa_q, k_cache, slot_mapping, cache_block_size
):
    _check_queries(ql_nope, q_pe, kv_c_normed, mqa_q, ql_nope.dtype)
    _check_insert(kv_c_normed, k_pe, k_cache, ql_nope.dtype, slot_mapping, cache_block_size)


def fused_kimi_k3_mla_decode_q_concat_kv_cache_fp8_insert(
    ql_nope,
    q_pe,
    kv_c_normed,
    k_pe,
    mqa_q,
    k_cache,
    slot_mapping,
    q_scale_inv,
    cache_scale_inv,
    cache_block_size,
):
    _check_queries(ql_nope, q_pe, kv_c_normed, mqa_q, FP8)
    _check_insert(kv_c_normed, k_pe, k_cache, FP8, slot_mapping, cache_block_size)
    _check_scales(q=q_scale_inv, cache=cache_scale_inv)
