"""The lightning indexer and sparse attention, on packed queries and a paged cache."""

import torch

from tests.emulator.operators import prolog
from tests.emulator.operators.registry import reference
from tests.emulator.operators.rules import (
    HALVES,
    emulated,
    require,
    require_contiguous,
    require_dtype,
    require_shape,
)

PARAMETERS = "page, Parameters"
CONSTRAINTS = "page, Constraints"
CAUSAL_FROM_THE_END = 3
ABSORBED_MLA = 2
BY_TILE = 2
INVALID = -1
_LENGTHS = {"actual_seq_lengths_query": "query_ends", "actual_seq_lengths_kv": "key_lens"}


def _check_paging(query, key, query_ends, key_lens, table, layouts, mode, key_dtype=None):
    emulated(layouts == ("TND", "PA_BSND"), f"the layouts {layouts}")
    require(mode in (0, CAUSAL_FROM_THE_END), "sparse_mode must be 0 or 3", PARAMETERS)
    require_dtype(HALVES, PARAMETERS, query=query)
    require_dtype((key_dtype or query.dtype,), CONSTRAINTS, key=key)
    require_contiguous(CONSTRAINTS, query=query, key=key)
    require(query.dim() == 3 and key.dim() == 4, "query must have 3 axes, and key 4", PARAMETERS)
    require(key.shape[2] == 1, "key must have one head", CONSTRAINTS)
    is_page = key.shape[1] % 16 == 0 and key.shape[1] <= 1024
    require(is_page, "the block size must be a multiple of 16, up to 1024", PARAMETERS)
    given = all(tensor is not None for tensor in (query_ends, key_lens, table))
    require(given, "both lengths and the block table must be given", PARAMETERS)
    require_dtype((torch.int32,), PARAMETERS, ends=query_ends, lengths=key_lens, table=table)
    require_shape(query_ends.shape, PARAMETERS, lengths=key_lens)
    require_shape((len(query_ends), table.shape[-1]), PARAMETERS, block_table=table)


def _rows(query, key, query_ends, key_lens, table, mode):
    """For each query: its row, its request's slots, and how many of those it may see."""
    ends, page = query_ends.tolist(), key.shape[1]
    require(ends == sorted(ends), "the queries' lengths must be running totals", PARAMETERS)
    require(ends[-1] == len(query), "the queries' lengths must add up to T", PARAMETERS)
    for start, end, keys, pages in zip([0, *ends], ends, key_lens.tolist(), table, strict=False):
        require(0 <= keys <= len(pages) * page, "the block table is too narrow", PARAMETERS)
        slots = (pages[:, None].long() * page + torch.arange(page)).flatten()[:keys]
        for row in range(start, end):
            visible = keys - (end - 1 - row if mode == CAUSAL_FROM_THE_END else 0)
            emulated(visible > 0, "a query that sees no key")
            yield row, slots, visible


@reference(
    "npu_lightning_indexer",
    renamed={"actual_seq_lengths_query": "query_ends", "actual_seq_lengths_key": "key_lens"},
)
def lightning_indexer(
    query,
    key,
    weights,
    query_ends,
    key_lens,
    block_table,
    layout_query,
    layout_key,
    sparse_count,
    sparse_mode,
    return_value,
):
    paging = (query, key, query_ends, key_lens, block_table)
    _check_paging(*paging, (layout_query, layout_key), sparse_mode)
    require(not return_value, "a paged key gives no scores", PARAMETERS)
    require(query.shape[1] <= 64, "there must be at most 64 heads", CONSTRAINTS)
    require(query.shape[2] == key.shape[3] == 128, "the head size must be 128", CONSTRAINTS)
    require_dtype((query.dtype, torch.float32), CONSTRAINTS, weights=weights)
    require_shape(query.shape[:2], PARAMETERS, weights=weights)
    require_contiguous(PARAMETERS, weights=weights)
    is_count = 1 <= sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024)
    require(is_count, "sparse_count must be up to 2048, or whole 1024s up to 8192", PARAMETERS)

    def kernel():
        chosen = torch.full((len(query), 1, sparse_count), INVALID, dtype=torch.int32)
        for row, slots, visible in _rows(*paging, sparse_mode):
            keys = key.flatten(0, 2)[slots[:visible]].float()
            scores = weights[row].float() @ (query[row].float() @ keys.T).relu()
            best = scores.topk(min(sparse_count, visible)).indices
            chosen[row, 0, : len(best)] = best
        return (chosen,)

    return kernel


