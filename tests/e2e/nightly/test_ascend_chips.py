"""The A3, the 310P and the 950. `--chip` runs the other engine tests on one of the first two."""

from collections import Counter

import pytest
import torch

from hwplugin.errors import HwpluginError
from tests.e2e import npu_checks as checks
from tests.e2e import parity, vision, w8a8
from tests.e2e.engine import SMOLLM2
from tests.e2e.npu_checks import DEEPSEEK, PROMPTS, TOLERANCES
from tests.e2e.targets import EMULATED_CHIPS

FLAGS = (*checks.FLAGS, *checks.SMALL_CACHE)
SAMPLES = 256
DECODE_OPERATORS = {
    "A2": "npu.npu_fused_infer_attention_score",
    "A3": "npu.npu_fused_infer_attention_score",
    "310P": "atb._npu_paged_attention",
}
DENSE_ON_310P = {
    "_npu_paged_attention",
    "_npu_paged_attention_splitfuse_v2",
    "_npu_reshape_and_cache",
    "npu_add_rms_norm",
    "npu_apply_rotary_pos_emb",
    "npu_rms_norm",
    "npu_swiglu",
}
ROUTING = {"npu_moe_init_routing_v2", "npu_moe_token_unpermute"}


@pytest.fixture
def start_on(start_npu_engine, emulated_npu):
    def start(chip, model, *flags, **settings):
        settings |= emulated_npu.settings(soc=EMULATED_CHIPS[chip])
        return start_npu_engine(model, *flags, **settings)

    return start


@pytest.mark.parametrize("chip", DECODE_OPERATORS)
def test_smollm2_answers_with_fused_attention(start_on, chip):
    """Fewer requests only so that fewer graphs are captured."""
    flags = ("--max-num-seqs", 4)
    with start_on(chip, SMOLLM2, *flags, VLLM_WORKER_MULTIPROC_METHOD="spawn") as engine:
        before = engine.ask_workers("operator_totals")[0]
        answer = engine.chat("What is the capital of France?", max_tokens=12, temperature=0)
        after = engine.ask_workers("operator_totals")[0]
        assert "an attention layer in plain torch" not in engine.log
        assert "hwplugin uses graphs" in engine.log
    assert "Paris" in answer
    assert after[DECODE_OPERATORS[chip]] - before[DECODE_OPERATORS[chip]] >= 30 * 5


@pytest.mark.parametrize(
    ("name", "is_int8", "layout", "operators"),
    [
        ("qwen3", False, ("-tp", 2), set()),
        ("qwen3_moe", False, ("-tp", 2, "-ep"), ROUTING | {"npu_grouped_matmul"}),
        (
            "qwen3_moe",
            True,
            ("-tp", 2),
            ROUTING | checks.INT8_OPERATORS | {"npu_quant_grouped_matmul_dequant"},
        ),
    ],
    ids=["dense", "experts", "w8a8 experts"],
)
def test_a_310p_serves(start_on, tiny_model, name, is_int8, layout, operators):
    served = model = tiny_model(name)
    if is_int8:
        served, model = w8a8.quantise(model)
    with start_on("310P", served, *FLAGS, *layout) as engine:
        assert engine.ask_workers("describe")[0]["runner"] == "Atlas310PModelRunner"
        engine.ask_workers("count_replays")
        precision = "int8" if is_int8 else "float16"
        checks.assert_parity(engine, model, DENSE_ON_310P | operators, precision)
        assert all(engine.ask_workers("replays"))


def test_a_310p_serves_a_model_with_a_float32_gate_and_head(start_on, tiny_model):
    model = tiny_model("glm4_moe")
    head = ("--hf-overrides", '{"head_dtype": "float32"}')
    with start_on("310P", model, *FLAGS, *head, "--enforce-eager") as engine:
        assert checks.mean_gap(engine, parity.load_reference(model)) <= TOLERANCES["float16"]


def test_a_310p_serves_a_vision_model_once_the_refusals_remedy_is_followed(start_on, tmp_path):
    model = vision.save_qwen(tmp_path, "qwen3_vl", "qwen3")
    flags = ("--max-model-len", 512, "--max-num-seqs", 4, "--enforce-eager", *checks.SMALL_CACHE)
    refusal = "images in a request on the 310P. Pass --language-model-only"
    with pytest.raises(HwpluginError, match=refusal), start_on("310P", model, *flags):
        pass
    with start_on("310P", model, *flags, "--language-model-only") as engine:
        reference = vision.Reference.load(model).model
        assert checks.mean_gap(engine, reference, PROMPTS[:3]) <= TOLERANCES["float16"]


def test_a_model_that_overflows_float16_is_served_only_where_there_is_bfloat16(
    start_on, tiny_model
):
    model = tiny_model("gemma2")
    with start_on("A2", model, *FLAGS, "--enforce-eager") as engine:
        assert checks.mean_gap(engine, parity.load_reference(model)) <= TOLERANCES["bfloat16"]
    refusal = "does not support models that overflow float16.* on the 310P"
    with pytest.raises(HwpluginError, match=refusal), start_on("310P", model, *FLAGS):
        pass


def test_a_310p_samples_with_the_cpus_numbers(start_on, tiny_model):
    """The model has a sliding window, so this is also that chip's attention in torch."""
    model = tiny_model("mistral")
    reference = parity.load_reference(model)
    top = parity.reference_logprobs(reference, PROMPTS[0])[-1].topk(4)
    with start_on("310P", model, *FLAGS) as engine:
        assert checks.mean_gap(engine, reference) <= TOLERANCES["float16"]
        choices = engine.choices(PROMPTS[0], max_tokens=1, n=SAMPLES, temperature=0.2, top_k=4)
        seeded = [engine.complete(PROMPTS[1], max_tokens=8, seed=3)["token_ids"] for _ in range(2)]
    counts = Counter(choice["token_ids"][0] for choice in choices)
    observed = torch.tensor([counts[token] for token in top.indices.tolist()])
    expected = SAMPLES * (top.values / 0.2).softmax(0)
    assert observed.sum() == SAMPLES
    assert ((observed - expected) ** 2 / expected).sum() < 21.1  # chi-square, p = 0.0001
    assert seeded[0] == seeded[1]


@pytest.mark.parametrize("has_tool", [True, False], ids=["front end", "worker"])
def test_a_310p_refuses_mla_by_name(start_npu_engine, emulated_npu, tiny_model, has_tool):
    settings = emulated_npu.settings(soc=EMULATED_CHIPS["310P"])
    if not has_tool:
        del settings["PATH"]
    engine = start_npu_engine(tiny_model(**DEEPSEEK), *FLAGS, **settings)
    with pytest.raises(HwpluginError, match="does not support MLA models on the 310P"), engine:
        pass


@pytest.mark.parametrize(
    ("model", "operators"),
    [({"name": "qwen3"}, checks.DENSE_OPERATORS), (DEEPSEEK, checks.MLA_OPERATORS)],
    ids=["gqa", "mla"],
)
def test_a_950_serves_when_asked_to(start_on, tiny_model, model, operators):
    folder = tiny_model(**model)
    layout = ("-tp", 2, "-ep") if model is DEEPSEEK else ()
    with start_on("950", folder, *FLAGS, *layout, HWPLUGIN_ASCEND_950="1") as engine:
        assert "hwplugin uses graphs" in engine.log
        checks.assert_parity(engine, folder, operators, "bfloat16")
