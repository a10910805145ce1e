"""The planner against what `check --verify` gave for our own configs, with vLLM 0.35.0 on an H100.

The card was simulated. The nightly `test_planner.py` asks vLLM afresh, which takes minutes.
"""

import pytest

from hwplugin.topology.machines.devices import GIB
from tests.ut.topology.configs import INVENTED, verdict


@pytest.mark.parametrize(
    ("name", "layout", "weights_gib", "token_bytes"),
    [
        ("mla", {"tp": 8}, 1.0638, 11520),
        ("mla", {"tp": 2, "pp": 3}, 1.6895, 4608),
        ("sliding", {"tp": 2}, 1.0784, 20480),
        ("hybrid", {"tp": 2}, 6.9095, 1536),
        ("vision", {"tp": 2}, 1.0059, 20480),
        ("sparse", {"tp": 8, "ep": True}, 1.1059, 12180),
        ("mla fp8", {"tp": 4}, 1.0804, 11520),
        ("moe awq", {"tp": 4, "ep": True}, 0.8148, 10240),
        ("moe int4", {"tp": 2}, 1.6199, 20480),
        ("mla w8a8", {"tp": 2, "dp": 4}, 0.8677, 11520),
    ],
    ids=str,
)
def test_sizes_are_those_that_vllm_built(name, layout, weights_gib, token_bytes):
    ours = verdict(INVENTED[name], **layout)
    assert ours.is_valid
    assert ours.memory.weights / GIB == pytest.approx(weights_gib, rel=0.02)
    assert ours.memory.token_bytes == token_bytes


@pytest.mark.parametrize(("name", "tp", "cause"), [("mla", 3, "heads"), ("mla fp8", 16, "128")])
def test_what_vllm_could_not_build_is_refused(name, tp, cause):
    ours = verdict(INVENTED[name], tp=tp)
    assert not ours.is_valid
    assert any(cause in problem.message for problem in ours.problems)
