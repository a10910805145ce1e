"""An item for each torch_npu operator, called through `ops` as the backend calls it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwplugin import envs
from hwplugin.diagnostics.selftest import ascend_fused, gaps, kernels, problems
from hwplugin.diagnostics.selftest.gaps import Check, Gap
from hwplugin.diagnostics.selftest.problems import (
    HEAD_DIM,
    HIDDEN,
    INT8_PEAK,
    KEYS,
    PAGE,
    TOKENS,
    normal,
)
from hwplugin.errors import UnsupportedError
from hwplugin.kernels import paged_attention
from hwplugin.kernels.mla import cases as mla_cases
from hwplugin.kernels.mla.reference import mla_decode_reference
from hwplugin.kernels.shard import Shard
from hwplugin.kernels.sparse import cases as sparse_cases
from hwplugin.kernels.sparse import torch_ops as sparse_torch

EXPERTS, GROUPS, TOP_GROUPS, TOP_K = 256, 8, 4, 8
# Enough to spoil a result. An operator may weight an unused slot by 0, which NaN would survive.
UNUSED_SLOT = 8.0
INT8_TILE = 128
INT4_PEAK = 7
INT4_GROUPS = (HIDDEN, 128, 32)  # of ModelSlim, of GPTQ and AWQ, and of Kimi-K2.5
PATCHES = (196, 4, 64)  # of each image


def _npu(name: str, *arguments: Any) -> Any:
    """Calls `ops.name`, with its tensors copied to the NPU."""
    from hwplugin.backends.ascend.operators import ops  # imports torch_npu

    return getattr(ops, name)(*(x.to("npu") if isinstance(x, Tensor) else x for x in arguments))


def _halves(cache: Tensor, first_dim: int) -> list[Tensor]:
    return [x.contiguous() for x in cache.nan_to_num(UNUSED_SLOT).tensor_split([first_dim], -1)]


def _attend(call: Any, query_ends: Sequence[int], as_graphs_do: bool) -> Sequence[Tensor]:
    lengths = _npu("Lengths", query_ends, KEYS)
    if not as_graphs_do:
        return call(lengths)
    if not envs.ASCEND_GRAPHS.get():
        raise UnsupportedError("Graphs are turned off.", "")
    outputs = call.new_outputs()
    call.without_ownership().into(lengths, call.largest_workspace(lengths), outputs)
    return outputs


def _gqa(as_graphs_do: bool, device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    query, cache, table, expected = problems.paged_gqa(dtype)
    call = _npu("paged_gqa", query, *_halves(cache, HEAD_DIM), table, problems.SCALE)
    output, _ = _attend(call, problems.QUERY_ENDS, as_graphs_do)
    yield gaps.relative("output", output, expected, dtype)


def _vision(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    parts = [normal(dtype, sum(PATCHES), problems.HEADS, HEAD_DIM) for _ in range(3)]
    ends = list(itertools.accumulate(PATCHES))
    actual = _npu("attend_both_ways", *parts, _npu("Lengths", ends, ends), problems.SCALE)
    images = zip(*(part.split(PATCHES) for part in parts), strict=True)
    expected = [problems.attention(q, k, v, causal=False)[0] for q, k, v in images]
    yield gaps.relative("output", actual, torch.cat(expected), dtype)


def _interleaved_cache(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    """Beside linear layers, the keys' cache and the values' overlap. Both operators meet that."""
    from hwplugin.backends.ascend.attn import paging  # imports torch_npu

    length = PAGE + PAGE // 2
    query = normal(dtype, length, problems.HEADS, HEAD_DIM)
    key = normal(dtype, length, 1, HEAD_DIM)
    value = normal(dtype, length, 1, HEAD_DIM)
    memory = torch.zeros(2, 2 * PAGE, 2 * HEAD_DIM, dtype=dtype, device=device)
    caches = paging.interleave_cache(memory, 1, HEAD_DIM)
    slots = paging.interleaved_slots(torch.arange(length) + 2 * PAGE)
    _npu("write_cache", key, value, *caches, slots)
    table = paging.interleaved_table(torch.ones(1, 1, dtype=torch.int32), 2 * PAGE)
    call = _npu("paged_gqa", query, *caches, table, problems.SCALE)
    actual, _ = call(_npu("Lengths", [length], [length]))
    expected, _ = problems.attention(query, key, value, causal=True)
    yield gaps.relative("output", actual, expected, dtype)


def _mla_prefill(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    def attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        lengths = _npu("Lengths", *(list(itertools.accumulate(lens)) for lens in rest[:2]))
        return _npu("mla_prefill", query, key, value, lengths, *rest[2:])

    if dtype == torch.bfloat16:  # the backend converts float16 to it
        yield from problems.mla_prefill(attend, device, dtype)


def _mla_decode(
    wants_lse: bool, as_graphs_do: bool, device: torch.device, dtype: torch.dtype
) -> Iterator[Gap]:
    for heads in (problems.MLA_HEADS, kernels.ALL_MLA_HEADS):
        case = mla_cases.make_case(
            KEYS, dtype=dtype, cache_dtype=dtype, heads=heads, page_size=PAGE
        )
        inputs = (case.q_latent, case.q_rope, *_halves(case.cache, problems.LATENT))
        call = _npu("mla_decode", *inputs, case.block_table, case.scale, wants_lse)
        output, lse = _attend(call, range(1, len(KEYS) + 1), as_graphs_do)
        expected = mla_decode_reference(**case.arguments())
        found = gaps.of_attention((output.transpose(0, 1), lse.squeeze(-1)), expected, dtype)
        yield from found if wants_lse else [next(found)]


def _sparse_step(device: torch.device) -> tuple[Any, Any]:
    counts = [range(k - q + 1, k + 1) for q, k in zip(problems.QUERIES, KEYS, strict=True)]
    rows = sparse_cases.make_rows(counts, PAGE, Shard())
    ends, keys = (torch.tensor(x).int().to(device) for x in (problems.QUERY_ENDS, KEYS))
    return rows, _npu("PagedRequests", ends, keys, rows.block_table)


def _indexer(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    """Ties and roundings may swap tokens, so this compares the scores of those chosen."""
    rows, requests = _sparse_step(device)
    cache = normal(dtype, rows.block_table.numel() + 1, PAGE, HEAD_DIM)
    queries = normal(dtype, len(rows), problems.INDEX_HEADS, HEAD_DIM)
    weights, count = normal(dtype, *queries.shape[:2]).float(), problems.CHOSEN_TOKENS
    chosen = _npu("choose_tokens", queries, weights, cache, requests, count).cpu().long()
    scores = sparse_torch.index_scores(queries, weights, cache, rows)
    found = functional.pad(scores, (1, 0), value=-torch.inf).gather(1, chosen + 1)
    actual, best = (x.topk(count).values.nan_to_num(neginf=0) for x in (found, scores))
    yield gaps.relative("scores of the chosen tokens", actual, best, dtype)


def _sparse_case(rows: Any, dtype: torch.dtype) -> dict[str, Any]:
    shape = (problems.MLA_HEADS, problems.CHOSEN_TOKENS, PAGE)
    case = sparse_cases.attention_case(rows, dtype, "plain", *shape)
    case["cache"] = normal(dtype, *case["cache"].shape)
    # As the indexer leaves them: visible tokens in any order, and then the padding.
    is_visible = torch.arange(rows.most_keys) < rows.keys[:, None]
    is_chosen, positions = (torch.rand(is_visible.shape) + 1).mul(is_visible).topk(shape[1])
    case["positions"] = torch.where(is_chosen > 0, positions, -1).int()
    return case


def _sparse_mla(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    rows, requests = _sparse_step(device)
    case = _sparse_case(rows, dtype)
    inputs = (
        case["q_latent"],
        case["q_rope"],
        *_halves(case["cache"][:, :, None], problems.LATENT),
    )
    output = _npu("sparse_mla", *inputs, case["positions"], requests, case["scale"])
    yield gaps.relative("output", output, sparse_torch.attend(**case)[0], dtype)


def _sparse_mla_int8(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    """A cached token is its latent's values, its rope's bytes, and a scale for each tile."""
    rows, requests = _sparse_step(device)
    case = _sparse_case(rows, dtype)
    latents, ropes = case["cache"].tensor_split([problems.LATENT], -1)
    tiles = (*latents.shape[:2], problems.LATENT // INT8_TILE)
    values = torch.randint(-INT8_PEAK, INT8_PEAK, (*tiles, INT8_TILE), dtype=torch.int8)
    scales = torch.randint(-7, -5, tiles).exp2()
    latents.copy_((values * scales[..., None]).flatten(2))
    parts = (values.flatten(2), ropes.contiguous().view(torch.int8), scales.view(torch.int8))
    inputs = (torch.cat((case["q_latent"], case["q_rope"]), -1), torch.cat(parts, -1)[:, :, None])
    output = _npu("sparse_mla_int8", *inputs, case["positions"], requests, case["scale"])
    yield gaps.relative("output", output, sparse_torch.attend(**case)[0], dtype)


def _cache_write(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    slots = torch.randperm(2 * PAGE)[:TOKENS]
    slots[::5] = -1
    for heads, *dims in (
        (problems.KV_HEADS, HEAD_DIM, HEAD_DIM),
        (1, problems.LATENT, problems.ROPE),
    ):
        rows = [normal(dtype, TOKENS, heads, dim) for dim in dims]
        caches = [normal(dtype, 2, PAGE, heads, dim) for dim in dims]
        written = [cache.to(device) for cache in caches]
        _npu("write_cache", *rows, *written, slots)
        for own, cache, actual in zip(rows, caches, written, strict=True):
            cache.flatten(0, 1)[slots[slots >= 0]] = own[slots >= 0]
            yield gaps.absolute("cache", actual, cache)


def _norm(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    x, weight = normal(dtype, TOKENS, HIDDEN), normal(dtype, HIDDEN)
    actual = _npu("rms_norm", x, weight, problems.EPSILON)
    yield gaps.relative("output", actual, problems.rms_norm(x, weight), dtype)


def _add_norm(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    (x, residual), weight = normal(dtype, 2, TOKENS, HIDDEN), normal(dtype, HIDDEN)
    normed, total = _npu("add_rms_norm", x, residual, weight, problems.EPSILON)
    yield gaps.relative("sum", total, x.float() + residual, dtype)
    yield gaps.relative("output", normed, problems.rms_norm(x.float() + residual, weight), dtype)


def _swiglu(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    x = normal(dtype, TOKENS, problems.EXPERT_WIDTH)
    gate, up = x.float().chunk(2, -1)
    yield gaps.relative("output", _npu("swiglu", x), functional.silu(gate) * up, dtype)


def _rotary(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    for dim, in_halves in ((HEAD_DIM, True), (problems.ROPE, False)):
        x, angles = normal(dtype, TOKENS, problems.HEADS, dim), torch.randn(TOKENS, dim // 2)
        pair_axis, pairs = (-2, (2, -1)) if in_halves else (-1, (-1, 2))
        angles = torch.stack((angles, angles), pair_axis).flatten(-2)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        first, second = x.float().unflatten(-1, pairs).unbind(pair_axis)
        turned = torch.stack((-second, first), pair_axis).flatten(-2)
        expected = x.float() * cos[:, None] + turned * sin[:, None]
        yield gaps.relative("output", _npu("rotate", x, cos, sin, in_halves), expected, dtype)


def _gating(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    """As Qwen3 routes, and as DeepSeek-V3 does. Logits are float32, so that none tie."""
    logits, bias = torch.randn(TOKENS, EXPERTS), torch.randn(EXPERTS) / 10

    def by_expert(weights: Tensor, experts: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter(1, experts.cpu().long(), weights.cpu())

    actual = by_expert(*_npu("choose_experts", logits, None, TOP_K, 1, 1, False))
    yield gaps.relative("softmax weights", actual, by_expert(*logits.softmax(1).topk(TOP_K)), dtype)
    groups = (logits.sigmoid() + bias).unflatten(1, (GROUPS, -1))
    merits = groups.topk(2).values.sum(2, keepdim=True)
    is_dropped = merits < merits.topk(TOP_GROUPS, dim=1).values[:, -1:]
    experts = groups.masked_fill(is_dropped, -torch.inf).flatten(1).topk(TOP_K).indices
    expected = by_expert(functional.normalize(logits.sigmoid().gather(1, experts), p=1), experts)
    actual = by_expert(*_npu("choose_experts", logits, bias, TOP_K, GROUPS, TOP_GROUPS, True))
    yield gaps.relative("sigmoid weights", actual, expected, dtype)


def _routing(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    x, local = normal(dtype, TOKENS, HIDDEN), EXPERTS // GROUPS
    experts = torch.rand(TOKENS, 2 * local).topk(TOP_K).indices.clamp(max=local).int()
    rows, places, counts = (part.cpu() for part in _npu("sort_by_expert", x, experts, local))
    is_local = experts.flatten() < local
    ordered, order = experts.flatten()[is_local].sort(stable=True)
    yield gaps.absolute("counts", counts, ordered.bincount(minlength=local))
    yield gaps.absolute(
        "places",
        places,
        places.new_full([len(is_local)], -1).long().masked_scatter(is_local, order.argsort()),
    )
    yield gaps.absolute("rows", rows[: len(order)], x.repeat_interleave(TOP_K, 0)[is_local][order])


def _unpermute(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    rows, weights = normal(dtype, TOKENS * TOP_K, HIDDEN), torch.rand(TOKENS, TOP_K)
    places = torch.randperm(len(rows)).int()
    expected = (rows[places].view(TOKENS, TOP_K, -1) * weights[..., None]).sum(1)
    yield gaps.relative("output", _npu("sum_by_token", rows, places, weights), expected, dtype)


def _unpermute_unwritten(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    """A choice of another rank's expert has no row, and the unwritten rows may hold NaN."""
    rows, weights = normal(dtype, TOKENS * TOP_K, HIDDEN), torch.rand(TOKENS, TOP_K)
    places = torch.randperm(len(rows)).int()
    is_elsewhere = places < len(rows) // 2
    own_weights = weights.masked_fill(is_elsewhere.view_as(weights), 0)
    expected = (rows[places].view(TOKENS, TOP_K, -1) * own_weights[..., None]).sum(1)
    rows[: len(rows) // 2] = torch.nan
    actual = _npu("sum_own", rows, places.masked_fill(is_elsewhere, -1), weights)
    yield gaps.relative("output", actual, expected, dtype)


def _int8_linear(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    x, weight, scale = problems.int8_product(dtype, problems.EXPERT_WIDTH)
    actual = _npu("int8_linear", x, weight.T.contiguous(), scale)
    yield gaps.relative("output", actual, x.float() @ weight.float().T * scale, dtype)


def _int8_experts(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    counts = torch.tensor(problems.EXPERT_ROWS)
    x, weight, scale = problems.int8_product(dtype, len(counts), problems.EXPERT_WIDTH)
    scale = scale.to(_npu("grouped_scale_dtype", dtype))
    actual = _npu("grouped_linear", x, weight, None, counts, scale)
    expected = problems.by_expert(x, weight * scale.float()[..., None])
    yield gaps.relative("output", actual, expected, dtype)


def _weight_only_problem(
    dtype: torch.dtype, peak: int, groups: int, *shape: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Integers, scales and offsets as the operators take them, and the floats they stand for."""
    weight = torch.randint(-peak - 1, peak + 1, (*shape, HIDDEN), dtype=torch.int8)
    scale = ((torch.rand(*shape, groups) + 1) / (peak * HEAD_DIM)).to(dtype)
    offset = torch.randint(-peak, peak, scale.shape).to(dtype)
    shifted = weight.unflatten(-1, (groups, -1)) + offset.float()[..., None]
    floats = (shifted * scale.float()[..., None]).flatten(-2)
    if peak == INT4_PEAK:
        weight = _npu("int4_words", weight[..., 1::2, :] << 4 | weight[..., ::2, :] & 0xF)
    return weight, scale.mT.squeeze(-2).contiguous(), offset.mT.squeeze(-2).contiguous(), floats


def _group_counts(peak: int) -> list[int]:
    return [HIDDEN // size for size in (INT4_GROUPS if peak == INT4_PEAK else (HIDDEN,))]


def _weight_only_linear(peak: int, device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    x = normal(dtype, TOKENS, HIDDEN)
    for groups in _group_counts(peak):
        *parts, floats = _weight_only_problem(dtype, peak, groups, problems.EXPERT_WIDTH)
        actual = _npu("weight_only_linear", x, *parts)
        yield gaps.relative("output", actual, x.float() @ floats.T, dtype)


def _weight_only_experts(peak: int, device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    x, counts = normal(dtype, TOKENS, HIDDEN), torch.tensor(problems.EXPERT_ROWS)
    shape = (len(counts), problems.EXPERT_WIDTH)
    for groups in _group_counts(peak):
        *parts, floats = _weight_only_problem(dtype, peak, groups, *shape)
        actual = _npu("weight_only_grouped_linear", x, *parts, counts)
        yield gaps.relative("output", actual, problems.by_expert(x, floats), dtype)


# All that a 950 runs.
OF_FLOATS: Mapping[str, Check] = MappingProxyType(
    {
        "npu_rms_norm": _norm,
        "npu_add_rms_norm": _add_norm,
        "npu_swiglu": _swiglu,
        "npu_rotary_mul": _rotary,
        "npu_scatter_pa_kv_cache": _cache_write,
        "npu_fused_infer_attention_score:gqa": partial(_gqa, False),
        "npu_fused_infer_attention_score:mla": _mla_prefill,
        "npu_fused_infer_attention_score:vision": _vision,
        "npu_fused_infer_attention_score:interleaved": _interleaved_cache,
        "npu_fused_infer_attention_score:graph": partial(_gqa, True),
        "npu_fused_infer_attention_score_v2:mla": partial(_mla_decode, False, False),
        "npu_fused_infer_attention_score_v2:lse": partial(_mla_decode, True, False),
        "npu_fused_infer_attention_score_v2:graph": partial(_mla_decode, False, True),
        "npu_lightning_indexer": _indexer,
        "npu_sparse_flash_attention": _sparse_mla,
        "npu_moe_gating_top_k": _gating,
        "npu_moe_init_routing_v2": _routing,
        "npu_grouped_matmul:plain": partial(
            problems.grouped_linear, partial(_npu, "grouped_linear")
        ),
        "npu_moe_token_unpermute": _unpermute,
        "npu_moe_token_unpermute:unwritten": _unpermute_unwritten,
        **ascend_fused.OF_FLOATS,
        # What serves the shapes that the operators do not take.
        "torch_gqa": partial(kernels.gqa, paged_attention.attend_many_queries),
        **kernels.TORCH_MLA,
        "torch_sparse_mla": partial(kernels.sparse_mla, sparse_torch.attend, "plain"),
    }
)
CHECKS: Mapping[str, Check] = MappingProxyType(
    {
        **OF_FLOATS,
        "npu_dynamic_quant+npu_quant_matmul": _int8_linear,
        "npu_dynamic_quant+npu_grouped_matmul": _int8_experts,
        "npu_weight_quant_batchmatmul:int8": partial(_weight_only_linear, INT8_PEAK),
        "npu_weight_quant_batchmatmul:int4": partial(_weight_only_linear, INT4_PEAK),
        "npu_grouped_matmul:int8-weights": partial(_weight_only_experts, INT8_PEAK),
        "npu_grouped_matmul:int4-weights": partial(_weight_only_experts, INT4_PEAK),
        "npu_kv_quant_sparse_flash_attention": _sparse_mla_int8,
        **ascend_fused.OF_INTEGERS,
    }
)
