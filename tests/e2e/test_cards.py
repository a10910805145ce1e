"""MLA, layouts, speculation and graphs, in the half precision that cards serve.

nightly/test_cards.py runs these bodies on host, which has tighter float32 tests by default.
"""

import pytest
import torch

from tests.e2e import card_checks as checks
from tests.e2e import cards, lora, parity, speculation
from tests.e2e.card_checks import NEW_TOKENS, PROMPTS, TOLERANCES, mean_gap
from tests.e2e.engine import SMOLLM2
from tests.e2e.tiny_models import VOCAB_SIZE

pytestmark = pytest.mark.skipif(
    "config.getoption('--backend') == 'host'", reason="on host, these run nightly"
)

LONG_CONTEXT, LONG_CONTEXT_WITHOUT_CARDS = 16384, 1024
# Some are the size of a graph, and some are padded to one.
LOOP_BATCHES = (1, 2, 3, 8, 5, 1, 7, 4)
# Sharper attention magnifies rounding: 0.06 at most in bfloat16 on host, and 0.35 with the fault.
LONG_TOLERANCE_FACTOR = 3
# Rounding, and the indexer's fp8 keys, swap some of the last tokens that it chooses.
SWAPPED_TOKENS_TOLERANCE = 0.15


@pytest.fixture
def start(start_engine, target, tiny_model):
    def start_setup(setup, *flags, **settings):
        flags = (*setup.flags_on(target), *flags)
        return start_engine(setup.folder(tiny_model), *flags, **setup.settings | settings)

    return start_setup


@pytest.fixture
def reference_of(tiny_model):
    return lambda setup: parity.load_reference(setup.folder(tiny_model))


@pytest.fixture
def tolerance(target):
    return TOLERANCES[target.mla_dtype]


@pytest.fixture(scope="module")
def long_references():
    """By model folder. One is built only once an engine is up, so that a skip stays quick."""
    return {}


def test_mla_agrees_with_the_plugin_off(start, target, reference_of, tolerance):
    """vLLM cannot serve the other targets alone, so there the second engine uses plain torch."""
    off = {"HWPLUGIN_BACKEND": "off"} if target.backend == "cuda" else {}
    reference = reference_of(cards.PLAIN)
    with start(cards.PLAIN) as engine:
        assert engine.ask_workers("describe")[0]["worker"] == target.classes[0]
        ours = checks.assert_parity(engine, reference, tolerance)
    with start(cards.PLAIN, **off or {"HWPLUGIN_MLA_BACKEND": "torch"}) as engine:
        [worker] = engine.ask_workers("describe")
        assert (worker["worker"] == "Worker") == bool(off)
        assert worker["patches_in_wrong_state"] == []
        assert ("hwplugin uses" in engine.log) != bool(off)
        checks.assert_agreement(ours, checks.assert_parity(engine, reference, tolerance), tolerance)


def test_graphs_agree_with_eager(start, target, reference_of, tolerance):
    if target.backend == "host":
        pytest.skip("host has no graphs")
    reference, answers = reference_of(cards.PLAIN), []
    for setup in (cards.PLAIN, cards.EAGER):
        with start(setup) as engine:
            engine.ask_workers("count_replays")
            answers.append(checks.assert_parity(engine, reference, tolerance))
            engine.greedy(checks.PROMPTS[1:3], NEW_TOKENS)  # a planted fault's round may be eager
            [replays] = engine.ask_workers("replays")
        print(f"replays by tokens: {replays}")
        # Each of three rounds decodes for longer than it prefills.
        assert sum(replays.values()) >= 2 * NEW_TOKENS if setup is cards.PLAIN else replays == {}
    checks.assert_agreement(*answers, tolerance)


@pytest.mark.parametrize("name", cards.TRITON)
def test_our_kernel(start, target, reference_of, tolerance, name):
    """Also on cards that would get one of vLLM's."""
    if target.backend == "ascend":
        pytest.skip("Ascend runs no Triton")
    with start(cards.TRITON[name]) as engine:
        for worker in engine.ask_workers("describe"):
            assert worker["attention"] == ["HWPLUGIN_TRITON_MLA"]
        assert "matches its reference" in engine.log
        checks.assert_parity(engine, reference_of(cards.TRITON[name]), tolerance)


