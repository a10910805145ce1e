"""Qwen3-Next and Qwen3.5 against transformers, on host and on an NPU."""

import pytest

from tests.e2e import npu_checks, parity, speculation, tiny_models
from tests.e2e.npu_checks import PROMPTS

# Their norms add one to their weights, which the fused norms do not take in float32.
EXPERT_OPERATORS = npu_checks.MOE_OPERATORS - npu_checks.DENSE_OPERATORS | {"npu_swiglu"}
FUSED_ATTENTION = {"npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache", "npu_rotary_mul"}
# With these states, one page is two blocks of 128 tokens.
WIDE_STATES = {"linear_key_head_dim": 128, "linear_value_head_dim": 64}
FLAGS = (*npu_checks.FLAGS, "--max-num-batched-tokens", 256, "--kv-cache-memory-bytes", "256M")
[LONG] = parity.random_prompts([600], tiny_models.VOCAB_SIZE, seed=1)


def assert_a_prefix_is_reused(portable, engine, reference, prompt):
    hits = engine.metric("prefix_cache_hits_total")
    gap = portable.gap_on(engine, reference, [prompt + tail for tail in PROMPTS[:2]])
    assert gap <= portable.tolerance
    assert engine.metric("prefix_cache_hits_total") > hits


@pytest.mark.parametrize(
    ("name", "changes", "flags"),
    [("qwen3_next", WIDE_STATES, ()), ("qwen3_5_moe_text", {}, ("-tp", 2, "-ep"))],
    ids=["Qwen3-Next", "Qwen3.5 TP2 EP"],
)
def test_chunks_prefixes_and_decode(portable, tiny_model, name, changes, flags):
    model = tiny_model(name, **changes, **portable.smooth_routing)
    reference = parity.load_reference(model)
    with portable.start(model, *FLAGS, *flags) as engine:
        assert engine.ask_workers("classes_of", "DeltaNet")[0] == ["TorchDeltaNet"]
        with portable.expecting(engine, EXPERT_OPERATORS | FUSED_ATTENTION):
            assert portable.gap_on(engine, reference, [*PROMPTS, LONG]) <= portable.tolerance
        assert_a_prefix_is_reused(portable, engine, reference, LONG)
        portable.assert_steady_decode(engine)
        portable.plant(engine, "keep_stale_linear_states")
        assert portable.gap_on(engine, reference, PROMPTS[:2] * 8, 1) > portable.tolerance


@pytest.mark.parametrize(
    ("name", "method", "flags"),
    [
        ("qwen3_5_moe_text", "mtp", ()),
        ("qwen3_next", "mtp", ("-tp", 2, "--no-enable-prefix-caching")),
    ],
    ids=["Qwen3.5", "Qwen3-Next TP2 uncached"],
)
def test_drafts(portable, tiny_model, name, method, flags):
    model = speculation.with_qwens_mtp(tiny_model(name))
    reference = parity.load_reference(model)
    # Each of these passes the end of a block while it drafts.
    prompts = [LONG[start : start + length] for start, length in enumerate(range(245, 256, 2))]
    with portable.start(model, *FLAGS, *speculation.flags(method), *flags) as engine:
        answers = engine.greedy([*PROMPTS[:2], *prompts], 24)
        assert portable.gap(parity.errors(reference, answers)) <= portable.tolerance
        speculation.assert_some_drafts_stood_and_some_fell(engine)
        if not flags:
            for answer in answers[2:]:
                whole = answer["prompt_token_ids"] + answer["token_ids"]
                assert_a_prefix_is_reused(portable, engine, reference, whole)
        portable.assert_steady_decode(engine, new_tokens=32)
        portable.plant(engine, "ignore_rejections")
        assert portable.gap_on(engine, reference, prompts[:2], 24) > portable.tolerance


def test_data_parallel_experts(portable, tiny_model, hosts):
    """An idle engine runs dummy steps beside a busy one, and those must spare its cached states."""
    model = tiny_model("qwen3_5_moe_text", **portable.smooth_routing)
    reference = parity.load_reference(model)
    flags = ("-dp", 2, "-ep", "--api-server-count", 1)
    with portable.start(model, *FLAGS, *flags, devices=2, host=hosts[0]) as engine:
        assert portable.gap_on(engine, reference, [*PROMPTS, LONG, LONG]) <= portable.tolerance
        assert min(engine.metric_by_engine("request_success_total").values()) > 0
        assert portable.gap_on(engine, reference, PROMPTS[:1], 24) <= portable.tolerance
        assert_a_prefix_is_reused(portable, engine, reference, LONG)


@pytest.mark.host_only
def test_a_pipeline_that_preempts(start_engine, tiny_model):
    layers = ["linear_attention", "full_attention"] * 2
    model = tiny_model("qwen3_next", layer_types=layers)
    few_pages = ("--num-gpu-blocks-override", 24, "--max-model-len", 256)
    with start_engine(
        model, *tiny_models.FLAGS, "--dtype", "float32", "-pp", 2, *few_pages
    ) as engine:
        answers = engine.greedy([LONG[start : start + 60] for start in range(6)], 60)
        parity.assert_parity(parity.load_reference(model), answers)
        assert engine.metric("num_preemptions_total")
