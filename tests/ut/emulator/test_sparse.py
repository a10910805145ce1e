"""The two sparse operators: against our torch kernels, and with each wrong call."""

import pytest
import torch

from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.shapes import Rows
from tests.ut.emulator.calls import BLOCK, call, ints, rand

INDEXER, ATTENTION = "npu_lightning_indexer", "npu_sparse_flash_attention"
COUNT = 16


# Two requests, of 3 queries over 200 keys and of 1 over 5.
TABLE = ints([3, 1], [2, 0])
ROWS = Rows(ints(0, 0, 0, 1), ints(198, 199, 200, 5), TABLE, 200)
PAGED = {"actual_seq_lengths_query": ints(3, 4), "block_table": TABLE, "layout_query": "TND"}


def indexer(heads=32, dim=128):
    return PAGED | {
        "query": rand(4, heads, dim),
        "key": rand(4, BLOCK, 1, dim),
        "weights": rand(4, heads),
        "actual_seq_lengths_key": ints(200, 5),
        "layout_key": "PA_BSND",
        "sparse_count": COUNT,
    }


def attention(heads=4):
    return PAGED | {
        "query": rand(4, heads, 512),
        "key": rand(4, BLOCK, 1, 512),
        "sparse_indices": ints([[7, 199, 130]], [[0, 198, -1]], [[199, -1, -1]], [[4, 2, -1]]),
        "scale_value": 0.04,
        "actual_seq_lengths_kv": ints(200, 5),
        "query_rope": rand(4, heads, 64),
        "key_rope": rand(4, BLOCK, 1, 64),
        "layout_kv": "PA_BSND",
        "attention_mode": 2,
    }


def attend(arguments):
    on_device = {
        name: value.npu() if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }
    return torch.ops.npu.npu_sparse_flash_attention(**{"value": on_device["key"]} | on_device)[0]


def test_the_indexer_chooses_as_our_kernel_does():
    given = indexer()
    found = call(INDEXER, **given)[0][:, 0]
    weights, cache = given["weights"].float(), given["key"][:, :, 0]
    _, expected = sparse_torch.choose_tokens(given["query"], weights, cache, ROWS, COUNT)
    assert found.sort().values.equal(expected.sort().values)
    assert found[3, 5:].eq(-1).all()


def test_attention_is_our_kernels():
    given = attention()
    cache = torch.cat((given["key"], given["key_rope"]), -1)[:, :, 0]
    queries, chosen = (given["query"], given["query_rope"]), given["sparse_indices"][:, 0]
    expected, _ = sparse_torch.attend(*queries, cache, ROWS, chosen, given["scale_value"])
    torch.testing.assert_close(attend(given).cpu(), expected, rtol=1e-2, atol=1e-2)


def test_wrong_calls_of_the_indexer():
    for wrong, reason in (
        (indexer(heads=128), "at most 64 heads"),
        (indexer(dim=64), "head size must be 128"),
        (indexer() | {"sparse_count": 2500}, "sparse_count"),
        (indexer() | {"return_value": True}, "paged key gives no scores|return_value"),
        (indexer() | {"actual_seq_lengths_query": ints(3, 1)}, "running totals"),
        (indexer() | {"actual_seq_lengths_key": ints(300, 5)}, "too narrow"),
        (indexer() | {"block_table": TABLE.long()}, "must be torch.int32"),
    ):
        with pytest.raises(RuntimeError, match=reason):
            call(INDEXER, **wrong)


def test_wrong_calls_of_attention():
    chosen = attention()["sparse_indices"]
    for wrong, reason in (
        (attention(heads=6), "power of 2"),
        (attention() | {"attention_mode": 0}, "attention_mode must be 2"),
        (attention() | {"return_softmax_lse": True}, "paged cache gives no LSE|softmax_lse"),
        (attention() | {"value": rand(4, BLOCK, 1, 512)}, "one tensor"),
        (attention() | {"sparse_indices": chosen.flip(2)}, "must come before"),
        (attention() | {"sparse_indices": chosen.flip(0)}, "outside its request"),
    ):
        with pytest.raises(RuntimeError, match=reason):
            attend(wrong).cpu()
