"""LoRA in torch, against each token's own adapter applied by hand."""

import pytest
import torch
from vllm.lora.layers import LoRAMapping

from hwplugin.portable.lora import TorchLoRA

IDS = (7, 0, 3, 7)  # of each token's adapter, with 0 for none
SLOTS = (3, None, 7)


@pytest.fixture
def lora():
    torch.manual_seed(0)
    wrapper = TorchLoRA(16, 4, torch.device("cpu"))
    wrapper.update_metadata(LoRAMapping(IDS, IDS[1:], is_prefill=True), list(SLOTS), 3, 100)
    return wrapper


def by_hand(x, first, second, ids=IDS):
    rows = [
        second[SLOTS.index(one), 0] @ first[SLOTS.index(one), 0] @ row
        if one
        else 0 * second[0, 0, :, 0]
        for row, one in zip(x, ids, strict=True)
    ]
    return torch.stack(rows)


def test_fused_layers_at_once_and_in_two_halves(lora):
    x, base = torch.randn(4, 6), torch.randn(4, 8)
    firsts, seconds = torch.randn(2, 3, 1, 2, 6), [torch.randn(3, 1, n, 2) for n in (5, 3)]
    added = torch.cat([by_hand(x, *pair) for pair in zip(firsts, seconds, strict=True)], dim=1)
    whole, halves, narrow = base.clone(), base.clone(), torch.empty(2, 4, 2)
    lora.add_lora_linear(whole, x, firsts, seconds, 0.5, (5, 3))
    lora.add_shrink(narrow, x, firsts, 0.5)
    lora.add_expand(halves, narrow, seconds, (5, 3))
    torch.testing.assert_close([whole, halves], [base + 0.5 * added] * 2)


def test_logits_go_by_the_sampled_tokens_and_embeddings_by_all(lora):
    x, first, second = torch.randn(4, 2), torch.randn(3, 1, 2, 2), torch.randn(3, 1, 5, 2)
    logits, embeddings = torch.zeros(3, 5), torch.zeros(4, 5)
    lora.add_lora_logits(logits, x[:3], first, second, 1)
    torch.testing.assert_close(logits, by_hand(x[:3], first, second, IDS[1:]))
    lora.add_lora_embedding(embeddings, x, second)
    torch.testing.assert_close(embeddings, by_hand(x, torch.eye(2).expand(3, 1, 2, 2), second))
