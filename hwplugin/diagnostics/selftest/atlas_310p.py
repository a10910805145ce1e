"""The items of a 310P. Each function imports torch_npu late."""

from collections.abc import Iterator, Mapping
from functools import partial
from types import MappingProxyType

import torch
from torch.nn import functional

from hwplugin.diagnostics.selftest import ascend, gaps, problems
from hwplugin.diagnostics.selftest.gaps import Check, Gap
from hwplugin.diagnostics.selftest.problems import (
    EXPERT_ROWS,
    EXPERT_WIDTH,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    PAGE,
    TOKENS,
    normal,
)

KEYS = (1, 129, 300)


def _attention(queries: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    """Only the attention operators can read the tiled cache, so its write is tested with them."""
    from hwplugin.backends.ascend.atlas_310p import operators

    operators.require_atb()
    table = torch.randperm(len(KEYS) * (max(KEYS) // PAGE + 1)).view(len(KEYS), -1).int()
    parts = (operators.new_cache(table.numel(), KV_HEADS * HEAD_DIM, device) for _ in range(2))
    caches = operators.Caches(*parts)
    query = normal(dtype, sum(queries), HEADS, HEAD_DIM)
    expected = []
    for own, blocks, length in zip(query.split(queries), table, KEYS, strict=True):
        key, value = normal(dtype, 2, length, KV_HEADS, HEAD_DIM)
        slots = (blocks[:, None] * PAGE + torch.arange(PAGE)).flatten()[:length].int()
        operators.write_cache(key.to(device), value.to(device), caches, slots.to(device))
        expected.append(problems.attention(own, key, value, causal=True)[0])
    counts = torch.tensor(queries).int() if max(queries) > 1 else None
    requests = operators.Requests(table.to(device), torch.tensor(KEYS).int().to(device), counts)
    actual = torch.empty_like(query, device=device)
    operators.attend(query.to(device), caches, requests, KV_HEADS, problems.SCALE, actual)
    yield gaps.relative("output", actual, torch.cat(expected), dtype)


def _rotary(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.atlas_310p import operators

    inputs = [normal(dtype, TOKENS, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS)]
    angles = torch.randn(TOKENS, HEAD_DIM // 2).repeat(1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    found = operators.rotate(*(part.to(device) for part in (*inputs, cos, sin)))
    for actual, x in zip(found, inputs, strict=True):
        first, second = x.float().chunk(2, -1)
        expected = x.float() * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]
        yield gaps.relative("output", actual, expected, dtype)


def _routing(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.atlas_310p import operators

    experts, choices = 16, 4
    x = normal(dtype, TOKENS, HIDDEN)
    chosen = torch.rand(TOKENS, experts).topk(choices).indices.int()
    rows, places, totals = operators.sort_by_expert(x.to(device), chosen.to(device), experts)
    ordered, order = chosen.flatten().sort(stable=True)
    yield gaps.absolute("totals", totals, ordered.bincount(minlength=experts).cumsum(0))
    yield gaps.absolute("places", places, order.argsort())
    yield gaps.absolute("rows", rows, x[order // choices])


def _linear(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.operators import int8

    x, weight = normal(dtype, TOKENS, HIDDEN), normal(dtype, EXPERT_WIDTH, HIDDEN) * HIDDEN**-0.5
    actual = functional.linear(x.to(device), int8.tiled(weight.to(device)))
    yield gaps.relative("output", actual, x.float() @ weight.float().T, dtype)


def _experts(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.atlas_310p import operators
    from hwplugin.backends.ascend.operators import int8

    def multiply(*parts: torch.Tensor) -> torch.Tensor:
        x, weight, bias, counts = parts
        return operators.grouped_linear(x, int8.tiled(weight.mT), bias, counts.cumsum(0))

    return problems.grouped_linear(multiply, device, dtype)


def _int8_linear(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.operators import int8, ops

    x, weight, scale = problems.int8_product(dtype, EXPERT_WIDTH)
    actual = ops.int8_linear(x.to(device), int8.tiled(weight.to(device)).T, scale.to(device))
    yield gaps.relative("output", actual, x.float() @ weight.float().T * scale, dtype)


def _int8_experts(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.atlas_310p import operators
    from hwplugin.backends.ascend.operators import int8

    x, weight, scale = problems.int8_product(dtype, len(EXPERT_ROWS), EXPERT_WIDTH)
    totals = torch.tensor(EXPERT_ROWS).cumsum(0)
    actual = operators.grouped_int8_linear(
        x.to(device), int8.tiled(weight.to(device)), scale.to(device), totals.to(device)
    )
    yield gaps.relative("output", actual, problems.by_expert(x, weight * scale[..., None]), dtype)


def _as_a_worker(check: Check, device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    """By default, this chip would compile a kernel of its own for each new shape."""
    torch.get_device_module(device).set_compile_mode(jit_compile=False)
    return check(device, dtype)


_AS_ON_AN_A2 = ("npu_rms_norm", "npu_add_rms_norm", "npu_swiglu", "npu_moe_token_unpermute")
_ITEMS: Mapping[str, Check] = MappingProxyType(
    {
        **{name: ascend.CHECKS[name] for name in (*_AS_ON_AN_A2, "torch_gqa")},
        "npu_apply_rotary_pos_emb": _rotary,
        "_npu_reshape_and_cache+_npu_paged_attention": partial(_attention, (1, 1, 1)),
        "_npu_reshape_and_cache+_npu_paged_attention_splitfuse_v2": partial(
            _attention, (1, 129, 40)
        ),
        "npu_moe_init_routing_v2": _routing,
        "npu_format_cast": _linear,
        "npu_format_cast+npu_grouped_matmul": _experts,
        "npu_format_cast+npu_dynamic_quant+npu_quant_matmul": _int8_linear,
        "npu_format_cast+npu_quant_grouped_matmul_dequant": _int8_experts,
    }
)
CHECKS: Mapping[str, Check] = MappingProxyType(
    {name: partial(_as_a_worker, check) for name, check in _ITEMS.items()}
)
