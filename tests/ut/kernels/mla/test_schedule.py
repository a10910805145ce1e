"""Cache traffic, balance and scratch, counted from the schedule that the kernel runs.

Run with `-rP` to see the figures.
"""

import random
from dataclasses import replace

import pytest
import torch

from hwplugin.bench.kernel.grid import TARGETS
from hwplugin.kernels.mla import decode as launcher
from hwplugin.kernels.mla.cases import make_case
from hwplugin.kernels.mla.decode import keys_per_program, mla_decode, workspace_bytes
from hwplugin.kernels.mla.tiling import KNOWN_CARDS, choose_tiling
from tests.environment import HAS_NVIDIA_GPU

STOCK_HEAD_TILE = 16
LONG = 128 * 1024


def count_keys(lengths, queries, card, device, fp8=False):
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
    return keys_per_program(seq_lens, queries, card, fp8).cpu()


@pytest.mark.skipif(HAS_NVIDIA_GPU, reason="only the interpreter can watch each load")
@pytest.mark.parametrize("target", ["sm80", "sm120"])
def test_the_count_is_what_the_attention_kernel_loads(monkeypatch, target):
    from triton.runtime.interpreter import interpreter_builder

    lengths = (5, 0, 290, 33)
    case = make_case(lengths, dtype=torch.float16, cache_dtype=torch.float16, heads=64, query_len=2)
    card = replace(KNOWN_CARDS[target], multiprocessors=12)
    counted = count_keys(lengths, 128, card, "cpu")
    loaded = torch.zeros_like(counted)
    first = case.cache.data_ptr()
    load = interpreter_builder.create_masked_load

    def watch(pointers, mask, *rest):
        in_cache = (pointers.data >= first) & (pointers.data < first + case.cache.nbytes)
        loaded[interpreter_builder.grid_idx[:2]] += int((in_cache & mask.data).sum())
        return load(pointers, mask, *rest)

    def watched_launch(grid):
        def launch(*args, **kwargs):
            with monkeypatch.context() as patch:
                patch.setattr(interpreter_builder, "create_masked_load", watch)
                kernel[grid](*args, **kwargs)

        return launch

    kernel = launcher.mla_attention_kernel
    watched = type("Watched", (), {"__getitem__": staticmethod(watched_launch)})()
    monkeypatch.setattr(launcher, "mla_attention_kernel", watched)
    mla_decode(**case.arguments(), card=card)
    assert torch.equal(loaded, counted * 576)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fp8", [False, True])
def test_32_or_more_queries_load_at_most_half_of_stocks_bytes(target, fp8):
    """Each query tile loads every key once; the next test holds the schedule to that."""
    for heads in range(1, 257):
        for query_len in range(1, 9):
            if heads * query_len >= 32:
                tiling = choose_tiling(KNOWN_CARDS[target], fp8, heads * query_len)
                stock_loads = query_len * -(-heads // STOCK_HEAD_TILE)
                assert 2 * tiling.query_tiles(heads * query_len) <= stock_loads, (heads, query_len)


@pytest.mark.parametrize("target", ["sm80", "sm120"])
@pytest.mark.parametrize(("heads", "query_len"), [(32, 1), (16, 3), (128, 1), (128, 4)])
def test_cache_traffic(kernel_device, target, heads, query_len):
    lengths = (8192, 0, 1000, 77)
    card = replace(KNOWN_CARDS[target], multiprocessors=32)
    keys = count_keys(lengths, heads * query_len, card, kernel_device)
    assert (keys.sum(dim=1) == sum(lengths)).all()
    # Stock loads each request once per token and head tile.
    # The causal mask spares it up to query_len - 1 keys of a request, which is not counted here:
    # at 16 heads x 2 tokens, even loading each key once is half a key more than half.
    ratio = keys.sum().item() / (sum(lengths) * query_len * -(-heads // STOCK_HEAD_TILE))
    print(f"{target}, {heads} heads x {query_len}: {ratio:.3f} of stock's cache bytes")
    assert ratio <= 0.5


@pytest.mark.parametrize(
    ("target", "queries", "short"),
    [
        ("sm80", 16, 1024),
        ("sm80", 128, 1),
        ("sm86", 128, 1024),
        ("sm89", 48, 1024),
        ("sm90", 16, 100),
        ("sm120", 16, 1),
        ("sm120", 128, 100),
    ],
)
def test_one_long_request_is_spread_evenly(kernel_device, target, queries, short):
    lengths = [short] * 63
    lengths.insert(20, LONG)
    keys = count_keys(lengths, queries, KNOWN_CARDS[target], kernel_device).double()
    ratio = (keys.max() / keys.mean()).item()
    print(f"{target}, {queries} queries, 63 x {short} keys: busiest is {ratio:.3f} of the mean")
    assert ratio <= 1.25


@pytest.mark.parametrize("seed", range(8))
def test_every_key_is_dealt_exactly_once(kernel_device, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 32, 33, rng.randrange(9000)]) for _ in range(rng.choice([3, 300]))]
    card = replace(KNOWN_CARDS["sm80"], multiprocessors=rng.randrange(1, 20))
    keys = count_keys(lengths, 16, card, kernel_device)
    assert keys.min() >= 0
    assert keys.sum() == sum(lengths)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("cache_dtype", [torch.float16, torch.uint8], ids=str)
def test_workspace_bytes_covers_every_smaller_call(monkeypatch, target, cache_dtype):
    class NoLaunch:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: None

    monkeypatch.setattr(launcher, "mla_attention_kernel", NoLaunch())
    monkeypatch.setattr(launcher, "mla_merge_kernel", NoLaunch())
    card = KNOWN_CARDS[target]

    def empty(*size, dtype=torch.float16):
        return torch.empty(size, dtype=dtype, device="meta")

    for heads in (1, 16, 20, 128):
        for rows in (1, 2, 3, 8, 256):
            size = workspace_bytes(rows, heads, 512, card)
            assert workspace_bytes(rows - 1, heads, 512, card) <= size <= 256 << 20
            # One request that holds all the rows needs the most.
            mla_decode(
                empty(rows, heads, 512),
                empty(rows, heads, 64),
                empty(4, 16, 576, dtype=cache_dtype),
                empty(1, 4, dtype=torch.int32),
                empty(1, dtype=torch.int32),
                1.0,
                cache_scale=empty(1, dtype=torch.float32),
                workspace=empty(size, dtype=torch.uint8),
                card=card,
            )