@pytest.mark.parametrize("name", cards.LAYOUTS)
def test_layout(start, reference_of, tolerance, name):
    with start(cards.LAYOUTS[name]) as engine:
        assert "failed its start-up check" not in engine.log
        checks.assert_parity(engine, reference_of(cards.LAYOUTS[name]), tolerance)


@pytest.mark.parametrize("name", cards.SPARSE)
def test_sparse_mla(start, reference_of, tolerance, name):
    """Tightly where every token is chosen, and then where the context is twice the choice."""
    long = parity.random_prompts([2 * cards.TOP_K], VOCAB_SIZE, seed=1)
    # On host, the fault could not change a packed weight.
    with start(cards.SPARSE[name], HWPLUGIN_HOST_PACK_WEIGHTS="0") as engine:
        reference = reference_of(cards.SPARSE[name])
        assert "failed its start-up check" not in engine.log
        checks.assert_parity(engine, reference, tolerance)
        assert mean_gap(reference, engine.greedy(long, NEW_TOKENS)) <= SWAPPED_TOKENS_TOLERANCE
        engine.ask_workers("choose_the_worst_tokens")
        engine.server.request("/reset_prefix_cache", b"")
        assert mean_gap(reference, engine.greedy(long, NEW_TOKENS)) > 2 * SWAPPED_TOKENS_TOLERANCE


@pytest.mark.parametrize("name", cards.SPECULATION)
def test_speculation(start, reference_of, tolerance, name):
    """In half precision a near tie may fall either way, so the check is teacher-forced."""
    with start(cards.SPECULATION[name]) as engine:
        answers = speculation.answers(engine)
        assert mean_gap(reference_of(cards.SPECULATION[name]), answers) <= tolerance
        speculation.assert_some_drafts_stood_and_some_fell(engine)


@pytest.mark.parametrize("merge", cards.MERGES)
def test_long_context_dcp_loop(start, target, tiny_model, long_references, tolerance, merge):
    """Batches of changing size follow each other, so that the merge's buffers are used again."""
    if merge == "peer" and target.backend == "ascend":
        pytest.skip("Ascend has no peer merge")
    length = LONG_CONTEXT if target.is_hardware else LONG_CONTEXT_WITHOUT_CARDS
    [context] = parity.random_prompts([length], VOCAB_SIZE)
    model = cards.MERGES[merge].folder(tiny_model)
    tolerance *= LONG_TOLERANCE_FACTOR
    with start(cards.MERGES[merge]) as engine:
        assert merge == "auto" or f"hwplugin uses the {merge} DCP merge" in engine.log
        if model not in long_references:
            long_references[model] = checks.LongReference(model, context)

        def gap(batch, seed):
            endings = parity.random_prompts(range(1, 9 * batch, 9), VOCAB_SIZE, seed)
            answers = engine.greedy([context + ending for ending in endings], NEW_TOKENS)
            return mean_gap(long_references[model], answers)

        assert max(gap(batch, seed) for seed, batch in enumerate(LOOP_BATCHES)) <= tolerance
        with engine.planted_fault():
            assert gap(1, 0) > tolerance


@pytest.mark.cuda_only
def test_lora(start, tiny_model, reference_of, tolerance, tmp_path):
    base = cards.LORA.folder(tiny_model)
    adapter, merged = lora.write(base, tmp_path)
    with start(cards.LORA, "--lora-modules", f"adapter={adapter}") as engine:
        checks.assert_adapted(engine, "adapter", base, merged, tolerance)
        # The same prompts again, which must not meet the adapter's cache.
        assert mean_gap(reference_of(cards.LORA), engine.greedy(PROMPTS, NEW_TOKENS)) <= tolerance


@pytest.mark.cuda_only
def test_embeddings(start_engine):
    with start_engine(SMOLLM2, *cards.EMBEDDING_FLAGS) as engine:
        rows = engine.server.post("/v1/embeddings", input=checks.TEXTS)["data"]
    checks.assert_embeddings(torch.tensor([row["embedding"] for row in rows]), SMOLLM2)


@pytest.mark.cuda_only
def test_sleep_and_wake(start, reference_of, tolerance):
    with start(cards.SLEEP) as engine:
        freed = checks.freed_by_sleep(engine, reference_of(cards.SLEEP), tolerance, level=1)
    assert min(freed) > 0.9 * cards.CACHE_BYTES
