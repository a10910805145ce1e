"""How many operators the CPU issues in a decode step, and how much scratch memory a step takes."""

from collections import Counter

import pytest

from hwplugin.api.question import Question
from hwplugin.topology.estimates import scratch
from hwplugin.topology.serving.layout import Layout
from tests.e2e import npu_checks as checks
from tests.e2e import parity, w8a8
from tests.e2e.tiny_models import VOCAB_SIZE

pytestmark = pytest.mark.ascend_budget

# DeepSeek-V3's sizes and routing, with fewer heads, and fewer and narrower experts. A count
# depends on none of those three.
V3 = {
    "name": "deepseek_v3",
    "hidden_size": 7168,
    "q_lora_rank": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "n_routed_experts": 32,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "initializer_range": 0.01,
}
LAYERS = 3
MOST_IN_A_LAYER = {"bf16": 25, "w8a8": 26}
MOST_BESIDES_THE_LAYERS = 60
MOST_MEMORY_ERROR = 0.15
FLAGS = (*checks.FLAGS, *checks.SMALL_CACHE, "--dtype", "bfloat16")
ATTENTION_UPDATES = {
    "npu.npu_fused_infer_attention_score",
    "npu.npu_fused_infer_attention_score_v2",
}


def steady_steps(engine, mode, requests, new_tokens=10, **options):
    """Of the first rank that had such steps."""
    engine.ask_workers("watch_calls", mode)
    prompts = parity.random_prompts([3] * requests, VOCAB_SIZE)
    engine.choices(prompts, ignore_eos=True, max_tokens=new_tokens, **{"temperature": 0} | options)
    ranks = engine.ask_workers("steady_calls", str(requests))
    return next(rank["steps"] for rank in ranks if rank["steps"])


@pytest.mark.parametrize("weights", MOST_IN_A_LAYER)
@pytest.mark.parametrize("engines", [1, 2], ids=["tp2", "dp2 x tp2"])
def test_calls_in_a_layer(start_npu_engine, emulated_npu, tiny_model, hosts, weights, engines):
    """The last layer's are what one more layer adds, since earlier ones do the step's own work."""
    model = tiny_model(**V3)
    model = w8a8.quantise(model)[0] if weights == "w8a8" else model
    flags = (*FLAGS, "-tp", 2, "-ep", "-dp", engines, "--api-server-count", 1, "--max-num-seqs", 4)
    settings = emulated_npu.settings(soc="Ascend910_9391")
    with start_npu_engine(model, *flags, host=hosts[0], **settings) as engine:
        batch = 4 // engines  # the balancer shares the requests out
        engine.ask_workers("watch_calls", "eager")
        engine.greedy(parity.random_prompts([3] * 4, VOCAB_SIZE), 12)
        eager = [
            x for rank in engine.ask_workers("steady_calls", str(batch)) for x in rank["steps"]
        ]
        replayed = steady_steps(engine, "graphs", 1)
    layer = max((Counter(step["last layer"]) for step in eager), key=Counter.total)
    updates = max(step["updates"] for step in replayed)
    print(f"{weights}: {layer.total()} calls in an eager layer: {dict(layer)}")
    print(f"{updates / LAYERS:g} attention updates a layer with graphs")
    assert layer["npu.npu_mla_prolog_v3"] == 1
    assert layer["npu.npu_moe_distribute_dispatch_v2"] == engines - 1
    assert layer.total() <= MOST_IN_A_LAYER[weights]
    assert {step["replays"] for step in replayed} == {1}
    assert updates <= LAYERS


@pytest.mark.parametrize("model", [checks.DEEPSEEK, checks.DEEPSEEK_SPARSE], ids=["mla", "sparse"])
def test_calls_in_the_rest_of_a_step(start_npu_engine, emulated_npu, tiny_model, model):
    flags = (*FLAGS, "--max-num-seqs", 128, "--max-num-batched-tokens", 512)
    flags += ("--kv-cache-memory-bytes", "256M")
    with start_npu_engine(tiny_model(**model), *flags) as engine:
        for requests in (2, 128):
            for temperature in (0, 1):
                steps = steady_steps(engine, "graphs", requests, temperature=temperature)
                calls = max((Counter(step["operators"]) for step in steps), key=Counter.total)
                rest = calls.total() - sum(calls[name] for name in ATTENTION_UPDATES)
                print(f"{requests} requests, temperature {temperature}: {rest} calls {dict(calls)}")
                assert rest <= MOST_BESIDES_THE_LAYERS
                assert [step["ai_cpu"] for step in steps] == [{}] * len(steps)
                assert {(step["replays"], step["other syncs"]) for step in steps} == {(1, 0)}
                is_sparse = "index_topk" in model
                assert {step["updates"] for step in steps} == {0 if is_sparse else LAYERS}
            assert checks.operators_in_a_steady_step(engine, requests)  # it counts the one sync


def case_of(model, **options):
    question = Question(model=str(model), device="ascend-910c", **options)
    return question.judge(question.files(), question.cluster()).case(Layout(ep=True))


def assert_close(measured, reserved, what):
    print(f"{what}: {reserved / 2**20:.0f} MiB, for a peak of {measured / 2**20:.0f} MiB")
    assert reserved == pytest.approx(measured, rel=MOST_MEMORY_ERROR)


@pytest.mark.parametrize("weights", MOST_IN_A_LAYER)
def test_the_experts_scratch(start_npu_engine, emulated_npu, tiny_model, weights):
    """Three slices of gathered tokens, on a quarter of DeepSeek-V3's widths to save the CPU."""
    tokens = 3 * 8192
    sizes = {"hidden_size": 1792, "moe_intermediate_size": 512, "num_hidden_layers": 2}
    sizes |= {"n_routed_experts": 8, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
    model = tiny_model("deepseek_v3", **sizes)
    model = w8a8.quantise(model)[0] if weights == "w8a8" else model
    with start_npu_engine(model, *FLAGS, "--enforce-eager") as engine:
        [found] = engine.ask_workers("expert_scratch", str(tokens), "256")
    assert_close(found["peak"], scratch.of_experts(case_of(model), tokens), "the planner reserves")


def test_a_long_mla_prompt(start_npu_engine, emulated_npu, tiny_model):
    """128 heads, as with -tp 1, and a context of two whole chunks and a part."""
    tokens, context = 16, 2 * 8192 + 128
    sizes = {"num_attention_heads": 128, "num_key_value_heads": 128, "num_hidden_layers": 1}
    model = tiny_model("deepseek_v3", max_position_embeddings=32768, **sizes)
    flags = (*FLAGS, "--enforce-eager", "--max-num-seqs", 1, "--max-num-batched-tokens", tokens)
    with start_npu_engine(model, *flags, **emulated_npu.settings(memory_gib=3)) as engine:
        [found] = engine.ask_workers("prompt_scratch", str(tokens), str(context))
    assert_close(found["used"], found["profiled"], "the profile reserves")
    assert_close(found["used"], scratch.of_prompts(case_of(model)), "the planner reserves")
