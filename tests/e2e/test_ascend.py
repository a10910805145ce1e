"""The core of the Ascend backend, on the emulator unless `--backend ascend` names a card.

nightly/test_ascend.py has the rest.
"""

from collections import Counter

import pytest
import torch

from tests.e2e import npu_checks as checks
from tests.e2e import parity, w8a8
from tests.e2e.npu_checks import DEEPSEEK, FLAGS, PROMPTS, SMALL_CACHE

SAMPLES = 256
EVERY_OPTION = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.01,
    "seed": 5,
    "n": 2,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "logit_bias": {7: -100},
    "allowed_token_ids": list(range(3, 40)),
    "min_tokens": 2,
    "logprobs": 2,
    "prompt_logprobs": 2,
}


class TestDeepSeek:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(start_npu_engine, tiny_model):
        with start_npu_engine(tiny_model(**DEEPSEEK), *FLAGS, "--dtype", "float16") as engine:
            yield engine

    def test_it_runs_on_our_classes_with_a_profiled_cache(self, engine):
        [worker] = engine.ask_workers("describe")
        assert (worker["worker"], worker["runner"]) == ("AscendWorker", "NPUModelRunner")
        assert worker["attention"] == ["HWPLUGIN_ASCEND_MLA"]
        assert worker["patches_in_wrong_state"] == []
        indexable = 3 * 2**32  # layers, bytes
        assert 0.7 < worker["cache_bytes"] / min(worker["device_bytes"], indexable / 0.9) < 0.92

    def test_parity(self, engine, tiny_model):
        checks.assert_parity(engine, tiny_model(**DEEPSEEK), checks.MLA_OPERATORS)

    def test_steady_decode(self, engine, emulated_npu):
        checks.assert_steady_decode(engine)

    def test_all_sampling_options_at_once(self, engine):
        def sample():
            return [
                x["token_ids"] for x in engine.choices(PROMPTS[1], max_tokens=6, **EVERY_OPTION)
            ]

        first, second = sample()
        assert set(first + second) <= set(EVERY_OPTION["allowed_token_ids"]) - {7}
        assert first != second
        assert sample() == [first, second]
        assert "does not reproduce vLLM's seeded noise" not in engine.log
        engine.ask_workers("hash_on_the_cpu")
        assert sample() == [first, second]

    def test_unseeded_sampling_follows_the_distribution(self, engine, tiny_model):
        reference = parity.load_reference(tiny_model(**DEEPSEEK))
        top = parity.reference_logprobs(reference, PROMPTS[0])[-1].topk(4)
        choices = engine.choices(PROMPTS[0], max_tokens=1, n=SAMPLES, temperature=0.2, top_k=4)
        counts = Counter(choice["token_ids"][0] for choice in choices)
        observed = torch.tensor([counts[token] for token in top.indices.tolist()])
        expected = SAMPLES * (top.values / 0.2).softmax(0)
        assert observed.sum() == SAMPLES
        assert ((observed - expected) ** 2 / expected).sum() < 21.1  # chi-square, p = 0.0001


def test_graph_replay_of_a_gqa_model(start_npu_engine, npu, tiny_model):
    model = tiny_model("qwen3_moe")
    flags = (*FLAGS, *SMALL_CACHE, "--dtype", "float16")
    with start_npu_engine(model, *flags) as engine:
        assert "hwplugin uses graphs, which passed its check" in engine.log
        checks.assert_graph_replay(engine, model)
        if npu.chip != "310P":  # whose attention reads its lengths from the device
            checks.assert_stale_lengths_show(engine, model)
            assert engine.ask_workers("bytes_that_graph_tasks_own") == ["0"]


def test_w8a8_with_experts_and_the_cache_over_two_devices(start_npu_engine, tiny_model):
    flags = (*FLAGS, *SMALL_CACHE, "--dtype", "float16", "-tp", 2, "-dcp", 2, "-ep")
    quantised, dequantised = w8a8.quantise(tiny_model(**DEEPSEEK))
    with start_npu_engine(quantised, *flags, devices=2) as engine:
        assert "hwplugin uses the a2a DCP merge" in engine.log
        operators = checks.with_int8(checks.MLA_OPERATORS)
        checks.assert_parity(engine, dequantised, operators, "int8")
