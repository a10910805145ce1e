"""FlashAttention 2 and 3, and vLLM's merge of their partial results."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    FLOATS,
    FP8,
    HALVES,
    HOPPER,
    VECTOR_BYTES,
    aligned,
    dense_rows,
    exactly,
    require,
    round_up,
    shaped,
    typed,
)

WIDEST_HEAD = 256
MOST_SPLITS = 256
SCHEDULE_ALIGNMENT = 4  # of each vector in the scheduler's metadata
SCHEDULE_VECTORS = 4


def _check_heads(q, k, v, out, out_dtype):
    typed(q.dtype, k=k, v=v)
    dense_rows(q=q, k=k, v=v, out=out)
    aligned(q=q, k=k, v=v, out=out)
    shaped((ANY, ANY, k.shape[-1]), q=q)
    shaped((*k.shape[:-1], ANY), v=v)
    require(q.shape[1] % k.shape[-2] == 0, "the keys' heads must divide the queries'")
    require(q.shape[2] <= WIDEST_HEAD, f"no kernel has heads of {q.shape[2]}")
    for x in (q, v):
        require(x.shape[-1] * x.element_size() % VECTOR_BYTES == 0, "a head must fill its loads")
    shape = (*q.shape[:2], v.shape[-1])
    typed(out_dtype, out=out)
    shaped(shape, out=out)
    lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    return [q.new_empty(shape, dtype=out_dtype) if out is None else out, lse]


def _check_requests(k, cu_seqlens_q, cu_seqlens_k, seqused_k, table):
    exactly(torch.int32, (ANY,), cu_seqlens_q=cu_seqlens_q)
    requests = len(cu_seqlens_q) - 1
    require(requests > 0, "there must be a request")
    exactly(torch.int32, (requests + 1,), cu_seqlens_k=cu_seqlens_k)
    exactly(torch.int32, (requests,), seqused_k=seqused_k)
    typed(torch.int32, table=table)
    shaped((requests, ANY), table=table)
    dense_rows(table=table)
    require(k.dim() == (3 if table is None else 4), "a table goes with paged keys")
    return requests


def varlen_fwd(q, k, v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table):
    """Version 2."""
    typed(HALVES, q=q)
    shaped(k.shape, v=v)
    _check_requests(k, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table)
    require(block_table is None or k.shape[1] % 16 == 0, "pages must be multiples of 16")
    return _check_heads(q, k, v, out, q.dtype)


def fwd(
    q,
    k,
    v,
    q_v,
    out,
    cu_seqlens_q,
    cu_seqlens_k,
    seqused_k,
    page_table,
    q_descale,
    k_descale,
    v_descale,
    scheduler_metadata,
    num_splits,
    cp_world_size,
    cp_rank,
    cp_tot_seqused_k,
    machine,
):
    """Version 3."""
    require(machine.capability == HOPPER, "it is built for sm90 alone")
    typed((*HALVES, FP8), q=q)
    require(cu_seqlens_k is None or page_table is None, "cu_seqlens_k excludes a table")
    requests = _check_requests(k, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table)
    dim, v_dim = q.shape[-1], v.shape[-1]
    is_mla = (128 < dim <= 192 and 96 < v_dim <= 128) or (dim <= 64 and v_dim <= 512)
    require(dim == v_dim or is_mla, f"no kernel has keys of {dim} and values of {v_dim}")
    if q_v is not None:
        require(dim <= 64 and v_dim >= WIDEST_HEAD and q.dtype in HALVES, "q_v needs absorbed MLA")
        typed(q.dtype, q_v=q_v)
        shaped((*q.shape[:2], v_dim), q_v=q_v)
        dense_rows(q_v=q_v)
        aligned(q_v=q_v)
    if q.dtype == FP8:
        require(v_dim <= WIDEST_HEAD, "such wide values must have 16 bits")
        shaped((requests, k.shape[-2]), q=q_descale, k=k_descale, v=v_descale)
    exactly(torch.int32, (ANY,), scheduler_metadata=scheduler_metadata)
    require(num_splits <= MOST_SPLITS, f"no kernel has {num_splits} splits")
    require(0 <= cp_rank < cp_world_size, f"there is no rank {cp_rank} of {cp_world_size}")
    require(cp_world_size == 1 or cp_tot_seqused_k is not None, "DCP needs the whole lengths")
    exactly(torch.int32, (requests,), cp_tot_seqused_k=cp_tot_seqused_k)
    results = _check_heads(q, k, v, out, torch.bfloat16 if q.dtype == FP8 else q.dtype)
    return [*results, q.new_empty(0), q.new_empty(0)]  # the splits' own results


def get_scheduler_metadata(batch_size, num_heads, num_heads_k, qkv_dtype, seqused_k):
    require(qkv_dtype in (*HALVES, FP8), f"no kernel has {qkv_dtype}")
    require(num_heads % num_heads_k == 0, "the keys' heads must divide the queries'")
    exactly(torch.int32, (batch_size,), seqused_k=seqused_k)
    return seqused_k.new_empty(SCHEDULE_VECTORS * round_up(batch_size, SCHEDULE_ALIGNMENT) + 1)


def merge_attn_states(
    output, output_lse, prefix_output, prefix_lse, suffix_output, suffix_lse, output_scale
):
    tokens, heads, dim = output.shape
    typed(FLOATS, prefix_output=prefix_output)
    typed(prefix_output.dtype, suffix_output=suffix_output)
    typed(prefix_output.dtype if output_scale is None else FP8, output=output)
    require(dim * prefix_output.element_size() % VECTOR_BYTES == 0, "a head must fill its loads")
    shaped(output.shape, prefix_output=prefix_output, suffix_output=suffix_output)
    dense_rows(output=output, prefix_output=prefix_output, suffix_output=suffix_output)
    aligned(output=output, prefix_output=prefix_output, suffix_output=suffix_output)
    lses = {"output_lse": output_lse, "prefix_lse": prefix_lse, "suffix_lse": suffix_lse}
    typed(torch.float32, **lses)
    shaped((heads, tokens), **lses)
