"""Parity on a tiny model with MLA and experts. nightly/test_tiny_models.py has the others."""

import pytest

from tests.e2e import parity
from tests.e2e.tiny_models import FLAGS, PROMPT_LENGTHS, VOCAB_SIZE

pytestmark = pytest.mark.host_only

NEW_TOKENS = 20
PROMPTS = parity.random_prompts(PROMPT_LENGTHS, VOCAB_SIZE)
MLA_PATHS = {"torch": "HWPLUGIN_TORCH_MLA", "triton": "HWPLUGIN_TRITON_MLA"}


def assert_mla_parity_in_float32(start_engine, tiny_model, name, path):
    model = tiny_model(name)
    reference = parity.load_reference(model)
    with start_engine(model, *FLAGS, "--dtype", "float32", HWPLUGIN_MLA_BACKEND=path) as engine:
        assert engine.ask_workers("describe")[0]["attention"] == [MLA_PATHS[path]]
        assert ("matches its reference" in engine.log) == (path == "triton")
        parity.assert_parity(reference, engine.greedy(PROMPTS, NEW_TOKENS))

        sharing_a_prefix = [PROMPTS[-1][:100] + prompt for prompt in PROMPTS[:3]]
        parity.assert_parity(reference, engine.greedy(sharing_a_prefix, 4))
        assert engine.metric("prefix_cache_hits_total") >= 3 * 96

        with engine.planted_fault():
            faulty = parity.errors(reference, engine.greedy(PROMPTS[:2], 4))
        assert faulty.max() > parity.FLOAT32_TOLERANCE


def test_mla_parity_in_float32(start_engine, tiny_model):
    assert_mla_parity_in_float32(start_engine, tiny_model, "deepseek_v2", "torch")
