"""The attention operator on head sizes that Huawei's page does not promise."""

import torch
from torch import Tensor
from torch.nn import Module, functional

from hwplugin import envs
from hwplugin.backends.ascend.attn.gqa import AscendAttentionImpl
from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.speedups import trial

KEYS = contracts.BLOCK_SIZE + trial.TOKENS


def adopt(modules: list[Module], like: Tensor) -> None:
    impls = [getattr(module, "impl", None) for module in modules]
    doubtful = [x for x in impls if isinstance(x, AscendAttentionImpl) and x.has_other_heads]
    shapes = {(x.num_heads, x.num_kv_heads, x.head_size) for x in doubtful}

    def largest_gap() -> float | None:
        gaps = (_gap(like, *shape, queries) for shape in shapes for queries in (1, trial.TOKENS))
        return max(gaps, default=None)

    if not trial.passes(envs.ASCEND_OTHER_HEADS, "fused attention on this head size", largest_gap):
        for impl in doubtful:
            impl.needs_tiles = True


def _gap(like: Tensor, heads: int, kv_heads: int, dim: int, queries: int) -> float:
    """The operator has one kernel for decode, and another for prompts."""
    keys, values = trial.normal(like, 2, 2, contracts.BLOCK_SIZE, kv_heads, dim)
    query = trial.normal(like, queries, heads, dim).flip(2)
    table = torch.arange(2, dtype=torch.int32, device=like.device)[None]
    found, _ = ops.paged_gqa(query, keys, values, table, dim**-0.5)(ops.Lengths([queries], [KEYS]))

    parts = (query, keys.flatten(0, 1)[:KEYS], values.flatten(0, 1)[:KEYS])
    is_seen = torch.ones(queries, KEYS, dtype=torch.bool).tril(KEYS - queries)
    query, keys, values = (part.cpu().float().transpose(0, 1) for part in parts)
    expected = functional.scaled_dot_product_attention(
        query, keys, values, is_seen, enable_gqa=True
    )
    return trial.gap([found], [expected.transpose(0, 1)])
