"""FP8 and int4 checkpoints against transformers on their decoded weights."""

import pytest

from tests.e2e import npu_checks, speculation
from tests.e2e.engine import SMOLLM2
from tests.e2e.npu_checks import DENSE_OPERATORS, MLA_OPERATORS, MOE_OPERATORS, TOLERANCES
from tests.e2e.quantised import checks, decoded, llmcompressor, msmodelslim, published

WEIGHT_ONLY = {"npu_weight_quant_batchmatmul"}
MEASURING = ("--worker-cls", "tests.e2e.quantised.measuring.MeasuringWorker")


def flags_of(layout):
    return (*npu_checks.FLAGS, "-tp", layout.get("tp", 1), *["-ep"] * layout.get("ep", False))


def assert_served(portable, folder, reference, layout, operators, fault, *flags):
    """test_fp8_accuracy.py has the cost of rounding FP8 to int8. Here the reference shares it."""
    if portable.is_exact:
        with portable.start(folder, *flags_of(layout), *flags) as engine:
            checks.assert_parity_on_host(engine, reference)
        return
    tolerance = portable.tolerance
    with portable.start(folder, *flags_of(layout), *flags, *MEASURING) as engine:
        assert "more memory than planned" not in engine.log
        if "converts FP8 weights to int8" in engine.log:
            decoded.round_to_int8(reference)
        checks.assert_the_planner_sizes_it(engine, folder, **layout)
        checks.assert_floats_stayed_within_a_layer(engine, reference)
        with portable.expecting(engine, operators):
            assert portable.gap_on(engine, reference) <= tolerance
        portable.assert_steady_decode(engine)
        portable.plant(engine, fault)
        assert portable.gap_on(engine, reference, npu_checks.PROMPTS[1:3]) > tolerance


@pytest.mark.parametrize(
    ("name", "layout", "operators", "fault"),
    [
        ("int4 experts", {"tp": 2, "ep": True}, MOE_OPERATORS, "swap_nibbles"),
        ("int4 with zeros", {"tp": 2}, MOE_OPERATORS | WEIGHT_ONLY, "negate_weight_offsets"),
        ("block fp8", {"tp": 2, "ep": True}, MOE_OPERATORS | WEIGHT_ONLY, "reverse_weight_scales"),
    ],
    ids=["int4 experts TP2 EP", "int4 with zeros TP2", "block fp8 TP2 EP"],
)
def test_what_llmcompressor_wrote(portable, tmp_path, name, layout, operators, fault):
    folder = llmcompressor.RECIPES[name]()
    reference = decoded.reference(folder, tmp_path, llmcompressor.decode(folder))
    assert_served(portable, folder, reference, layout, operators, fault)


@pytest.mark.parametrize(
    ("name", "model", "layout", "operators", "fault"),
    [
        ("fp8", npu_checks.DEEPSEEK, {}, MLA_OPERATORS, "reverse_weight_scales"),
        ("gptq", {"name": "minimax_m2"}, {}, MOE_OPERATORS, "swap_nibbles"),
        ("awq", {"name": "qwen3"}, {"tp": 2}, DENSE_OPERATORS, "negate_weight_offsets"),
    ],
    ids=["DeepSeek FP8", "MiniMax GPTQ", "AWQ TP2"],
)
def test_published_forms(portable, tiny_model, tmp_path, name, model, layout, operators, fault):
    folder = tmp_path / "model"
    floats = published.write(tiny_model(**model), folder, name)
    reference = decoded.reference(folder, tmp_path, floats)
    named = ("--quantization", name)  # as a command line for a GPU may
    assert_served(portable, folder, reference, layout, operators | WEIGHT_ONLY, fault, *named)


@pytest.mark.parametrize(
    ("model", "add_draft"),
    [
        (npu_checks.GLM_SPARSE, speculation.with_mtp),
        ({"name": "qwen3_5_moe_text"}, speculation.with_qwens_mtp),
    ],
    ids=["GLM-5", "Qwen3.5"],
)
def test_fp8_with_a_quantised_draft(portable, tiny_model, tmp_path, model, add_draft):
    folder = tmp_path / "model"
    floats = published.write(add_draft(tiny_model(**model)), folder, "fp8")
    reference = decoded.reference(folder, tmp_path, floats)
    with portable.start(folder, *npu_checks.FLAGS, *speculation.flags("mtp")) as engine:
        assert engine.log.count("hwplugin read a quantised checkpoint") == 2
        assert ("converts FP8 weights to int8" in engine.log) != portable.is_exact
        assert "more memory than planned" not in engine.log
        tolerance = portable.tolerance if portable.is_exact else TOLERANCES["int8"]
        assert portable.gap_on(engine, reference, npu_checks.PROMPTS[:2], 40) <= tolerance
        speculation.assert_some_drafts_stood_and_some_fell(engine)


@pytest.mark.parametrize("name", ["int4 experts", "int4 with zeros", "block fp8"])
def test_eplb_moves_the_scales_with_their_experts(portable, tmp_path, name):
    folder = llmcompressor.RECIPES[name](**portable.smooth_routing)
    reference = decoded.reference(folder, tmp_path, llmcompressor.decode(folder))
    with portable.start(folder, *npu_checks.FLAGS, *npu_checks.EPLB_FLAGS) as engine:
        if "converts FP8 weights to int8" in engine.log:
            decoded.round_to_int8(reference)
        before = engine.ask_workers("local_experts")
        assert portable.gap_on(engine, reference, npu_checks.PROMPTS[:3], 32) <= portable.tolerance
        assert engine.ask_workers("local_experts") != before
        assert portable.gap_on(engine, reference) <= portable.tolerance


@pytest.mark.host_only
def test_dynamic_w8a8_is_decoded_on_host(start_engine, tmp_path):
    folder = llmcompressor.RECIPES["w8a8"]()
    reference = decoded.reference(folder, tmp_path, llmcompressor.decode(folder))
    with start_engine(folder, *npu_checks.FLAGS, "--dtype", "float32") as engine:
        checks.assert_parity_on_host(engine, reference)


@pytest.mark.parametrize("tool", ["llmcompressor", "msmodelslim"])
def test_a_real_model_answers(portable, tool):
    if tool == "llmcompressor":
        folder = llmcompressor.quantise(SMOLLM2, llmcompressor.int4(32))
    else:
        folder = msmodelslim.quantise_llama(SMOLLM2, [msmodelslim.linear("W8A8_DYNAMIC", "*_proj")])
    with portable.start(folder, "--max-model-len", 256, "--max-num-seqs", 2) as engine:
        assert sum(checks.matrices_read(engine)) == 210
        answer = engine.chat("What is the capital of France?", temperature=0, max_tokens=12)
        assert "Paris" in answer
