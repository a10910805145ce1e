"""The edges at which a layer leaves a fused operator."""

import pytest
import torch

from hwplugin.backends.ascend.operators import contracts

GQA = {"heads": 64, "kv_heads": 1, "dim": 128, "window": None, "soft_cap": None}
PROLOG = {"hidden": 8192, "rank": 1536, "heads": 128, "head_dim": 128, "dtype": torch.bfloat16}
ROTARY = {"heads": 999, "dim": 894, "amplitude": 1.0}
LINEAR = {"inputs": 65535, "outputs": 65535, "is_mla_projection": False}
GATING = {"experts": 192, "groups": 64, "scoring": "sigmoid", "has_bias": True, "renormalize": True}


@pytest.mark.parametrize(
    ("rule", "taken", "change", "reason"),
    [
        (contracts.against_gqa, GQA, {"heads": 65}, "65 query heads"),
        (contracts.against_gqa, GQA, {"heads": 512, "kv_heads": 512}, "512 key heads"),
        (contracts.against_gqa, GQA, {"dim": 96}, "head size is 96"),
        (contracts.against_gqa, GQA, {"window": 4096}, "sliding window"),
        (contracts.against_gqa, GQA, {"soft_cap": 50.0}, "caps its logits"),
        (contracts.against_mla_decode, {"head_size": 576}, {"head_size": 320}, "320 values"),
        (contracts.against_prolog, PROLOG, {"dtype": torch.float16}, "not in bfloat16"),
        (contracts.against_prolog, PROLOG, {"hidden": 9216}, "hidden size is 9216"),
        (contracts.against_prolog, PROLOG, {"rank": None}, "q_lora_rank None"),
        (contracts.against_prolog, PROLOG, {"heads": 96}, "96 heads"),
        (contracts.against_rotary, ROTARY, {"heads": 1000}, "1000 heads"),
        (contracts.against_rotary, ROTARY, {"dim": 896}, "of 896"),
        (contracts.against_rotary, ROTARY, {"amplitude": 1.14}, "exceed 1"),
        (contracts.against_int8_linear, LINEAR, {"outputs": 65536}, "to 65536"),
        (contracts.against_int8_linear, LINEAR, {"is_mla_projection": True}, "kv_b_proj"),
        (contracts.against_gating, GATING, {"experts": 128}, "of 2 experts"),
        (contracts.against_gating, GATING, {"experts": 195, "groups": 65}, "65 group"),
        (contracts.against_gating, GATING, {"renormalize": False}, "not renormalised"),
        (contracts.against_gating, GATING, {"scoring": "softmax"}, "have a bias"),
    ],
)
def test_one_step_past_a_limit_has_a_reason(rule, taken, change, reason):
    assert rule(**taken) is None
    assert reason in rule(**taken | change)
