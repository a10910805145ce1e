"""The forms of attention that the tuner adds. The nightly suite has every variant of them."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from hwplugin.kernels.mla.cases import describe_mismatch, make_case
from hwplugin.kernels.mla.reference import mla_decode_reference
from hwplugin.kernels.mla.tiling import KNOWN_CARDS, TUNED_PAGE_SIZE, Tiling
from hwplugin.kernels.shard import Shard
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse import triton_ops as sparse_triton
from hwplugin.kernels.sparse.cases import attention_case, make_rows, moved
from tests.ut.kernels.guards import Fence, decode_fenced

BF16, FP16 = torch.bfloat16, torch.float16
NARROW = Tiling(queries=16, keys=32, warps=4, buffers=2)
SPLIT = replace(NARROW, split_columns=True, held_strips=5)
SPLIT_WIDE = Tiling(queries=64, keys=16, warps=8, buffers=2, split_columns=True, held_strips=2)
PAGE = 16
WORKERS = 2
PADDED_QUERIES = 2


def assert_dense_matches(case, device, card, tiling):
    actual = decode_fenced(case, device, card=card, tiling=tiling)
    assert describe_mismatch(actual, mla_decode_reference(**case.arguments())) is None


def assert_variant_matches(device, card, family, cache_format, tiling, dtype=BF16):
    """One request is cut between two programs, each with several tiles. Another is empty."""
    card = replace(card, multiprocessors=WORKERS // tiling.residents)
    keys = 3 * tiling.keys + 5
    queries = tiling.queries - PADDED_QUERIES
    if family == "dense":
        stored = dtype if cache_format == "plain" else sparse_torch.E4M3
        shape = {"heads": queries // 2, "query_len": 2, "page_size": TUNED_PAGE_SIZE}
        case = make_case((keys, 0, 3), dtype=dtype, cache_dtype=stored, **shape)
        assert_dense_matches(case, device, card, tiling)
        return
    rows = make_rows([[2 * keys], [0], [3]], PAGE, Shard())
    case = attention_case(rows, dtype, cache_format, queries, keys, PAGE)
    fence = Fence(device)
    given = {name: fence.copy(value) for name, value in moved(case, device).items()}
    with mock.patch.object(torch, "empty", fence.empty):
        actual = sparse_triton.attend(**given, card=card, tiling=tiling)
    fence.assert_intact()
    assert describe_mismatch(actual, sparse_torch.attend(**case)) is None


@pytest.mark.parametrize(
    ("family", "cache_format", "tiling"),
    [
        ("dense", "plain", SPLIT_WIDE),
        ("dense", "fp8", SPLIT),
        ("sparse", "plain", replace(SPLIT, lazy_rescale=True)),
        ("sparse", "packed", SPLIT),
    ],
    ids=str,
)
def test_split_columns(kernel_device, family, cache_format, tiling):
    assert_variant_matches(kernel_device, KNOWN_CARDS["sm80"], family, cache_format, tiling)


@pytest.mark.parametrize("rise", [3, 5, 30])
def test_a_lazy_rescale_follows_scores_that_keep_rising(kernel_device, rise):
    """By `rise` in each tile. Under a maximum that lagged further, float16 weights overflow."""
    keys = 6 * NARROW.keys
    case = make_case((keys,), dtype=FP16, cache_dtype=FP16, heads=3)
    positions = torch.arange(keys)
    pages = case.block_table[0, positions // PAGE].long()
    case.cache[pages, positions % PAGE, -1] = (positions // NARROW.keys).half()
    case.q_rope[0, :, -1] = torch.tensor([rise, 0, -rise]) / case.scale
    card = replace(KNOWN_CARDS["sm80"], multiprocessors=1)
    assert_dense_matches(case, kernel_device, card, replace(NARROW, lazy_rescale=True))
