"""FlashInfer's sparse MLA for sm120, whose Python cannot run without the planner in its C++."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    aligned,
    dense_rows,
    exactly,
    require,
    shaped,
    typed,
)

KEY, VALUE = 576, 512
PACKED_BYTES = 656
MOST_HEADS = 128


def sparse_mla_sm120(q, cache, indices, output, lengths, lse):
    exactly(torch.bfloat16, (ANY, ANY, KEY), q=q)
    tokens, heads, _ = q.shape
    require(tokens and heads <= MOST_HEADS, f"no kernel has {tokens} tokens of {heads} heads")
    exactly(torch.bfloat16, (tokens, heads, VALUE), output=output)
    typed(torch.uint8, cache=cache)
    require(cache.shape[-1] >= PACKED_BYTES, "the cache must be packed")
    typed(torch.int32, indices=indices)
    shaped((tokens, ANY), indices=indices.squeeze(1))
    dense_rows(cache=cache, indices=indices, lse=lse)
    aligned(q=q, cache=cache, output=output)
    exactly(torch.int32, (tokens,), lengths=lengths)
    typed(torch.float32, lse=lse)
    return q.new_empty(tokens, heads, dtype=torch.float32) if lse is None else lse
