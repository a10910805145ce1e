"""Items for the operators of Ascend's faster paths. Each function imports torch_npu late."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn import functional

from hwplugin.diagnostics.selftest import gaps, problems
from hwplugin.diagnostics.selftest.gaps import Check, Gap
from hwplugin.diagnostics.selftest.problems import (
    EPSILON,
    HEAD_DIM,
    HIDDEN,
    LATENT,
    MLA_HEADS,
    PAGE,
    ROPE,
    TOKENS,
    normal,
)

QUERY_RANK = 1536


def _angles(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    angles = torch.randn(TOKENS, ROPE // 2).repeat(1, 2)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [tokens, heads, 64], in pairs. The result has the even values and then the odd."""
    even, odd = x.float()[..., ::2], x.float()[..., 1::2]
    return torch.cat((even, odd), -1) * cos[:, None] + torch.cat((-odd, even), -1) * sin[:, None]


def _slots() -> Tensor:
    slots = torch.randperm(2 * PAGE)[:TOKENS]
    slots[::5] = -1
    return slots


def _empty_caches(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """One of the operators wants a block for each token."""
    return tuple(torch.zeros(TOKENS, PAGE, 1, x, dtype=dtype).to(device) for x in (LATENT, ROPE))


def _keys(keys: Tensor, norm: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    latents, ropes = keys.tensor_split([LATENT], 1)
    return problems.rms_norm(latents, norm), _rotated(ropes[:, None], cos, sin)[:, 0]


def _cache_gaps(
    caches: tuple[Tensor, ...], slots: Tensor, keys: tuple[Tensor, ...], dtype: torch.dtype
) -> Iterator[Gap]:
    """Over the whole cache, so that a write for a slot of -1 shows wherever it lands."""
    for cache, rows in zip(caches, keys, strict=True):
        expected = torch.zeros(TOKENS * PAGE, rows.shape[1])
        expected[slots[slots >= 0]] = rows[slots >= 0]
        yield gaps.relative("cache", cache.flatten(0, 2), expected, dtype)


def _query_rope(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.operators import latent

    x, angles = normal(dtype, TOKENS, MLA_HEADS, ROPE), _angles(dtype)
    actual = latent.rotate_queries(x.to(device), latent.Angles(*(a.to(device) for a in angles)))
    yield gaps.relative("output", actual, _rotated(x, *angles), dtype)


def _cache_write(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.operators import latent

    keys, norm = normal(dtype, TOKENS, LATENT + ROPE), normal(dtype, LATENT)
    angles, slots, caches = _angles(dtype), _slots(), _empty_caches(device, dtype)
    actual = latent.cache_keys(
        keys.to(device),
        latent.Norm(norm.to(device), EPSILON),
        latent.Angles(*(part.to(device) for part in angles)),
        caches,
        slots.to(device),
    )
    expected, is_real = _keys(keys, norm, *angles), slots >= 0
    for found, rows in zip(actual, expected, strict=True):
        yield gaps.relative("output", found.cpu()[is_real], rows[is_real], dtype)
    yield from _cache_gaps(caches, slots, expected, dtype)


def _weight(dtype: torch.dtype, *shape: int) -> Tensor:
    return normal(dtype, *shape) * shape[-2] ** -0.5


def _prolog(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.operators import int8, latent

    if dtype != torch.bfloat16:  # the only type that it takes
        return
    x, angles, slots = normal(dtype, TOKENS, HIDDEN), _angles(dtype), _slots()
    down, key_down = _weight(dtype, HIDDEN, QUERY_RANK), _weight(dtype, HIDDEN, LATENT + ROPE)
    up = _weight(dtype, QUERY_RANK, MLA_HEADS * (HEAD_DIM + ROPE))
    absorption = _weight(dtype, MLA_HEADS, HEAD_DIM, LATENT)
    query_norm, key_norm = normal(dtype, QUERY_RANK), normal(dtype, LATENT)
    prolog = latent.Prolog(
        query_down=latent.Projection(int8.tiled(down.to(device)), None),
        query_norm=latent.Norm(query_norm.to(device), EPSILON),
        query_up=latent.Projection(int8.tiled(up.to(device)), None),
        absorption=absorption.to(device),
        key_down=latent.Projection(int8.tiled(key_down.to(device)), None),
        key_norm=latent.Norm(key_norm.to(device), EPSILON),
        unclipped=torch.ones(1).to(device),
    )
    caches, tables = _empty_caches(device, dtype), latent.Angles(*(a.to(device) for a in angles))
    actual = prolog(x.to(device), tables, caches, slots.to(device), wants_low_rank=False)

    low_rank = problems.rms_norm(x.float() @ down.float(), query_norm)
    nope, rope = (low_rank @ up.float()).view(TOKENS, MLA_HEADS, -1).tensor_split([HEAD_DIM], 2)
    absorbed = torch.einsum("thd,hdl->thl", nope, absorption.float())
    yield gaps.relative("absorbed queries", actual.latent, absorbed, dtype)
    yield gaps.relative("queries' rope", actual.rope, _rotated(rope, *angles), dtype)
    keys = _keys(x.float() @ key_down.float(), key_norm, *angles)
    yield from _cache_gaps(caches, slots, keys, dtype)


def _values(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    """Attention's output comes by token from one operator, and by head from another."""
    from hwplugin.backends.ascend.operators import latent

    by_head = normal(dtype, MLA_HEADS, TOKENS, LATENT)
    weight = _weight(dtype, MLA_HEADS, LATENT, HEAD_DIM)
    expected = (by_head.float() @ weight.float()).transpose(0, 1).flatten(1)
    attended = by_head.to(device).transpose(0, 1)
    for layout in (attended, attended.contiguous()):
        actual = latent.project_values(layout, weight.to(device))
        yield gaps.relative("output", actual, expected, dtype)


def _int8_gap(actual: tuple[Tensor, Tensor], expected: Tensor) -> Gap:
    """int8 is about as coarse as bfloat16."""
    values, scales = (part.cpu()[: len(expected)] for part in actual)
    return gaps.relative("output", values * scales[:, None], expected, torch.bfloat16)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return functional.silu(gate) * up


def _int8_swiglu(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.operators import int8

    x = normal(dtype, TOKENS, problems.EXPERT_WIDTH)
    yield _int8_gap(int8.swiglu(x.to(device)), _swiglu(x))


def _int8_grouped_swiglu(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.operators import int8

    counts = torch.tensor(problems.EXPERT_ROWS)
    x, weight, scale = problems.int8_product(dtype, len(counts), problems.EXPERT_WIDTH)
    token_scales = x[:, 0] / problems.INT8_PEAK
    values = (x / token_scales[:, None]).round().to(torch.int8)
    actual = int8.grouped_swiglu(
        int8.Quantised(values.to(device), token_scales.float().to(device)),
        int8.tiled(weight.to(device).mT),
        scale.to(device),
        counts.to(device),
    )
    yield _int8_gap(actual, _swiglu(problems.by_expert(x, weight * scale[..., None])))


def _int8_routing(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.ascend.operators import int8, ops

    experts, own = 16, range(4, 12)
    x, chosen = normal(dtype, TOKENS, HIDDEN), torch.rand(TOKENS, experts).topk(2).indices.int()
    rows, _, _ = ops.sort_own(x.to(device), chosen.to(device), own, experts, as_int8=True)
    assert isinstance(rows, int8.Quantised)
    ordered, order = chosen.flatten().sort(stable=True)
    tokens = order[(ordered >= own.start) & (ordered < own.stop)] // chosen.shape[1]
    yield _int8_gap(rows, x[tokens])


OF_FLOATS: Mapping[str, Check] = MappingProxyType(
    {
        "npu_interleave_rope": _query_rope,
        "npu_kv_rmsnorm_rope_cache": _cache_write,
        "npu_format_cast+npu_mla_prolog_v3": _prolog,
        "npu_transpose_batchmatmul": _values,
    }
)
OF_INTEGERS: Mapping[str, Check] = MappingProxyType(
    {
        "npu_dequant_swiglu_quant": _int8_swiglu,
        "npu_format_cast+npu_grouped_matmul_swiglu_quant_v2": _int8_grouped_swiglu,
        "npu_moe_init_routing_v2:int8": _int8_routing,
    }
)
