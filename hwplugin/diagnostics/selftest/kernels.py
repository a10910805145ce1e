"""The items for our own kernels: in torch, in C and in Triton. All take any device."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, get_args

import torch

from hwplugin.diagnostics.selftest import gaps, problems
from hwplugin.diagnostics.selftest.gaps import Check, Gap
from hwplugin.diagnostics.selftest.problems import HIDDEN, KEYS, PAGE, TOKENS, normal
from hwplugin.errors import UnsupportedError
from hwplugin.kernels import host_decode, paged_attention
from hwplugin.kernels.dcp import cases as dcp_cases
from hwplugin.kernels.mla import cases as mla_cases
from hwplugin.kernels.mla.reference import mla_decode_reference
from hwplugin.kernels.mla.shapes import CacheFormat
from hwplugin.kernels.shard import Shard
from hwplugin.kernels.sparse import cases as sparse_cases
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.inputs_check import LayerShape, compare_inputs, input_case

# Triton's interpreter would take minutes over real lengths.
INTERPRETED_KEYS, INTERPRETED_CHOICE = (1, 0, 150), 32
ALL_MLA_HEADS, DRAFT_QUERIES = 128, 3
SHARD = Shard(rank=1, ranks=2)


def gqa(decode: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    query, cache, table, expected = problems.paged_gqa(dtype)
    lengths, output = torch.tensor(KEYS).to(device), torch.empty_like(query, device=device)
    starts = (0, *problems.QUERY_ENDS)
    tiles = paged_attention.plan_tiles(starts, KEYS, lengths, table.to(device), PAGE, dtype)
    rows = cache.flatten(0, 1).to(device)
    paged_attention.paged_attention(
        query.to(device), rows, tiles, problems.SCALE, output, decode=decode
    )
    yield gaps.relative("output", output, expected, dtype)


def torch_mla(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    case = mla_cases.make_case(KEYS, dtype=dtype, cache_dtype=dtype, heads=ALL_MLA_HEADS)
    lengths, table = case.seq_lens.to(device), case.block_table.to(device)
    starts, page = range(len(KEYS) + 1), case.cache.shape[1]
    tiles = paged_attention.plan_tiles(starts, KEYS, lengths, table, page, torch.float32)
    query, rows = torch.cat((case.q_latent, case.q_rope), -1), case.cache.flatten(0, 1)
    actual = paged_attention.paged_mla_decode(
        query.to(device), rows.to(device), tiles, case.scale, problems.LATENT
    )
    yield from gaps.of_attention(actual, mla_decode_reference(**case.arguments()), dtype)


def sparse_mla(
    attend: Callable[..., Any], cache_format: Any, device: torch.device, dtype: torch.dtype
) -> Iterator[Gap]:
    keys, count = _lengths(device)
    rows = sparse_cases.make_rows([[n] for n in keys], PAGE, SHARD)
    case = sparse_cases.attention_case(rows, dtype, cache_format, problems.MLA_HEADS, count, PAGE)
    actual = attend(**sparse_cases.moved(case, device))
    yield from gaps.of_attention(actual, sparse_torch.attend(**case), dtype)


def _lengths(device: torch.device) -> tuple[tuple[int, ...], int]:
    if device.type == "cpu":
        return INTERPRETED_KEYS, INTERPRETED_CHOICE
    return (0, *KEYS), problems.CHOSEN_TOKENS


def _require_tensor_cores(device: torch.device) -> None:
    from hwplugin.kernels.mla.decode import MIN_CAPABILITY

    if device.type == "cuda" and torch.cuda.get_device_capability(device) < divmod(
        MIN_CAPABILITY, 10
    ):
        raise UnsupportedError(f"Cards before sm{MIN_CAPABILITY} use vLLM's kernel.", "")


def _triton_mla(is_fp8: bool, device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.kernels.mla.decode import mla_decode

    _require_tensor_cores(device)
    stored = sparse_torch.E4M3 if is_fp8 else dtype
    shapes = [(problems.MLA_HEADS, DRAFT_QUERIES), (problems.MLA_HEADS, 1), (ALL_MLA_HEADS, 1)]
    for heads, queries in shapes[:1] if device.type == "cpu" else shapes:
        case = mla_cases.make_case(
            _lengths(device)[0], dtype=dtype, cache_dtype=stored, heads=heads, query_len=queries
        )
        actual = mla_decode(**case.arguments(device))
        yield from gaps.of_attention(actual, mla_decode_reference(**case.arguments()), dtype)


def _triton_sparse_mla(cache: str, device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.kernels.sparse import triton_ops as sparse_triton

    _require_tensor_cores(device)
    return sparse_mla(sparse_triton.attend, cache, device, dtype)


def _triton_indexer(is_fp8: bool, device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.kernels.sparse import check as sparse_check

    _require_tensor_cores(device)
    count, shape = _lengths(device)[1], (problems.INDEX_HEADS, problems.HEAD_DIM)
    for rows in sparse_check.decode_and_prefill_rows(count, PAGE, SHARD):
        case = sparse_cases.index_case(rows, dtype, *shape, PAGE, is_fp8)
        mismatch = sparse_check.compare_choices(*case, count, device)
        yield Gap(mismatch or "choice of tokens", float(bool(mismatch)), 0)


def _triton_sparse_inputs(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.kernels.sparse import inputs_triton as sparse_inputs_triton

    _require_tensor_cores(device)
    for cache_format in get_args(CacheFormat):
        case = input_case(LayerShape(), dtype, cache_format, PAGE, quantised_index=True)
        mismatch = compare_inputs(sparse_inputs_triton, case, device)
        yield Gap(mismatch or "norms, ropes and cache writes", float(bool(mismatch)), 0)


def _triton_dcp(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.kernels.dcp import triton_ops as dcp_triton

    world = 2 if device.type == "cpu" else 8
    shape = (TOKENS, world * problems.MLA_HEADS, problems.LATENT)
    case = dcp_cases.make_case(world, *shape, dtype, device)
    actual, expected = dcp_cases.merge_alone(dcp_triton, case, 1), case.merged.chunk(world, 1)[1]
    yield gaps.absolute("output", actual, expected, dcp_cases.allowed_error(dtype))


def _packed_linear(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.host import linear

    if not linear.can_pack(torch.float32):
        raise UnsupportedError("This torch has no oneDNN.", "")
    if not linear.can_pack(dtype):
        return  # this CPU serves that type with torch's plain matmul
    layer: Any = torch.nn.Linear(HIDDEN, problems.EXPERT_WIDTH, dtype=dtype)
    x = normal(dtype, TOKENS, HIDDEN)
    expected = x.float() @ layer.weight.float().T + layer.bias
    linear.pack(layer)
    yield gaps.relative("output", layer.quant_method.apply(layer, x, layer.bias), expected, dtype)


def _host_experts(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.host.moe import HostMoEMethod

    return problems.grouped_linear(HostMoEMethod.grouped_linear, device, dtype)


def _host_norm(device: torch.device, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.backends.host import norm

    x, weight = normal(dtype, TOKENS, HIDDEN), normal(dtype, HIDDEN)
    actual = norm.rms_norm(x, weight, problems.EPSILON)
    yield gaps.relative("output", actual, problems.rms_norm(x, weight), dtype)


TORCH_MLA: Mapping[str, Check] = MappingProxyType(
    {
        "torch_mla:prefill": partial(problems.mla_prefill, paged_attention.packed_attention),
        "torch_mla:decode": torch_mla,
    }
)
ON_CUDA: Mapping[str, Check] = MappingProxyType(
    {
        "triton_mla:plain": partial(_triton_mla, False),
        "triton_mla:fp8": partial(_triton_mla, True),
        "triton_indexer:plain": partial(_triton_indexer, False),
        "triton_indexer:fp8": partial(_triton_indexer, True),
        "triton_sparse_mla:plain": partial(_triton_sparse_mla, "plain"),
        "triton_sparse_mla:fp8": partial(_triton_sparse_mla, "fp8"),
        "triton_sparse_mla:fp8_ds_mla": partial(_triton_sparse_mla, "packed"),
        "triton_sparse_inputs": _triton_sparse_inputs,
        "triton_dcp": _triton_dcp,
    }
)
ON_HOST: Mapping[str, Check] = MappingProxyType(
    {
        "c_decode": partial(gqa, host_decode.attend_one_query),
        "torch_gqa": partial(gqa, paged_attention.attend_one_query),
        **TORCH_MLA,
        "onednn_linear": _packed_linear,
        "grouped_linear": _host_experts,
        "rms_norm": _host_norm,
        **ON_CUDA,
    }
)
