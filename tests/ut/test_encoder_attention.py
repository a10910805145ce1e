"""Attention that sees both ways, against one text at a time."""

import itertools

import pytest
import torch

from hwplugin.portable.attn import encoder

CPU = torch.device("cpu")
SCALE = 0.3


def starts_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def one_text(query, key, value, window):
    key, value = (x.repeat_interleave(2, dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * SCALE
    places = torch.arange(len(query))
    scores[:, (places[:, None] - places).abs() >= (window or len(query))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("most_scores", [1 << 25, 500])
def test_each_text_sees_itself_alone(monkeypatch, window, most_scores):
    monkeypatch.setattr(encoder, "MAX_SCORE_ELEMENTS", most_scores)
    lengths = [17, 1, 32, 0, 5, 8, 33, 2]
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(sum(lengths), heads, 16, generator=generator) for heads in (4, 2, 2)]
    texts = encoder.Buckets.of(starts_of(lengths), CPU)
    apart = zip(*(x.split(lengths) for x in inputs), strict=True)
    expected = torch.cat([one_text(*text, window) for text in apart])
    torch.testing.assert_close(encoder.attend_both_ways(*inputs, texts, SCALE, window), expected)


def test_many_texts_make_few_buckets_and_little_padding():
    lengths = range(1, 513)
    buckets = encoder.Buckets.of(starts_of(lengths), CPU).buckets
    assert len(buckets) == 10
    assert sum(bucket.rows.numel() for bucket in buckets) < 2 * sum(lengths)
