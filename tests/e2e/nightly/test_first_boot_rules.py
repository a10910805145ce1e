"""The simulated card refuses what the real operators would, so a clean boot means something."""

import pytest
import torch

from tests.stub_driver import rules
from tests.stub_driver.machines import Machine
from tests.stub_driver.rules.checks import BrokenRuleError
from tests.stub_driver.rules.direct_dcp import PACKED_HEADS

pytestmark = pytest.mark.first_boot

TOKENS, HEADS, DIM, RANKS = 4, 16, 512, 2


def on_card(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def merge(**changes):
    addresses = on_card(RANKS, dtype=torch.int64)
    arguments = {
        "partial_output": on_card(TOKENS, HEADS, DIM),
        "partial_lse": on_card(TOKENS, HEADS, dtype=torch.float32),
        "seq_lens": None,
        "query_start_loc": None,
        **dict.fromkeys(("peer_output_ptrs", "peer_lse_ptrs", "peer_signal_ptrs"), addresses),
        "received_output": on_card(1),
        "received_lse": on_card(1, dtype=torch.float32),
        "received_signal": on_card(1, dtype=torch.int32),
        "combined_output": on_card(TOKENS, HEADS // RANKS, DIM),
        "world_size": RANKS,
        "rank": 0,
        "max_num_tokens": TOKENS,
    }
    machine = Machine(80, has_peer_access=True)
    rules.call("_C::direct_dcp_a2a_lse_reduce", arguments | changes, machine, run=None)


def with_strides(*strides):
    return torch.empty_strided((TOKENS, HEADS, DIM), strides, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize("token_stride", [HEADS * DIM, HEADS * DIM + 8])
def test_the_direct_merge_takes_packed_heads(token_stride):
    merge(partial_output=with_strides(token_stride, DIM, 1))


@pytest.mark.parametrize(
    "strides",
    [
        pytest.param((DIM, TOKENS * DIM, 1), id="head-major"),
        pytest.param((2 * HEADS * DIM, 2 * DIM, 1), id="gaps between heads"),
        pytest.param((HEADS * DIM - 8, DIM, 1), id="tokens overlap"),
        pytest.param((HEADS * DIM + 4, DIM, 1), id="tokens misaligned"),
        pytest.param((HEADS * DIM, DIM, 0), id="values not dense"),
    ],
)
def test_the_direct_merge_refuses_other_strides(strides):
    with pytest.raises(BrokenRuleError, match=PACKED_HEADS):
        merge(partial_output=with_strides(*strides))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"partial_output": on_card(TOKENS, HEADS, DIM, dtype=torch.float32)}, "must be torch.f"),
        ({"partial_lse": on_card(HEADS, TOKENS)}, "partial_lse must have the shape"),
        ({"partial_lse": torch.empty(TOKENS, HEADS)}, "partial_lse must be on the card"),
        ({"combined_output": on_card(HEADS // RANKS, TOKENS, DIM).transpose(0, 1)}, "contiguous"),
        ({"max_num_tokens": TOKENS - 1}, "exceed the room"),
        ({"seq_lens": on_card(1, dtype=torch.int32)}, "goes with query_start_loc"),
    ],
)
def test_the_direct_merge_refuses_other_types_and_shapes(changes, words):
    with pytest.raises(BrokenRuleError, match=words):
        merge(**changes)
