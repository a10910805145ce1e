"""What the default and the nightly tests of ModelSlim checkpoints both check."""

import re

import pytest

from hwplugin.topology.models.config import find_model
from tests.e2e import layouts, parity
from tests.ut.topology.configs import verdict


def matrices_read(engine):
    """How many stayed integers, and how many were decoded, in the first model of the first rank."""
    found = re.search(r"(\d+) matrices stay integers, (\d+) were decoded", engine.log)
    return int(found[1]), int(found[2])


def assert_parity_on_host(engine, reference):
    kept, decoded = matrices_read(engine)
    assert kept == 0 < decoded
    parity.assert_parity(reference, engine.greedy(layouts.PROMPTS, 8))


def assert_the_planner_sizes_it(engine, folder, **layout):
    planned = verdict(find_model(str(folder)).read(), "ascend-910b", **layout).memory.weights
    held = max(map(int, engine.ask_workers("parameter_bytes")))
    print(f"the planner is {planned / held - 1:+.2%} from the {held} bytes that the engine holds")
    assert planned == pytest.approx(held, rel=0.02)


def assert_floats_stayed_within_a_layer(engine, reference):
    """Beyond those that the loaded model keeps, which the planner's figure bounds."""
    layer = sum(weight.numel() for weight in reference.model.layers[-1].parameters())
    ranks = engine.ask_workers("floats_while_loading")
    assert all(rank["kept"] >= reference.lm_head.weight.numel() // len(ranks) for rank in ranks)
    passing = max(rank["passing"] for rank in ranks)
    print(f"loading held {passing} further floats at most, and a layer has {layer} weights")
    assert passing < layer
