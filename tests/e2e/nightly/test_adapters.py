"""LoRA, EAGLE-3 and gpt-oss's sinks against transformers, on host and on an NPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e import lora, npu_checks, parity, speculation
from tests.e2e.npu_checks import DENSE_OPERATORS, FLAGS, MOE_OPERATORS, PROMPTS

LAYOUTS = pytest.mark.parametrize("layout", [(), ("-tp", 2)], ids=["alone", "TP2"])


@pytest.mark.parametrize(
    ("flags", "settings"),
    [((), {"HWPLUGIN_ASCEND_GRAPHS": "1"}), (("-tp", 2, "--fully-sharded-loras"), {})],
    ids=["alone", "TP2"],
)
def test_two_adapters_and_none_in_one_batch(portable, tiny_model, tmp_path, flags, settings):
    model = tiny_model("qwen3")
    written = {name: lora.write(model, tmp_path / name, seed) for seed, name in enumerate("ab")}
    references = {name: parity.load_reference(merged) for name, (_, merged) in written.items()}
    references["base"] = parity.load_reference(model)
    adapters = [f"{name}={adapter}" for name, (adapter, _) in written.items()]
    flags += ("--enable-lora", "--max-loras", 2, "--lora-modules", *adapters)
    with portable.start(model, *FLAGS, "--served-model-name", "base", *flags, **settings) as engine:
        with portable.expecting(engine, DENSE_OPERATORS), ThreadPoolExecutor(3) as pool:
            answers = pool.map(lambda name: engine.greedy(PROMPTS, 8, model=name), references)
            answers = dict(zip(references, answers, strict=True))
        for name, reference in references.items():
            assert portable.gap(parity.errors(reference, answers[name])) <= portable.tolerance
        assert portable.gap(parity.errors(references["b"], answers["a"])) > portable.tolerance
        if not settings:
            portable.assert_steady_decode(engine, model="a")


@LAYOUTS
def test_eagle3(portable, tiny_model, layout):
    model, draft = speculation.with_eagle3(tiny_model("qwen3", num_hidden_layers=8))
    drafts = speculation.flags("eagle3", model=str(draft))
    with portable.start(model, *FLAGS, *drafts, *layout) as engine:
        with portable.expecting(engine, DENSE_OPERATORS):
            answers = engine.greedy(speculation.PROMPTS, speculation.NEW_TOKENS)
        assert (
            portable.gap(parity.errors(parity.load_reference(model), answers)) <= portable.tolerance
        )
        speculation.assert_some_drafts_stood_and_some_fell(engine)
        portable.assert_steady_decode(engine, new_tokens=32)


@pytest.mark.parametrize("layout", [(), ("-tp", 2, "-ep")], ids=["alone", "TP2 EP"])
def test_sinks_and_gpt_osss_experts(portable, tiny_model, layout):
    model = tiny_model("gpt_oss", **portable.smooth_routing)
    reference = parity.load_reference(model)
    in_torch = {"npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache", "npu_rotary_mul"}
    with portable.start(model, *FLAGS, *layout) as engine:
        with portable.expecting(engine, MOE_OPERATORS - in_torch - {"npu_swiglu"}):
            assert portable.gap_on(engine, reference) <= portable.tolerance
        portable.assert_steady_decode(engine)
        portable.plant(engine, "drop_sinks")
        assert portable.gap_on(engine, reference, npu_checks.PROMPTS[:2]) > portable.tolerance
