"""The torch attention against a token-by-token loop, with NaN in every slot that is not in use."""

import itertools
import random

import pytest
import torch
from torch.testing import assert_close

from hwplugin.errors import UnsupportedError
from hwplugin.kernels import host_decode
from hwplugin.kernels import paged_attention as attention

PAGE = 16
SCALE = 0.3
# (tokens in all, new tokens): decodes of very different lengths, a chunk, and a long prompt.
MIXED_BATCH = [(1, 1), (700, 1), (17, 1), (16, 1), (90, 20), (33, 3), (40, 3), (300, 300)]


def attend(query, keys, values, soft_cap=None):
    """One token: query [heads, dim], keys and values [keys, heads, dim]."""
    scores = torch.einsum("hd,khd->hk", query, keys) * SCALE
    if soft_cap:
        scores = (scores / soft_cap).tanh() * soft_cap
    return torch.einsum("hk,khd->hd", scores.softmax(-1), values), scores.logsumexp(-1)


class Batch:
    def __init__(self, requests, row_shape, window=None, slack=0):
        torch.manual_seed(0)
        width = max(total for total, _ in requests) // PAGE + 1
        pages = list(range(1, len(requests) * width + 1))
        random.Random(0).shuffle(pages)
        table = torch.tensor(pages, dtype=torch.int32).view(len(requests), width)
        self.cache = torch.full(((len(pages) + 1) * PAGE, *row_shape), torch.nan)
        self.visible = []  # the cached rows that each query sees
        for row, (total, new) in zip(table, requests, strict=True):
            history = torch.randn(total, *row_shape)
            first = [max(0, end - (window or end)) for end in range(total - new + 1, total + 1)]
            self.visible += [
                history[start : max(0, total - new + 1 + i)] for i, start in enumerate(first)
            ]
            live = torch.arange(min(first[0], total), total)
            self.cache[row[live // PAGE] * PAGE + live % PAGE] = history[live]
        self.plan_arguments = (
            list(itertools.accumulate((new for _, new in requests), initial=0)),
            [total + slack for total, _ in requests],
            torch.tensor([total for total, _ in requests], dtype=torch.int32),
            table,
        )
        self.tiles = attention.plan_tiles(*self.plan_arguments, PAGE, torch.float32, window)


@pytest.mark.parametrize(
    ("window", "soft_cap", "slack"),
    [(None, None, 0), (24, None, 0), (None, 2.0, 5), (1, 2.0, 0), (24, None, 5)],
)
@pytest.mark.parametrize(
    "decode", [attention.attend_one_query, host_decode.attend_one_query], ids=["torch", "c"]
)
def test_grouped_query_attention(window, soft_cap, slack, decode):
    batch = Batch(MIXED_BATCH, (2, 16), window, slack)
    query = torch.randn(len(batch.visible), 6, 8)
    output = torch.full_like(query, torch.nan)
    attention.paged_attention(query, batch.cache, batch.tiles, SCALE, output, soft_cap, decode)
    expected = [
        attend(q, *rows.repeat_interleave(3, dim=1).chunk(2, dim=-1), soft_cap)[0]
        for q, rows in zip(query, batch.visible, strict=True)
    ]
    assert_close(output, torch.stack(expected))


@pytest.mark.parametrize("sharpness", [1, 300])
def test_c_decode_in_bfloat16_rounds_only_its_result(sharpness):
    batch = Batch([(700, 1), (680, 1), (1, 1)], (2, 160))
    cache = batch.cache.bfloat16()
    query = (sharpness * torch.randn(3, 10, 160)).bfloat16()[
        ..., :80
    ]  # strided, as from a joined projection
    output = torch.empty_like(query)
    attention.paged_attention(
        query, cache, batch.tiles, SCALE, output, None, host_decode.attend_one_query
    )
    for actual, q, rows in zip(output, query, batch.visible, strict=True):
        keys, values = rows.bfloat16().float().repeat_interleave(5, dim=1).chunk(2, dim=-1)
        assert_close(actual.float(), attend(q.float(), keys, values)[0], rtol=2**-8, atol=1e-3)


def test_c_decode_says_why_it_cannot_be_used(monkeypatch, tmp_path):
    batch = Batch([(5, 1)], (1, 16))
    with pytest.raises(UnsupportedError, match="contiguous CPU cache"):
        host_decode.attend_one_query(torch.ones(1, 1, 8), batch.cache[::2], batch.tiles[0], 1, None)
    with pytest.raises(UnsupportedError, match=r"no torch\.float16 form"):
        host_decode.build(torch.float16, 8)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnsupportedError, match=r"could not be built.*Install gcc"):
        host_decode.build(torch.float32, 24)


def test_mla_decode_with_empty_requests_and_several_tokens():
    batch = Batch([(0, 2), (50, 2), (1, 2), (17, 2)], (12,))
    query = torch.randn(len(batch.visible), 3, 12)
    output, lse = attention.paged_mla_decode(
        query, batch.cache, batch.tiles, SCALE, 8, torch.tensor(0.5)
    )
    for row, cached in enumerate(batch.visible):
        keys = 0.5 * cached[:, None].expand(-1, 3, -1)
        assert_close((output[row], lse[row]), attend(query[row], keys, keys[..., :8]))
    assert lse[:2].isneginf().all()
    assert not output[:2].any()


def test_a_long_request_does_not_pad_the_short_ones():
    requests = [(8000, 1)] + [(20 + extra, 1) for extra in range(63)]
    tiles = Batch(requests, (1,)).tiles
    assert sum(tile.slots.numel() for tile in tiles) < 1.2 * sum(total for total, _ in requests)
    assert len(tiles) <= 5


def test_nothing_reads_a_device_value():
    """Meta tensors have no values, so any host sync raises."""
    starts, bounds, seq_lens, table = Batch(MIXED_BATCH, (1,)).plan_arguments
    tiles = attention.plan_tiles(
        starts, bounds, seq_lens.to("meta"), table.to("meta"), PAGE, torch.float32, 24
    )
    with torch.device("meta"):
        query = torch.empty(starts[-1], 4, 8)
        attention.write_slots(torch.empty(64, 8), torch.empty(3, dtype=torch.long), query[:, 0])
        attention.paged_attention(query, torch.empty(64, 2, 16), tiles, SCALE, query.clone())
        output, lse = attention.paged_mla_decode(query, torch.empty(64, 8), tiles, SCALE, 4)
        assert attention.merge_by_lse([output] * 2, [lse.T] * 2)[0].shape == output.shape


@pytest.mark.parametrize(("key_lens", "causal"), [((300, 1, 7), True), ((5, 0, 40), False)])
def test_packed_attention(key_lens, causal):
    torch.manual_seed(0)
    query_lens = (300, 1, 7)
    query, key, value = (
        torch.randn(308, 2, 8),
        torch.randn(sum(key_lens), 2, 8),
        torch.randn(sum(key_lens), 2, 4),
    )
    output, lse = attention.packed_attention(query, key, value, query_lens, key_lens, SCALE, causal)
    expected = [
        attend(q, keys[: i + 1 if causal else None], values[: i + 1 if causal else None])
        for queries, keys, values in zip(
            query.split(query_lens), key.split(key_lens), value.split(key_lens), strict=True
        )
        for i, q in enumerate(queries)
    ]
    assert_close((output, lse.T), tuple(map(torch.stack, zip(*expected, strict=True))))


def test_padding_is_written_to_the_null_page_alone():
    cache = torch.zeros(40, 1)
    attention.write_slots(cache, torch.tensor([20, -1, 39]), torch.tensor([[1.0], [2], [3], [4]]))
    assert {slot: cache[slot].item() for slot in cache[1:].nonzero()[:, 0].add(1).tolist()} == {
        20: 1,
        39: 3,
    }
