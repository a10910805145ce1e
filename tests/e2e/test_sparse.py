"""Sparse MLA on host. The longest prompt is over five times the indexer's top-k."""

from itertools import pairwise

import pytest

from tests.e2e import layouts, parity, tiny_models

pytestmark = pytest.mark.host_only

PATHS = {"torch": "HWPLUGIN_TORCH_SPARSE_MLA", "triton": "HWPLUGIN_TRITON_SPARSE_MLA"}
STEP_TOKENS = dict(pairwise(tiny_models.FLAGS))["--max-num-batched-tokens"]
TP = ("-tp", 2)
DCP = ("-tp", 2, "-dcp", 2)


def assert_scoring_is_shared(engine, model, flags):
    """The TP ranks that hold the same keys each score an equal share of a prompt's rows."""
    sizes = dict(pairwise(flags))
    holders = sizes.get("-tp", 1) // sizes.get("-dcp", 1)
    prompts = parity.random_prompts([2 * STEP_TOKENS], 500, seed=2)
    engine.ask_workers("watch_scoring")
    parity.assert_parity(parity.load_reference(model), engine.greedy(prompts, 2))
    by_rank = [scored for scored in engine.ask_workers("scored_rows") if scored]
    print(f"rows scored in two steps of {STEP_TOKENS} and one of decode: {by_rank}")
    assert len(by_rank) >= sizes.get("-tp", 1)
    for scored in by_rank:
        indexers = len(scored) // 3
        assert scored == [STEP_TOKENS // holders] * 2 * indexers + [1] * indexers


def assert_sparse_parity(start_engine, model, path, flags, **settings):
    with start_engine(
        model, *layouts.FLAGS, *flags, HWPLUGIN_MLA_BACKEND=path, **settings
    ) as engine:
        assert all(
            worker["attention"] == [PATHS[path]] for worker in engine.ask_workers("describe")
        )
        assert ("kernels match their reference" in engine.log) == (path == "triton")
        layouts.assert_parity(engine, model, new_tokens=6)
        assert_scoring_is_shared(engine, model, flags)

        engine.ask_workers("attend_densely")
        unseen = parity.random_prompts([130], 500, seed=1)
        dense = parity.errors(parity.load_reference(model), engine.greedy(unseen, 2)).max()
        print(f"with dense attention: {dense:.2f}")
        assert dense > 10 * parity.FLOAT32_TOLERANCE


def test_parity(start_engine, tiny_model):
    """The nightly tests have the other models, paths and layouts."""
    assert_sparse_parity(start_engine, tiny_model("deepseek_v32"), "torch", TP)
