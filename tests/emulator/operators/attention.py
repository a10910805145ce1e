"""The values of npu_fused_infer_attention_score and its v2."""

import functools
import inspect
import math

import torch

from tests.emulator.operators import attention_rules
from tests.emulator.operators.attention_rules import (
    BAND,
    MASK_SIZE,
    PAGED,
    PARAMETERS,
    UNMASKED,
    Call,
)
from tests.emulator.operators.registry import reference
from tests.emulator.operators.rules import (
    require,
    require_contiguous,
    require_dtype,
    require_shape,
    same_bytes,
)

RETURNS = "page, Returns"
_V2_NAMES = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "return_softmax_lse": "softmax_lse_flag",
}
# Bounds the memory that the scores of a long prompt take.
ROWS_AT_ONCE = 256


def _both_versions(pattern):
    def register(function):
        def take_call(**arguments):
            return function(Call(**arguments))

        take_call.__signature__ = inspect.signature(Call)
        reference(pattern.format(""), fixed={"version": 1}, writes=("out",))(take_call)
        v2 = {"renamed": _V2_NAMES, "fixed": {"version": 2}, "writes": ("out",)}
        reference(pattern.format("_v2"), **v2)(take_call)
        return function

    return register


def _workspace_bytes(call):
    """Invented, as CANN does not document it. It grows with the query, to expose a reused one."""
    return 4096 + 4 * call.query.numel()


@_both_versions("_npu_fused_infer_attention_score{}_get_max_workspace")
def max_workspace(call):
    attention_rules.check(call)
    return _workspace_bytes(call)


@_both_versions("npu_fused_infer_attention_score{}")
def attention(call):
    queries, keys = attention_rules.check(call)
    output, lse = call.out or (None, None)
    if output is not None:
        _check_outputs(call, output, lse)

    def kernel():
        if call.atten_mask is not None:
            causal = same_bytes(call.atten_mask, _mask())
            require(causal, "the mask must be 1 above its diagonal, else 0", PARAMETERS)
        results = _in_output_layout(call, *_attend_all(call, queries, keys))
        if output is None:
            return results
        output.copy_(results[0])
        if call.softmax_lse_flag:
            lse.copy_(results[1])
        if call.workspace is not None:
            call.workspace.view(torch.uint8).fill_(0xFF)
        return None

    return kernel


@functools.cache
def _mask():
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8).triu(1)


def _check_outputs(call, output, lse):
    rows = _by_token(call, call.query).shape[:2]
    blanks = (torch.empty(*rows, size) for size in (call.head_size(call.value), 1))
    expected_output, expected_lse = _in_output_layout(call, *blanks)
    require_shape(expected_output.shape, RETURNS, attention_out=output)
    require_dtype((call.query.dtype,), RETURNS, attention_out=output)
    require_contiguous(RETURNS, attention_out=output, softmax_lse=lse)
    if call.softmax_lse_flag:
        require_shape(expected_lse.shape, RETURNS, softmax_lse=lse)
        require_dtype((torch.float32,), RETURNS, softmax_lse=lse)
    if call.workspace is not None:
        enough = call.workspace.nbytes >= _workspace_bytes(call)
        require(enough, "the workspace was sized for a smaller query", "get_max_workspace")


def _by_token(call, query):
    return query if call.packed else query.transpose(1, 2).flatten(0, 1)


def _in_output_layout(call, output, lse):
    """Both come as (tokens, heads, size)."""
    if not call.packed:
        batch, _, tokens, _ = call.query.shape
        output, lse = (part.unflatten(0, (batch, tokens)).transpose(1, 2) for part in (output, lse))
    if call.input_layout in ("TND_NTD", "BNSD_NBSD"):
        output = output.transpose(0, 1)
    return output, lse if call.softmax_lse_flag else None


def _context(call, tensor, request, start, length):
    """One request's keys or values, as (tokens, heads, size)."""
    if not call.paged:
        return tensor[start : start + length].float()
    blocks = call.block_table[request, : math.ceil(length / call.block_size)].long()
    valid = (blocks >= 0) & (blocks < len(tensor))
    require(valid.all(), "block_table points outside the cache", PAGED)
    pages = tensor[blocks]
    pages = pages.unflatten(2, (call.kv_heads, -1)) if pages.dim() == 3 else pages.transpose(1, 2)
    return pages.flatten(0, 1)[:length].float()


def _attend_all(call, queries, keys):
    query = call.query
    if call.query_rope is not None:
        query = torch.cat((query, call.query_rope), -1)
    query = _by_token(call, query).float()
    # A row that sees no key gives zeros (General constraints), and inf marks its LSE as invalid
    # (aclnnFusedInferAttentionScoreV4, softmaxLse).
    output = torch.zeros(*query.shape[:2], call.head_size(call.value))
    lse = torch.full((*query.shape[:2], 1), math.inf)
    first_row = first_key = 0
    for request, (rows, length) in enumerate(zip(queries, keys, strict=True)):
        if rows and length:
            place = (request, first_key, length)
            key, value = _context(call, call.key, *place), _context(call, call.value, *place)
            if call.key_rope is not None:
                key = torch.cat((key, _context(call, call.key_rope, *place)), -1)
            for start in range(0, rows, ROWS_AT_ONCE):
                stop = min(rows, start + ROWS_AT_ONCE)
                # Both masked modes align the last query with the last key.
                hidden = _hidden(call, torch.arange(start, stop) + length - rows, length)
                span = slice(first_row + start, first_row + stop)
                output[span], lse[span] = attend(query[span] * call.scale, key, value, hidden)
        first_row += rows
        first_key += length
    return output, lse


def _hidden(call, positions, length):
    ahead = torch.arange(length) - positions[:, None]
    if call.sparse_mode == UNMASKED:
        return torch.zeros_like(ahead, dtype=torch.bool)
    if call.sparse_mode == BAND:
        return (ahead > call.next_tokens) | (-ahead > call.pre_tokens)
    return ahead > 0


def attend(query, key, value, hidden):
    scores = torch.einsum("qhgd,khd->qhgk", query.unflatten(1, (key.shape[1], -1)), key)
    scores.masked_fill_(hidden[:, None, None], -math.inf)
    # Keys that no row sees are not read: behind a window, their blocks may have been freed.
    seen = ~hidden.all(0)
    output = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1)[..., seen], value[seen])
    blind = hidden.all(1)[:, None, None]
    lse = scores.logsumexp(-1, keepdim=True)
    return output.flatten(1, 2).masked_fill(blind, 0), lse.flatten(1, 2).masked_fill(
        blind, math.inf
    )