def _check_attention(query, key, value, indices, attention_mode):
    require(attention_mode == ABSORBED_MLA, "attention_mode must be 2", PARAMETERS)
    heads = query.shape[1]
    require(heads in [2**n for n in range(8)], "the heads must be a power of 2 to 128", CONSTRAINTS)
    require(value.data_ptr() == key.data_ptr(), "key and value must be one tensor", PARAMETERS)
    require_dtype((torch.int32,), PARAMETERS, sparse_indices=indices)
    require_shape((len(query), 1, indices.shape[-1]), PARAMETERS, indices=indices)
    require_contiguous(PARAMETERS, indices=indices)


def _attend(queries, read, rows, sparse_indices, scale):
    """Both the queries and what `read` gives for some slots are a latent part and a rope."""
    output = torch.empty(queries[0].shape, dtype=torch.float32)
    for row, slots, visible in rows:
        indices = sparse_indices[row, 0].long()
        valid = indices[: (indices != INVALID).sum()]
        require((valid >= 0).all(), "valid indices must come before the others", PARAMETERS)
        require((valid < len(slots)).all(), "an index lies outside its request", PARAMETERS)
        latents, ropes = read(slots[valid[valid < visible]])
        scores = queries[0][row].float() @ latents.T + queries[1][row].float() @ ropes.T
        output[row] = (scores * scale).softmax(-1) @ latents
    return (output,)


@reference("npu_sparse_flash_attention", renamed=_LENGTHS)
def sparse_flash_attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    block_table,
    query_ends,
    key_lens,
    query_rope,
    key_rope,
    layout_query,
    layout_kv,
    sparse_mode,
    attention_mode,
    return_softmax_lse,
):
    paging = (query, key, query_ends, key_lens, block_table)
    _check_paging(*paging, (layout_query, layout_kv), sparse_mode)
    _check_attention(query, key, value, sparse_indices, attention_mode)
    require(not return_softmax_lse, "a paged cache gives no LSE", PARAMETERS)
    require(query.shape[2] == key.shape[3] == 512, "the head size must be 512", CONSTRAINTS)
    require(query_rope is not None and key_rope is not None, "MLA needs both ropes", PARAMETERS)
    require_shape((*query.shape[:2], 64), CONSTRAINTS, query_rope=query_rope)
    require_shape((*key.shape[:3], 64), CONSTRAINTS, key_rope=key_rope)
    require_dtype((query.dtype,), PARAMETERS, query_rope=query_rope, key_rope=key_rope)
    require_contiguous(PARAMETERS, query_rope=query_rope, key_rope=key_rope)

    def read(slots):
        return (part.flatten(0, 2)[slots].float() for part in (key, key_rope))

    queries = (query, query_rope)
    return lambda: _attend(queries, read, _rows(*paging, sparse_mode), sparse_indices, scale_value)


@reference("npu_kv_quant_sparse_flash_attention", renamed=_LENGTHS)
def kv_quant_sparse_flash_attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    key_quant_mode,
    value_quant_mode,
    block_table,
    query_ends,
    key_lens,
    layout_query,
    layout_kv,
    sparse_mode,
    attention_mode,
):
    paging = (query, key, query_ends, key_lens, block_table)
    _check_paging(*paging, (layout_query, layout_kv), sparse_mode, torch.int8)
    _check_attention(query, key, value, sparse_indices, attention_mode)
    require(key_quant_mode == value_quant_mode == BY_TILE, "both quant modes must be 2", PARAMETERS)
    require(query.shape[2] == 576, "the query's head size must be 576", PARAMETERS)
    require(key.shape[3] == prolog.PACKED, "a token of the cache must be 656 bytes", PARAMETERS)

    def read(slots):
        return prolog.unpack(key.flatten(0, 2)[slots], query.dtype)

    queries = query.split(prolog.LATENT, -1)
    return lambda: _attend(queries, read, _rows(*paging, sparse_mode), sparse_indices, scale_value)
