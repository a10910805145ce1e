"""A Gated DeltaNet layer's steps over its pages, against transformers' rule on whole sequences."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from hwplugin.kernels import delta_rule
from hwplugin.portable.linear import batch
from hwplugin.portable.linear.mixer import Mixer, Pages
from hwplugin.portable.linear.places import Bookmarks, Step

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, HISTORY = 2, 4, 8, 6, 3
CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
FILTERS = torch.linspace(-1, 1.5, (HISTORY + 1) * CHANNELS).view(-1, CHANNELS)
CPU = torch.device("cpu")
COLUMNS = 64


def random_tokens(count):
    """Each row is a token's inputs, its log decays and its strengths."""
    gates = (-torch.rand(count, HEADS) * torch.logspace(-3, 1, HEADS), torch.rand(count, HEADS))
    return torch.cat((torch.randn(count, CHANNELS), *gates), dim=1)


def expected(tokens):
    inputs, log_decay, strength = tokens[None].split([CHANNELS, HEADS, HEADS], dim=2)
    padded = functional.pad(inputs.mT, (HISTORY, 0))
    mixed = functional.silu(functional.conv1d(padded, FILTERS.T[:, None], groups=CHANNELS)).mT
    *pair, value = mixed.split([KEY_HEADS * KEY_DIM] * 2 + [HEADS * VALUE_DIM], dim=2)
    pair = (x.unflatten(2, (-1, KEY_DIM)).repeat_interleave(HEADS // KEY_HEADS, 2) for x in pair)
    return torch_recurrent_gated_delta_rule(
        *pair, value.unflatten(2, (HEADS, -1)), log_decay, strength, use_qk_l2norm_in_kernel=True
    )[0][0]


class Layer:
    def __init__(self, requests, drafts, block):
        self.drafts, self.block = drafts, block
        self.table = torch.arange(1, 1 + requests * COLUMNS, dtype=torch.int32).view(requests, -1)
        words = torch.full((1 + self.table.numel(), 400), torch.nan).view(torch.int32)
        shapes = ((HEADS, VALUE_DIM, KEY_DIM), torch.float32, (HISTORY, CHANNELS), torch.float32)
        self.pages = Pages(words, *shapes)
        self.bookmarks = Bookmarks(requests, drafts, CPU)

    def step(self, requests, pasts, news, has_drafts):
        """Checks the outputs of each request's new tokens."""
        starts, lengths = (torch.tensor([len(x) for x in part]) for part in (pasts, news))
        requests, has_drafts = torch.tensor(requests), torch.tensor(has_drafts)
        places = self.bookmarks.advance(requests, starts, starts + lengths, has_drafts, self.block)
        plan = batch.Batch.of(np.array(lengths.tolist()), self.drafts + 1, HISTORY, CPU)
        step = Step(plan, places.in_table(self.table[requests]), starts == 0)
        parts = torch.cat(news).split([CHANNELS, HEADS, HEADS], dim=1)
        outputs = Mixer(*parts, FILTERS, self.pages, step).run().split(lengths.tolist())
        for past, new, output in zip(pasts, news, outputs, strict=True):
            wanted = expected(torch.cat((past, new)))[len(past) :]
            torch.testing.assert_close(output, wanted, atol=2e-5, rtol=1e-4)


def test_ragged_chunks_in_several_slabs(monkeypatch):
    monkeypatch.setattr(batch, "CHUNKS_AT_ONCE", 3)
    torch.manual_seed(0)
    layer, pasts = Layer(5, 0, None), [random_tokens(0)] * 5
    for lengths in ((1, 130, 2, 64, 200), (65, 1, 2, 1, 3)):
        news = [random_tokens(length) for length in lengths]
        layer.step(range(5), pasts, news, [False] * 5)
        pasts = [torch.cat(pair) for pair in zip(pasts, news, strict=True)]


@pytest.mark.parametrize(("drafts", "block"), [(0, 8), (3, None), (3, 8)])
def test_rejected_drafts_leave_no_trace_and_each_block_keeps_its_last_state(drafts, block):
    torch.manual_seed(0)
    rng, layer = random.Random(0), Layer(4, drafts, block)
    pasts = [random_tokens(length) for length in (1, 3, 7)]
    layer.step(range(3), [random_tokens(0)] * 3, pasts, [False] * 3)
    for _ in range(30):
        chosen = rng.sample(range(3), rng.randint(1, 3))
        news = [random_tokens(rng.randint(1, drafts + 1)) for _ in chosen]
        layer.step(chosen, [pasts[request] for request in chosen], news, [True] * len(chosen))
        for request, new in zip(chosen, news, strict=True):
            pasts[request] = torch.cat((pasts[request], new[: rng.randint(1, len(new))]))
    if block is None:
        return
    hits = [(one, end) for one in range(3) for end in range(block, len(pasts[one]) + 1, block)]
    assert len(hits) >= 6
    for request, end in hits:
        layer.table[3, end // block - 1] = layer.table[request, end // block - 1]
        layer.bookmarks.start(3, end, block)
        layer.step([3], [pasts[request][:end]], [random_tokens(5)], [False])
        layer.table[3] = layer.table[2] + COLUMNS


def test_a_chunk_of_one_repeated_key_stays_exact():
    """The worst case for inverting the chunk's triangle."""
    key = functional.normalize(torch.ones(1, 1, delta_rule.CHUNK, KEY_DIM), dim=-1)
    ones = key[..., :1].sign()
    value = torch.linspace(-1, 1, key.numel()).view_as(key)
    chunks = delta_rule.Chunks.of(delta_rule.Tokens(key, key, value, 0 * ones, ones))
    output = chunks.advance(slice(None), torch.zeros(1, 1, KEY_DIM, KEY_DIM))
    torch.testing.assert_close(output, value, atol=1e-5, rtol=0)
