"""More architectures and cache types than the default run has time for."""

import pytest
import transformers

from tests.e2e import parity
from tests.e2e.tiny_models import FLAGS, PROMPT_LENGTHS, VOCAB_SIZE

pytestmark = pytest.mark.host_only

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = parity.random_prompts(PROMPT_LENGTHS, VOCAB_SIZE)
FP8_MEAN_TOLERANCE = 0.06
FP16_MEAN_TOLERANCE = 0.01


def test_granite_moe_parity(start_engine):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    texts = ("The capital of France is", "def fibonacci(n):", "Water boils at 100 degrees. " * 12)
    with start_engine(GRANITE, "--dtype", "float32", "--max-num-batched-tokens", 64) as engine:
        # Its 131,072 tokens of context need more than the default cache.
        assert "reduced max_model_len from 131072" in engine.log
        answers = engine.greedy([tokenizer.encode(text) for text in texts], 24)
    assert "Paris" in answers[0]["text"]
    parity.assert_parity(parity.load_reference(GRANITE), answers)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mistral", ()),
        ("glm4_moe_lite", ()),
        ("llama4_text", ()),
        ("qwen3_moe", ("--no-async-scheduling",)),
        ("minimax_m2", ()),
    ],
    ids=str,
)
def test_tiny_model_parity(start_engine, tiny_model, name, flags):
    model = tiny_model(name)
    with start_engine(model, *FLAGS, "--dtype", "float32", *flags) as engine:
        parity.assert_parity(parity.load_reference(model), engine.greedy(PROMPTS, 40))


@pytest.mark.parametrize("path", ["torch", "triton"])
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        (("--dtype", "bfloat16", "--kv-cache-dtype", "fp8"), FP8_MEAN_TOLERANCE),
        (("--dtype", "float16"), FP16_MEAN_TOLERANCE),
    ],
    ids=["fp8", "fp16"],
)
def test_mla_in_lower_precision(start_engine, tiny_model, path, flags, tolerance):
    model = tiny_model("deepseek_v3")
    with start_engine(model, *FLAGS, *flags, HWPLUGIN_MLA_BACKEND=path) as engine:
        assert engine.ask_workers("describe")[0]["attention"] == [f"HWPLUGIN_{path.upper()}_MLA"]
        parity.assert_close_on_average(engine, parity.load_reference(model), PROMPTS, 20, tolerance)


@pytest.mark.host_only
def test_128_mla_heads_on_one_rank(start_engine, tiny_model):
    """As DeepSeek-V3 has without -tp. vLLM keeps a CUDA kernel for that size."""
    model = tiny_model("deepseek_v3", num_attention_heads=128, num_key_value_heads=128)
    with start_engine(model, *FLAGS, "--dtype", "float32") as engine:
        parity.assert_parity(parity.load_reference(model), engine.greedy(PROMPTS[:2], 4))
