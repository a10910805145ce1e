"""How the self-test judges, and that it leaves no Ascend operator out."""

import math
import re

import pytest
import torch

from hwplugin.diagnostics.selftest import ascend, atlas_310p, gaps, runner
from tests.environment import REPOSITORY

# The graph items call these. None of them computes a value.
GRAPH_HELPERS = {
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
}


# An engine tries these at start-up, on the group and the buffer that they need.
COLLECTIVE = {"npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"}


def operators_in(pattern):
    source = "".join(x.read_text() for x in (REPOSITORY / "hwplugin/backends/ascend").glob(pattern))
    names = set(re.findall(r"\b(?:torch_npu|torch\.ops\.npu)\.(_?npu_\w*)", source))
    return names - GRAPH_HELPERS - COLLECTIVE


def ascend_operators():
    return operators_in("operators/*.py")


def operators_named(items):
    named = set().union(*map(runner.operators_of, items))
    return {name for name in named if not name.startswith("torch_")}


def test_every_ascend_operator_has_an_item():
    """The nightly tests plant a fault in each, to show that its item really calls it."""
    assert operators_named(ascend.CHECKS) == ascend_operators()
    assert operators_named(atlas_310p.CHECKS) - ascend_operators() == (
        operators_in("atlas_310p/*.py") - ascend_operators()
    )


@pytest.mark.parametrize(
    ("actual", "error"),
    [
        ([[100, 1], [0, 0]], 0),
        ([[100, 2], [0, 0]], 0.01),
        ([[100, 1], [0, 0.5]], 0.5),
        ([[100, math.nan], [0, 0]], math.inf),
        ([[100, 1]], math.inf),
    ],
)
def test_an_error_is_a_share_of_its_own_row(actual, error):
    expected = torch.tensor([[100.0, 1], [0, 0]])
    gap = gaps.relative("output", torch.tensor(actual), expected, torch.float32)
    assert gap.error == pytest.approx(error)


def test_an_infinity_must_be_met_exactly():
    empty = torch.tensor([-math.inf])
    assert gaps.absolute("LSE", empty, empty).error == 0
    assert gaps.absolute("LSE", -empty, empty).error == math.inf
    assert gaps.absolute("LSE", torch.zeros(1), empty).error == math.inf


def test_a_small_error_where_none_is_allowed_is_the_worst():
    found = [gaps.Gap("a", 0, 0), gaps.Gap("b", 0.5, 1), gaps.Gap("c", 1e-9, 0)]
    assert max(found, key=gaps.Gap.share_of_tolerance).what == "c"
