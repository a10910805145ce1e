"""The jobs that compare a kernel with its reference. Each raises if it finds fault."""

from collections.abc import Callable
from functools import partial
from typing import get_args

import torch

from hwplugin.bench.kernel import sparse_problem
from hwplugin.bench.tune import launches
from hwplugin.bench.tune.subject import DTYPE, PAGE_SIZE, Subject, Variant
from hwplugin.errors import HwpluginError
from hwplugin.kernels.dcp import cases as dcp_cases
from hwplugin.kernels.dcp import triton_ops as dcp_triton
from hwplugin.kernels.mla.cases import DecodeCase, describe_mismatch, make_case
from hwplugin.kernels.mla.check import CHECK_LENGTHS, REPLAY_LENGTHS, compare_decode
from hwplugin.kernels.mla.reference import mla_decode_reference
from hwplugin.kernels.mla.shapes import CacheFormat
from hwplugin.kernels.mla.tiling import Family
from hwplugin.kernels.shard import Shard
from hwplugin.kernels.sparse import check as sparse_check
from hwplugin.kernels.sparse import inputs_triton as sparse_inputs_triton
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.cases import Arguments, attention_case, index_case, moved
from hwplugin.kernels.sparse.inputs_check import LayerShape, compare_inputs, input_case
from hwplugin.kernels.sparse.shapes import PACKED_LATENT

REPEATS = 100
FAR_ELEMENTS = 2**31
_SHARD = Shard(rank=1, ranks=2)
_QUERY_TOKENS = 2
# Fewer heads than fill a tile, so that some of its queries are padding.
_MISSING_HEADS = 3
_FEW_HEADS = 4
_INTERPRETED_CHOICE = 24
_DCP_RANKS, _DCP_TOKENS = 4, 7


def check_variant(subject: Subject, variant: Variant) -> None:
    """Eagerly, then in a graph with other lengths. A race would make repeated calls differ."""
    heads = variant.tiling.queries - _MISSING_HEADS
    heads = _FEW_HEADS if subject.card.is_interpreter else heads
    kernel = launches.kernel(variant.family, subject.card, variant.tiling)
    if variant.family == "dense":
        case = _dense_case(subject, variant.cache_format, heads)
        _require(compare_decode(case, subject.device, True, kernel))
        given = case.arguments(subject.device)
    else:
        arguments = _sparse_case(subject, variant.cache_format, heads)
        _require(sparse_check.compare_attention(arguments, subject.device, True, kernel))
        given = moved(arguments, subject.device)
    first = kernel(**given)
    for repeat in range(1 if subject.card.is_interpreter else REPEATS):
        if not all(map(torch.equal, kernel(**given), first)):
            _require(f"repeat {repeat + 1} of the same call gave another result")


def check_far_cache(subject: Subject, family: Family) -> None:
    """With the pages in use behind the first 2**31 elements. The others are never touched."""
    reference: launches.Attention
    if family == "dense":
        case, reference = (
            _dense_case(subject, "plain", _FEW_HEADS).arguments(),
            mla_decode_reference,
        )
    else:
        case, reference = _sparse_case(subject, "plain", _FEW_HEADS), sparse_torch.attend
    given, near = moved(case, subject.device), case["cache"]
    skipped = FAR_ELEMENTS // near[0].numel() + 1
    size = (skipped + len(near), *near.shape[1:])
    given["cache"] = torch.empty(size, dtype=near.dtype, device=subject.device)
    given["cache"][skipped:] = near
    (given["block_table"] if family == "dense" else given["rows"].block_table).add_(skipped)
    actual = launches.kernel(family, subject.card)(**given)
    _require(describe_mismatch(actual, reference(**case)))


def check_indexer(subject: Subject, heads: int) -> None:
    count = _choice_size(subject)
    for rows in sparse_check.decode_and_prefill_rows(count, PAGE_SIZE, _SHARD):
        case = index_case(rows, DTYPE, heads, sparse_problem.INDEX_DIM, PAGE_SIZE, quantised=True)
        _require(sparse_check.compare_choices(*case, count, subject.device, True, subject.card))


def check_inputs(subject: Subject, cache_format: CacheFormat) -> None:
    case = input_case(LayerShape(), DTYPE, cache_format, PAGE_SIZE, quantised_index=True)
    _require(compare_inputs(sparse_inputs_triton, case, subject.device))


def check_dcp(subject: Subject) -> None:
    shape = (_DCP_TOKENS, _DCP_RANKS * _FEW_HEADS, PACKED_LATENT)
    case = dcp_cases.make_case(_DCP_RANKS, *shape, torch.float16, subject.device)
    _require(case.describe_mismatch(1, dcp_cases.merge_alone(dcp_triton, case, 1)))


def other_checks(subject: Subject) -> dict[str, Callable[[], None]]:
    """Those that do not depend on a tiling, by name."""
    checks: dict[str, Callable[[], None]] = {"the DCP kernels": partial(check_dcp, subject)}
    for heads in sparse_problem.INDEX_HEADS:
        checks[f"the indexer with {heads} heads"] = partial(check_indexer, subject, heads)
    for cache_format in get_args(CacheFormat):
        name = f"the sparse layer's inputs, {cache_format}"
        checks[name] = partial(check_inputs, subject, cache_format)
    for family in get_args(Family):
        checks[f"{family}, beyond 2**31 elements"] = partial(check_far_cache, subject, family)
    return checks


def _dense_case(subject: Subject, cache_format: CacheFormat, heads: int) -> DecodeCase:
    # Under the interpreter no request is longer than its replay needs it to be.
    shortest = [length + 1 for length in REPLAY_LENGTHS]
    return make_case(
        shortest if subject.card.is_interpreter else CHECK_LENGTHS,
        dtype=DTYPE,
        cache_dtype=DTYPE if cache_format == "plain" else sparse_torch.E4M3,
        heads=heads,
        query_len=_QUERY_TOKENS,
        page_size=PAGE_SIZE,
    )


def _sparse_case(subject: Subject, cache_format: CacheFormat, heads: int) -> Arguments:
    count = _choice_size(subject)
    rows, _ = sparse_check.decode_and_prefill_rows(count, PAGE_SIZE, _SHARD)
    return attention_case(rows, DTYPE, cache_format, heads, count, PAGE_SIZE)


def _choice_size(subject: Subject) -> int:
    return _INTERPRETED_CHOICE if subject.card.is_interpreter else sparse_problem.COUNT


def _require(mismatch: str | None) -> None:
    if mismatch:
        raise HwpluginError(f"It is wrong: {mismatch}.", "")
