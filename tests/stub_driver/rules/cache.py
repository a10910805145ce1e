"""Writes to the MLA caches and gathers from them, in `_C_cache_ops`."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    FLOATS,
    FP8,
    HALVES,
    contiguous,
    dense_rows,
    exactly,
    require,
    shaped,
    typed,
)

BYTES = (torch.uint8, FP8)
LATENT, ROPE = 512, 64
PACKED, PACKED_BYTES = "fp8_ds_mla", 656
PLAIN_TYPES = ("auto", "float16", "bfloat16")
SCALED_TYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")


def _check_cache(cache, cache_type, dtype, width):
    require(cache_type in (*PLAIN_TYPES, *SCALED_TYPES), f"no kernel has a {cache_type} cache")
    typed(dtype if cache_type in PLAIN_TYPES else BYTES, cache=cache)
    shaped((ANY, ANY, width), cache=cache)
    dense_rows(cache=cache)


def _check_pages(block_table, requests, seq_starts):
    typed(torch.int32, block_table=block_table)
    shaped((ANY, ANY), block_table=block_table)
    dense_rows(block_table=block_table)
    exactly(torch.int32, (ANY,), seq_starts=seq_starts)
    for rows in (block_table,) if seq_starts is None else (block_table, seq_starts):
        require(len(rows) >= requests, "each request needs its pages and its start")


def concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale):
    typed(FLOATS, kv_c=kv_c)
    typed(kv_c.dtype, k_pe=k_pe)
    shaped((ANY, ANY), kv_c=kv_c, k_pe=k_pe)
    dense_rows(kv_c=kv_c, k_pe=k_pe)
    exactly(torch.int64, (ANY,), slot_mapping=slot_mapping)
    require(len(slot_mapping) <= min(len(kv_c), len(k_pe)), "each slot needs a token")
    typed(torch.float32, scale=scale)
    if kv_cache_dtype == PACKED:
        typed(HALVES, kv_c=kv_c)
        require((kv_c.shape[1], k_pe.shape[1]) == (LATENT, ROPE), "only 512 + 64 values pack")
        _check_cache(kv_cache, "fp8", kv_c.dtype, PACKED_BYTES)
    else:
        _check_cache(kv_cache, kv_cache_dtype, kv_c.dtype, kv_c.shape[1] + k_pe.shape[1])


def gather_and_maybe_dequant_cache(
    src_cache,
    dst,
    block_table,
    cu_seq_lens,
    token_to_seq,
    num_tokens,
    kv_cache_dtype,
    scale,
    seq_starts,
):
    typed(FLOATS, dst=dst)
    dense_rows(dst=dst)
    require(dst.shape[-1] in (320, 512, 576), f"no kernel has keys of {dst.shape[-1]}")
    _check_cache(src_cache, kv_cache_dtype, dst.dtype, dst.shape[-1])
    exactly(torch.int32, (ANY,), cu_seq_lens=cu_seq_lens, token_to_seq=token_to_seq)
    require(num_tokens <= min(len(dst), len(token_to_seq)), "each token needs a row and a request")
    _check_pages(block_table, len(cu_seq_lens) - 1, seq_starts)
    typed(torch.float32, scale=scale)


def cp_gather_cache(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts):
    dense_rows(dst=dst)
    _check_cache(src_cache, "auto", dst.dtype, dst.shape[-1])
    exactly(torch.int32, (batch_size + 1,), cu_seq_lens=cu_seq_lens)
    _check_pages(block_table, batch_size, seq_starts)


def cp_gather_and_upconvert_fp8_kv_cache(
    src_cache, dst, block_table, workspace_starts, batch_size, seq_starts
):
    _check_cache(src_cache, "fp8", None, PACKED_BYTES)
    typed(torch.bfloat16, dst=dst)
    shaped((ANY, LATENT + ROPE), dst=dst)
    dense_rows(dst=dst)
    exactly(torch.int32, (ANY,), workspace_starts=workspace_starts)
    _check_pages(block_table, batch_size, seq_starts)


def concat_mla_q(ql_nope, q_pe, q_out):
    tokens, heads, latent = ql_nope.shape
    require(latent % LATENT == 0, f"no kernel has a latent of {latent}")
    typed(HALVES, ql_nope=ql_nope)
    typed(ql_nope.dtype, q_pe=q_pe, q_out=q_out)
    shaped((tokens, heads, ROPE), q_pe=q_pe)
    shaped((tokens, heads, latent + ROPE), q_out=q_out)
    dense_rows(ql_nope=ql_nope, q_pe=q_pe, q_out=q_out)


def cp_gather_indexer_k_quant_cache(kv_cache, dst_k, dst_scale, block_table, cu_seq_lens):
    typed(BYTES, kv_cache=kv_cache, dst_k=dst_k)
    shaped((ANY, ANY, dst_k.shape[1] + dst_scale.shape[1]), kv_cache=kv_cache)
    contiguous(page=kv_cache[0], dst_scale=dst_scale, block_table=block_table)
    dense_rows(dst_k=dst_k)
    exactly(torch.int32, (len(block_table) + 1,), cu_seq_lens=cu_seq_lens)
    _check_pages(block_table, len(block_table), None)
