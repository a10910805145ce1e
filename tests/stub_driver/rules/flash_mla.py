"""FlashMLA, which serves vLLM's own sparse layer on sm90, and its dense one with an fp8 cache."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    FP8,
    HOPPER,
    aligned,
    contiguous,
    dense_rows,
    exactly,
    require,
    shaped,
    typed,
)

KEY, VALUE = 576, 512
PACKED_BYTES = 656
DENSE_PAGE = 64
SCHEDULE_WORDS = 8  # for each part of the card
PREFILL_HEADS, DECODE_HEADS = (8, 16, 32, 64, 128), (64, 128)


def _check_queries(q, value_width, machine):
    require(machine.capability == HOPPER, "of our cards, it is built for sm90 alone")
    require((q.shape[-1], value_width) == (KEY, VALUE), "no kernel has such heads")
    dense_rows(q=q)


def _output(q, given):
    shape = (*q.shape[:-1], VALUE)
    typed(torch.bfloat16, out=given)
    shaped(shape, out=given)
    dense_rows(out=given)
    return q.new_empty(shape, dtype=torch.bfloat16) if given is None else given


def _schedule(like, requests, machine, parts=None, splits=None):
    exactly(torch.int32, (ANY, SCHEDULE_WORDS), tile_scheduler_metadata=parts)
    exactly(torch.int32, (requests + 1,), num_splits=splits)
    if parts is not None:
        return [parts, splits]
    shapes = ((machine.card.multiprocessors, SCHEDULE_WORDS), (requests + 1,))
    return [like.new_empty(shape, dtype=torch.int32) for shape in shapes]


def _decode_lse(q):
    requests, tokens, heads, _ = q.shape
    return q.new_empty(requests, heads, tokens, dtype=torch.float32)


def sparse_prefill_fwd(q, kv, indices, d_v, topk_length, out_, machine):
    _check_queries(q, d_v, machine)
    tokens, heads, _ = q.shape
    require(heads in PREFILL_HEADS, f"no kernel has {heads} heads")
    typed(torch.bfloat16, q=q, kv=kv)
    shaped((ANY, 1, KEY), kv=kv)
    typed(torch.int32, indices=indices)
    shaped((tokens, 1, ANY), indices=indices)
    dense_rows(kv=kv, indices=indices)
    aligned(q=q, kv=kv)
    exactly(torch.int32, (tokens,), topk_length=topk_length)
    peaks, lse = (q.new_empty(tokens, heads, dtype=torch.float32) for _ in range(2))
    return [_output(q, out_), peaks, lse]


def sparse_decode_fwd(
    q, kv, indices, topk_length, tile_scheduler_metadata, num_splits, d_v, out_, machine
):
    _check_queries(q, d_v, machine)
    requests, tokens, heads, _ = q.shape
    require(heads in DECODE_HEADS, f"no kernel has {heads} heads")
    typed(torch.bfloat16, q=q)
    aligned(q=q)
    typed((FP8, torch.int8, torch.uint8), kv=kv)
    shaped((ANY, ANY, 1, PACKED_BYTES), kv=kv)
    contiguous(page=kv[0])
    typed(torch.int32, indices=indices)
    shaped((requests, tokens, ANY), indices=indices)
    dense_rows(indices=indices)
    exactly(torch.int32, (requests,), topk_length=topk_length)
    schedule = _schedule(q, requests, machine, tile_scheduler_metadata, num_splits)
    return _output(q, out_), _decode_lse(q), *schedule


def get_mla_decoding_metadata_dense_fp8(seqlens_k, machine):
    exactly(torch.int32, (ANY,), seqlens_k=seqlens_k)
    return _schedule(seqlens_k, len(seqlens_k), machine)


def fwd_kvcache_mla_fp8(
    q,
    kcache,
    head_size_v,
    seqlens_k,
    block_table,
    tile_scheduler_metadata,
    num_splits,
    descale_q,
    descale_k,
    machine,
):
    _check_queries(q, head_size_v, machine)
    typed(FP8, q=q, kcache=kcache)
    shaped((ANY, DENSE_PAGE, 1, KEY), kcache=kcache)
    exactly(torch.int32, (len(q),), seqlens_k=seqlens_k)
    typed(torch.int32, block_table=block_table)
    shaped((len(q), ANY), block_table=block_table)
    dense_rows(kcache=kcache, block_table=block_table)
    require(descale_q is not None and descale_k is not None, "fp8 needs its scales")
    exactly(torch.float32, (1,), descale_q=descale_q, descale_k=descale_k)
    _schedule(q, len(q), machine, tile_scheduler_metadata, num_splits)
    return [_output(q, None), _decode_lse(q)]
