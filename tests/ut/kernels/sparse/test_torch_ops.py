"""The torch form of sparse MLA, which is the reference, against plain loops."""

import math
import struct

import pytest
import torch

from hwplugin.kernels import head_major
from hwplugin.kernels.shard import Shard
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.cases import attention_case, index_case, make_rows

PAGE = 16
SHARDS = [Shard(), Shard(1, 2, 1), Shard(2, 3, 4)]
KEY_COUNTS = [[40, 39], [0], [5]]


def own_positions(shard):
    return [p for p in range(1000) if p // shard.run % shard.ranks == shard.rank]


def e4m3(byte):
    exponent, fraction = byte >> 3 & 15, (byte & 7) / 8
    size = (1 + fraction) * 2.0 ** (exponent - 7) if exponent else fraction * 2.0**-6
    return -size if byte & 128 else size


def page_of(cache, rows, row, key):
    return cache[rows.block_table[rows.requests[row], key // PAGE]]


def index_key(page, offset):
    if page.dtype != torch.uint8:
        return page[offset].double()
    dim, raw = page.shape[1] - 4, page.numpy().tobytes()
    (scale,) = struct.unpack_from("<f", raw, PAGE * dim + 4 * offset)
    return torch.tensor([e4m3(byte) * scale for byte in raw[offset * dim :][:dim]]).double()


def latent_token(stored, cache_scale):
    if stored.dtype != torch.uint8:
        return stored.double()
    raw = stored.numpy().tobytes()
    if len(raw) == 576:
        return torch.tensor([e4m3(byte) for byte in raw]).double() * cache_scale
    scales = struct.unpack_from("<4f", raw, 512)
    rope = [struct.unpack("<f", b"\0\0" + raw[at : at + 2])[0] for at in range(528, 656, 2)]
    return torch.tensor([e4m3(raw[i]) * scales[i // 128] for i in range(512)] + rope).double()


def with_strided_pages(cache):
    return torch.stack((cache, cache), 1)[:, 1]


@pytest.mark.parametrize("shard", SHARDS, ids=str)
def test_shard_arithmetic(shard):
    own, every = own_positions(shard), torch.arange(-1, 60)
    assert shard.positions(torch.arange(20)).tolist() == own[:20]
    assert shard.holds(every).tolist() == [p in own for p in range(-1, 60)]
    below = [sum(p < end for p in own) for end in range(60)]
    assert shard.keys_below(every[1:]).tolist() == below
    assert all(shard.most_keys(end) >= below[end] for end in range(60))


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize(
    ("shard", "is_strided"), [(shard, shard.ranks == 2) for shard in SHARDS], ids=str
)
def test_choice(monkeypatch, shard, is_strided, quantised):
    monkeypatch.setattr(sparse_torch, "MAX_GATHERED_ELEMENTS", 3000)
    rows = make_rows(KEY_COUNTS, PAGE, shard)
    writing, choosing = index_case(rows, torch.float32, 3, 16, PAGE, quantised)
    cache = with_strided_pages(writing["cache"]) if is_strided else writing["cache"]
    sparse_torch.write_index_keys(writing["keys"], cache, writing["slots"])
    for key, slot in zip(writing["keys"], writing["slots"][:-1].tolist(), strict=False):
        assert index_key(cache[slot // PAGE], slot % PAGE).tolist() == key.tolist()

    scores, positions = sparse_torch.choose_tokens(**choosing, cache=cache, count=9)
    for row, (queries, weights) in enumerate(
        zip(choosing["queries"], choosing["weights"], strict=True)
    ):
        found = []
        for key in range(rows.keys[row]):
            vector = index_key(page_of(cache, rows, row, key), key % PAGE)
            terms = (w * max(0, q.double() @ vector) for q, w in zip(queries, weights, strict=True))
            found.append((float(sum(terms)), own_positions(shard)[key]))
        expected = sorted(found, key=lambda pair: (-pair[0], pair[1])) + [(-math.inf, -1)] * 9
        assert list(zip(scores[row].tolist(), positions[row].tolist(), strict=True)) == expected[:9]


@pytest.mark.parametrize(("peak", "scale"), [(448, 1), (450, 2), (224, 0.5), (0, 2.0**-22)])
def test_a_keys_scale_is_the_least_power_of_two(peak, scale):
    cache = torch.zeros(1, PAGE, 20, dtype=torch.uint8)
    sparse_torch.write_index_keys(torch.full((1, 16), -float(peak)), cache, torch.tensor([0]))
    assert struct.unpack_from("<f", cache.numpy().tobytes(), PAGE * 16) == (scale,)


def test_packed_latents_read_back():
    tokens = torch.randn(3, 576) * torch.logspace(-1, 2, 576)
    for token, stored in zip(tokens, sparse_torch.pack_latents(*tokens.split(512, 1)), strict=True):
        torch.testing.assert_close(
            latent_token(stored, None).float(), token, rtol=1 / 16, atol=1e-3
        )
        assert all(math.log2(s).is_integer() for s in stored[512:528].view(torch.float32))


@pytest.mark.parametrize("shard", SHARDS[::2], ids=str)
@pytest.mark.parametrize("cache_format", ["plain", "fp8", "packed"])
def test_attention(monkeypatch, shard, cache_format):
    monkeypatch.setattr(sparse_torch, "MAX_GATHERED_ELEMENTS", 50_000)
    rows, own = make_rows(KEY_COUNTS, PAGE, shard), own_positions(shard)
    case = attention_case(rows, torch.float32, cache_format, 2, 30, PAGE)
    if shard.ranks > 1:
        case["cache"] = with_strided_pages(case["cache"])
    out, lse = sparse_torch.attend(**case)
    assert head_major.are_disjoint(out.transpose(0, 1))
    for row in range(len(rows)):
        keys = [own.index(p) for p in case["positions"][row].tolist() if p in own[: rows.keys[row]]]
        stored = (page_of(case["cache"], rows, row, key)[key % PAGE] for key in keys)
        tokens = [latent_token(token, case["cache_scale"]) for token in stored]
        for head in range(2):
            query = torch.cat((case["q_latent"][row, head], case["q_rope"][row, head])).double()
            weights = [math.exp(query @ token * case["scale"]) for token in tokens]
            terms = (w / sum(weights) * t[:512] for w, t in zip(weights, tokens, strict=True))
            expected = sum(terms, torch.zeros(512)).float()
            torch.testing.assert_close(out[row, head], expected, rtol=0, atol=2e-5)
            expected_lse = math.log(sum(weights)) if weights else -math.inf
            assert float(lse[row, head]) == pytest.approx(expected_lse, abs=1e-4)
