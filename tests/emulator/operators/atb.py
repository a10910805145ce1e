"""The ATB operators with which a 310P writes and reads its KV cache.

They have no pages. "ATB" is the checks in the operation's source, in ascend-transformer-boost.
A cache is (blocks, KV heads x D / 16, block size, 16): each token's row in strips of 16.
"""

import functools

import torch

from tests.emulator import chips
from tests.emulator.operators.attention import ROWS_AT_ONCE, attend
from tests.emulator.operators.attention_rules import MASK_SIZE
from tests.emulator.operators.cache import written_slots
from tests.emulator.operators.registry import reference
from tests.emulator.operators.rules import (
    emulated,
    require,
    require_contiguous,
    require_dtype,
    require_shape,
    same_bytes,
)

ATB = "ATB"
USE = "vllm-ascend, _310p"
STRIP = 16
HIDDEN = -10000
_CACHES = ("key_cache", "value_cache")
_atb_reference = functools.partial(reference, namespace="atb", on=chips.ALL, nz=_CACHES)


def _check_caches(key_cache, value_cache, heads, size, in_nz):
    emulated(chips.is_310p(), "ATB on a chip other than a 310P")
    caches = {"key_cache": key_cache, "value_cache": value_cache}
    require(in_nz == set(_CACHES), "both caches must be in NZ", USE)
    require_dtype((torch.float16,), USE, **caches)
    require(key_cache.dim() == 4, "the caches must have 4 axes", ATB)
    blocks, _, block, _ = key_cache.shape
    require(size % STRIP == 0 and block % STRIP == 0, "D and the block size go in 16s", ATB)
    require_shape((blocks, heads * size // STRIP, block, STRIP), ATB, **caches)


@_atb_reference("_npu_reshape_and_cache", writes=("key_cache",))
def reshape_and_cache(key, value, key_cache, value_cache, slot_indices, in_nz):
    require(key.dim() == 3, "key must be (tokens, heads, D)", ATB)
    _check_caches(key_cache, value_cache, *key.shape[1:], in_nz)
    require_dtype((torch.float16,), USE, key=key, value=value)
    require_dtype((torch.int32,), USE, slot_indices=slot_indices)
    require_shape(key.shape, ATB, value=value)
    require_shape(key.shape[:1], ATB, slot_indices=slot_indices)
    blocks, strips, block, _ = key_cache.shape

    def kernel():
        written, slots = written_slots(slot_indices, blocks * block, USE)
        for cache, rows in ((key_cache, key), (value_cache, value)):
            cache[slots // block, :, slots % block] = rows[written].reshape(-1, strips, STRIP)

    return kernel


def _check_attention(query, caches, heads, kv_heads, table, lengths, out, requests, in_nz):
    require(query.dim() == 3 and query.shape[1] == heads, "query is (tokens, num_heads, D)", ATB)
    require(kv_heads > 0 and heads % kv_heads == 0, "the KV heads must divide the heads", ATB)
    size = query.shape[2]
    _check_caches(*caches, kv_heads, size, in_nz)
    fits = size <= 256 and size * caches[0].shape[2] <= 128 * 128
    require(fits, "D is at most 256, and D x block size at most 16384", ATB)
    require_dtype((torch.float16,), USE, query=query, out=out)
    require_dtype((torch.int32,), USE, block_table=table, context_lens=lengths)
    require_shape(query.shape, ATB, out=out)
    require_contiguous("torch_npu, AtbCommon.cpp", out=out)
    require_shape((requests,), ATB, context_lens=lengths)
    require_shape((requests, table.shape[-1]), ATB, block_table=table)


def _context(cache, pages, length, size):
    """One request's keys or values, as (tokens, heads, size)."""
    blocks, _, block, _ = cache.shape
    require(0 <= length <= len(pages) * block, "block_table is too narrow", USE)
    pages = pages[: -(-length // block)].long()
    require(((pages >= 0) & (pages < blocks)).all(), "block_table points outside the cache", USE)
    rows = cache[pages].transpose(1, 2).flatten(0, 1)[:length]
    return rows.reshape(length, -1, size).float()


def _attend_all(query, caches, scale, table, lengths, counts, out):
    requests = zip(query.split(counts), out.split(counts), table, lengths.tolist(), strict=True)
    for rows, result, pages, length in requests:
        # vllm-ascend pads a graph's batch with lengths of 0. Nothing says what those rows get.
        if not length or not len(rows):
            result.fill_(torch.nan)
            continue
        require(length >= len(rows), "a context must include its queries", USE)
        key, value = (_context(cache, pages, length, query.shape[2]) for cache in caches)
        for part in torch.arange(len(rows)).split(ROWS_AT_ONCE):
            hidden = torch.arange(length) > (part + length - len(rows))[:, None]
            result[part] = attend(rows[part].float() * scale, key, value, hidden)[0].half()


@_atb_reference("_npu_paged_attention", writes=("out",))
def paged_attention(
    query,
    key_cache,
    value_cache,
    num_kv_heads,
    num_heads,
    scale_value,
    block_table,
    context_lens,
    out,
    in_nz,
):
    caches, paging = (key_cache, value_cache), (block_table, context_lens)
    _check_attention(query, caches, num_heads, num_kv_heads, *paging, out, len(query), in_nz)
    return lambda: _attend_all(query, caches, scale_value, *paging, [1] * len(query), out)


@functools.cache
def _mask():
    return torch.full((MASK_SIZE, MASK_SIZE), HIDDEN, dtype=torch.float16).triu(1)


@_atb_reference("_npu_paged_attention_splitfuse_v2", host=("seq_len",), writes=("out",))
def paged_attention_splitfuse(
    query,
    key_cache,
    value_cache,
    block_table,
    context_lens,
    mask,
    seq_len,
    num_kv_heads,
    num_heads,
    scale_value,
    out,
    in_nz,
):
    caches, paging = (key_cache, value_cache), (block_table, context_lens)
    require_dtype((torch.int32,), USE, seq_len=seq_len)
    require(seq_len.dim() == 1, "seq_len must have one axis", ATB)
    counts = seq_len.tolist()
    _check_attention(query, caches, num_heads, num_kv_heads, *paging, out, len(counts), in_nz)
    adds_up = sum(counts) == len(query) and min(counts) >= 0
    require(adds_up, "seq_len must give each request's queries, and add up to the tokens", USE)
    require_dtype((torch.float16,), ATB, mask=mask)
    shapes = [(1,) * ones + (MASK_SIZE, MASK_SIZE) for ones in range(3)]
    require(mask.shape in shapes, "the mask must be 2048 x 2048", ATB)

    def kernel():
        causal = same_bytes(mask, _mask())
        require(causal, f"the mask must be {HIDDEN} above its diagonal, else 0", USE)
        _attend_all(query, caches, scale_value, *paging, counts, out)

    return kernel
