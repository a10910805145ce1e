"""Speculation changes no output. nightly/test_speculation.py has MTP, layouts and more models."""

import pytest

from tests.e2e import layouts, parity, speculation
from tests.e2e.speculation import PROMPTS, tokens

pytestmark = pytest.mark.host_only

SEEDED = {
    "temperature": 0.7,
    "top_k": 20,
    "seed": 3,
    "n": 2,
    "repetition_penalty": 1.05,
    "presence_penalty": 0.1,
    "max_tokens": 30,
    "ignore_eos": True,
}


def outputs(engine):
    return speculation.answers(engine), engine.choices(PROMPTS[2], **SEEDED)


@pytest.fixture(scope="module")
def model(tiny_model):
    return speculation.with_mtp(tiny_model("deepseek_v3"))


@pytest.fixture(scope="module")
def plain(start_engine, model):
    with start_engine(model, *layouts.FLAGS) as engine:
        return outputs(engine)


def assert_no_output_changes(start_engine, model, plain, *flags, **settings):
    with start_engine(model, *layouts.FLAGS, *flags, **settings) as engine:
        greedy, seeded = outputs(engine)
        assert (tokens(greedy), tokens(seeded)) == tuple(map(tokens, plain))
        parity.assert_parity(parity.load_reference(model), greedy)
        speculation.assert_some_drafts_stood_and_some_fell(engine)
        speculation.assert_a_padded_prompt_is_echoed(engine)


def test_ngram_speculation(start_engine, model, plain):
    assert_no_output_changes(start_engine, model, plain, *speculation.flags("ngram"))
