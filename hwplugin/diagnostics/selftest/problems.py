"""Problems at the shapes of real models, with their answers in float32 on the CPU."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from hwplugin.diagnostics.selftest import gaps
from hwplugin.kernels.mla import cases as mla_cases

# DeepSeek-V3.2 on one of eight devices, and Llama 3 8B for grouped queries.
HIDDEN, EXPERT_WIDTH, MLA_HEADS, LATENT, ROPE, HEAD_DIM = 7168, 512, 16, 512, 64, 128
INDEX_HEADS, CHOSEN_TOKENS = 64, 2048
HEADS, KV_HEADS = 32, 8
TOKENS, PAGE, EPSILON = 37, 128, 1e-6
# One step of five requests: three decodes, a whole prompt, and a prompt's last chunk.
QUERIES, KEYS = (1, 1, 1, 150, 40), (1, 129, 2500, 150, 700)
QUERY_ENDS = tuple(itertools.accumulate(QUERIES))
EXPERT_ROWS = (5, 0, 31, 1)
INT8_PEAK = 127
SCALE = mla_cases.SCORE_DEVIATION * HEAD_DIM**-0.5


def normal(dtype: torch.dtype, *size: int) -> Tensor:
    return torch.randn(size).to(dtype)


def attention(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """One request, all as [tokens, heads, dim]. The LSE is [tokens, heads]."""
    key, value = (
        x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)
    )
    scores = torch.einsum("qhd,khd->qhk", query.float(), key) * SCALE
    if causal:
        is_later = torch.arange(len(key)) > torch.arange(len(key))[-len(query) :, None, None]
        scores = scores.masked_fill(is_later, -torch.inf)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1)


def paged_gqa(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries, a cache of keys beside values with NaN where unused, its table, and the answer."""
    shape = {"page_size": PAGE, "latent_dim": KV_HEADS * 2 * HEAD_DIM, "rope_dim": 0}
    case = mla_cases.make_case(KEYS, dtype=dtype, cache_dtype=dtype, heads=1, **shape)
    cache = case.cache.unflatten(2, (KV_HEADS, -1))
    query, outputs = normal(dtype, sum(QUERIES), HEADS, HEAD_DIM), []
    for own, pages, keys in zip(query.split(QUERIES), case.block_table, KEYS, strict=True):
        key, value = cache[pages].flatten(0, 1)[:keys].chunk(2, -1)
        outputs.append(attention(own, key, value, causal=True)[0])
    return query, cache, case.block_table, torch.cat(outputs)


def mla_prefill(
    attend: Callable[..., tuple[Tensor, Tensor]], device: torch.device, dtype: torch.dtype
) -> Iterator[gaps.Gap]:
    """New tokens, and then earlier context. `attend` is called as `packed_attention` is."""
    for keys, causal in ((QUERIES, True), (KEYS, False)):
        query, key = (normal(dtype, sum(n), MLA_HEADS, HEAD_DIM + ROPE) for n in (QUERIES, keys))
        value = normal(dtype, sum(keys), MLA_HEADS, HEAD_DIM)
        requests = zip(query.split(QUERIES), key.split(keys), value.split(keys), strict=True)
        expected = joined([attention(*request, causal) for request in requests])
        inputs = (x.to(device) for x in (query, key, value))
        output, lse = attend(*inputs, QUERIES, keys, SCALE, causal)
        yield from gaps.of_attention((output, lse.T), expected, dtype)


def grouped_linear(
    multiply: Callable[..., Tensor], device: torch.device, dtype: torch.dtype
) -> Iterator[gaps.Gap]:
    x, bias = normal(dtype, TOKENS, HIDDEN), normal(dtype, len(EXPERT_ROWS), EXPERT_WIDTH)
    weight = normal(dtype, *bias.shape, HIDDEN) * HIDDEN**-0.5
    counts = torch.tensor(EXPERT_ROWS)
    actual = multiply(*(part.to(device) for part in (x, weight, bias, counts)))
    expected = by_expert(x, weight) + bias.repeat_interleave(counts, 0)
    yield gaps.relative("output", actual, expected, dtype)


def int8_product(dtype: torch.dtype, *shape: int) -> tuple[Tensor, Tensor, Tensor]:
    """Activations that quantise with no loss, int8 weights, and the weights' scales."""
    x = torch.randint(-INT8_PEAK, INT8_PEAK, (TOKENS, HIDDEN))
    x[:, 0] = INT8_PEAK
    x = x * torch.randint(-8, -4, (TOKENS, 1)).exp2()
    weight = torch.randint(-INT8_PEAK, INT8_PEAK, (*shape, HIDDEN), dtype=torch.int8)
    return x.to(dtype), weight, (torch.rand(shape) + 1) / HIDDEN


def by_expert(x: Tensor, weights: Tensor) -> Tensor:
    pairs = zip(x.split(EXPERT_ROWS), weights, strict=True)
    return torch.cat([rows.float() @ weight.float().T for rows, weight in pairs])


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x.float() * (x.float().square().mean(-1, keepdim=True) + EPSILON).rsqrt() * weight


def joined(requests: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*requests, strict=True)]
