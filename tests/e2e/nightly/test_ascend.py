"""The Ascend backend's other models, layouts and precisions."""

import pytest

from hwplugin.errors import HwpluginError
from tests.e2e import npu_checks as checks
from tests.e2e import parity, w8a8
from tests.e2e.npu_checks import DEEPSEEK, DENSE_OPERATORS, MLA_OPERATORS, MOE_OPERATORS

FLAGS = (*checks.FLAGS, *checks.SMALL_CACHE, "--dtype", "float16")
LLAMA = {"name": "mistral", "sliding_window": None}
PREFILL, DECODE = "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"
_STRETCHED = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}
DEEPSEEK_YARN = {**_STRETCHED, "rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
LLAMA3_ROPE = {**_STRETCHED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GRAPHS = {"HWPLUGIN_ASCEND_GRAPHS": "1"}


def name_of(value):
    return " ".join(map(str, value.values() if isinstance(value, dict) else value))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("model", "operators"),
    [(LLAMA, DENSE_OPERATORS), ({"name": "qwen3_moe"}, MOE_OPERATORS), (DEEPSEEK, MLA_OPERATORS)],
    ids=["gqa", "moe", "mla"],
)
def test_model(start_npu_engine, npu, tiny_model, model, operators, dtype):
    with start_npu_engine(tiny_model(**model), *FLAGS, "--dtype", dtype) as engine:
        checks.assert_parity(engine, tiny_model(**model), operators, dtype)
        if npu.is_emulated:
            checks.assert_steady_decode(engine)


@pytest.mark.parametrize(
    ("model", "operators"),
    [
        ({"name": "deepseek_v2"}, MLA_OPERATORS),
        ({"name": "minimax_m2"}, MOE_OPERATORS),
        ({**DEEPSEEK, "num_attention_heads": 6, "num_key_value_heads": 6}, MLA_OPERATORS),
        ({**DEEPSEEK, "rope_parameters": DEEPSEEK_YARN}, MLA_OPERATORS),
        ({**LLAMA, "rope_parameters": LLAMA3_ROPE}, DENSE_OPERATORS),
        ({"name": "glm4_moe", "partial_rotary_factor": 0.5}, MOE_OPERATORS),
    ],
    ids=["softmax gating", "sigmoid gating", "padded heads", "yarn", "llama 3", "half rotated"],
)
def test_variant(start_npu_engine, tiny_model, model, operators):
    with start_npu_engine(tiny_model(**model), *FLAGS) as engine:
        checks.assert_parity(engine, tiny_model(**model), operators)


@pytest.mark.parametrize(
    ("model", "settings", "operators", "reason"),
    [
        (
            {"name": "mistral"},
            {},
            DENSE_OPERATORS - {PREFILL, "npu_scatter_pa_kv_cache"},
            "a sliding window",
        ),
        ({"name": "glm4_moe_lite"}, {}, MLA_OPERATORS - {PREFILL}, "192 + 64 key and 256 value"),
        ({"name": "deepseek_v3"}, {}, MLA_OPERATORS - {"npu_moe_gating_top_k"}, "4 group(s) of 2"),
        (
            DEEPSEEK,
            {"HWPLUGIN_MLA_BACKEND": "torch"},
            checks.PLAIN_MLA_OPERATORS - {PREFILL, DECODE, "npu_scatter_pa_kv_cache"},
            "because HWPLUGIN_MLA_BACKEND=torch",
        ),
    ],
    ids=["window", "wide heads", "small groups", "asked for"],
)
def test_fallback(start_npu_engine, npu, tiny_model, model, settings, operators, reason):
    with start_npu_engine(tiny_model(**model), *FLAGS, **settings) as engine:
        assert reason in engine.log
        checks.assert_parity(engine, tiny_model(**model), operators)
        if npu.is_emulated:
            assert checks.operators_in_a_steady_step(engine, 16)


def test_operators_in_a_step_do_not_grow_with_the_experts(
    start_npu_engine, emulated_npu, tiny_model
):
    counts = []
    for experts in (16, 64):
        with start_npu_engine(
            tiny_model("deepseek_v3", n_routed_experts=experts), *FLAGS
        ) as engine:
            counts.append(checks.assert_steady_decode(engine))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    "flags", [("-tp", 1), ("-tp", 2, "-ep"), ("-tp", 2, "-dcp", 2), ("-pp", 2)], ids=name_of
)
def test_layout_eagerly_and_in_graphs(start_npu_engine, npu, tiny_model, flags):
    model = tiny_model(**DEEPSEEK)
    with start_npu_engine(model, *FLAGS, *flags, devices=flags[1]) as engine:
        checks.assert_graph_replay(engine, model)
        engine.server.request("/reset_prefix_cache", b"")
        checks.assert_parity(engine, model, MLA_OPERATORS)
        if npu.is_emulated and "-tp" in flags:
            checks.assert_steady_decode(engine)
        checks.assert_stale_lengths_show(engine, model)


def test_tensor_parallel_ranks_draw_the_same_tokens(start_npu_engine, tiny_model):
    model = tiny_model(**LLAMA)
    with start_npu_engine(model, *FLAGS, "-tp", 2, devices=2) as engine:
        options = {"temperature": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": 0}
        choices = engine.choices(checks.PROMPTS[1], n=4, **options)
    reference = parity.load_reference(model)
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 4
    for choice in choices:
        answer = choice["token_ids"]
        rows = parity.reference_logprobs(reference, checks.PROMPTS[1] + answer)[-len(answer) - 1 :]
        expected = [row[token].item() for row, token in zip(rows, answer, strict=False)]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.02)


def test_data_parallel_experts(start_npu_engine, tiny_model, hosts):
    model = tiny_model(**DEEPSEEK)
    flags = ("-dp", 2, "-ep", "--api-server-count", 1)
    with start_npu_engine(model, *FLAGS, *flags, devices=2, host=hosts[0]) as engine:
        checks.assert_graph_replay(engine, model)
        engine.server.request("/reset_prefix_cache", b"")
        checks.assert_parity(engine, model, MLA_OPERATORS)
        assert min(engine.metric_by_engine("request_success_total").values()) > 0


def test_one_expert_on_each_device(start_npu_engine, tiny_model):
    model = tiny_model("qwen3_moe", num_experts=2, num_experts_per_tok=1)
    with start_npu_engine(model, *FLAGS, "-tp", 2, "-ep", devices=2) as engine:
        checks.assert_parity(engine, model, MOE_OPERATORS - {"npu_moe_gating_top_k"})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_w8a8(start_npu_engine, tiny_model, dtype):
    quantised, rounded = w8a8.quantise(tiny_model(**DEEPSEEK))
    with start_npu_engine(quantised, *FLAGS, "--dtype", dtype) as engine:
        checks.assert_parity(engine, rounded, checks.with_int8(MLA_OPERATORS), "int8")


@pytest.mark.parametrize("model", [LLAMA, DEEPSEEK], ids=["gqa", "mla"])
def test_requests_that_share_more_blocks_than_the_cache_has(start_npu_engine, tiny_model, model):
    flags = (*FLAGS, "--num-gpu-blocks-override", 24)
    prompts = [[*checks.PROMPTS[-1][:260], token] for token in range(16)]
    with start_npu_engine(tiny_model(**model), *flags, **GRAPHS) as engine:
        engine.complete(prompts[0], max_tokens=1)
        gap = checks.mean_gap(engine, parity.load_reference(tiny_model(**model)), prompts, 20)
        assert gap <= checks.TOLERANCES["float16"]
        assert engine.metric("num_preemptions_total") == 0


def test_a_layer_in_torch_turns_graphs_off(start_npu_engine, tiny_model):
    model = tiny_model("mistral")
    with start_npu_engine(model, *FLAGS, **GRAPHS) as engine:
        engine.ask_workers("count_replays")
        assert checks.mean_gap(engine, parity.load_reference(model)) <= checks.TOLERANCES["float16"]
        assert engine.ask_workers("replays") == [{}]


@pytest.mark.parametrize(
    ("device", "flags", "message"),
    [
        ({"soc": "Ascend310P3", "nnal": False}, (), "needs Huawei's NNAL package"),
        ({"soc": "Ascend950PR_9599"}, (), "Set HWPLUGIN_ASCEND_950=1"),
        ({"soc": "Ascend910B"}, (), "910B is none of the chips that hwplugin serves on"),
        ({"devices": 1}, ("-tp", 2), "needs NPU 1 of this node for its own, but 1 are visible"),
    ],
    ids=["310P without NNAL", "950 unasked", "first generation", "too few"],
)
def test_hardware_that_cannot_serve(
    start_npu_engine, emulated_npu, tiny_model, device, flags, message
):
    engine = start_npu_engine(
        tiny_model(**LLAMA), *FLAGS, *flags, **emulated_npu.settings(**device)
    )
    with pytest.raises(HwpluginError, match=message), engine:
        pass


TORCH_SPARSE = MOE_OPERATORS - {PREFILL, "npu_scatter_pa_kv_cache"}


@pytest.mark.parametrize(
    ("changes", "flags", "settings", "operators"),
    [
        (checks.DEEPSEEK_SPARSE, (), {}, checks.SPARSE_OPERATORS),
        ({**checks.DEEPSEEK_SPARSE, "num_attention_heads": 6}, (), GRAPHS, checks.SPARSE_OPERATORS),
        (checks.GLM_SPARSE, ("-tp", 2), {}, checks.SPARSE_OPERATORS),
        (checks.DEEPSEEK_SPARSE, ("-tp", 2, "-dcp", 2), {}, TORCH_SPARSE),
        (checks.GLM_SPARSE, ("-tp", 2, "-dcp", 2), {}, TORCH_SPARSE),
    ],
    ids=["deepseek", "padded heads, graphs asked for", "glm tp", "deepseek dcp", "glm dcp"],
)
def test_sparse_mla(start_npu_engine, npu, tiny_model, changes, flags, settings, operators):
    model, devices = tiny_model(**changes), 2 if flags else 1
    with start_npu_engine(model, *FLAGS, *flags, devices=devices, **settings) as engine:
        checks.assert_sparse_parity(engine, npu, model, operators)


def test_a_stage_that_starts_on_a_shared_sparse_choice(start_npu_engine, tiny_model):
    model = tiny_model(**checks.GLM_SPARSE)
    settings = {"VLLM_PP_LAYER_PARTITION": "1,2"}
    with start_npu_engine(model, *FLAGS, "-pp", 2, devices=2, **settings) as engine:
        assert "hwplugin uses graphs" in engine.log
        gap = checks.mean_gap(engine, parity.load_reference(model))
    assert gap <= checks.SWAPPED_TOKENS_TOLERANCE


def test_sparse_mla_with_layers_that_share_an_indexer(start_npu_engine, npu, tiny_model):
    model = tiny_model(**checks.GLM_SPARSE)
    with start_npu_engine(model, *FLAGS) as engine:
        checks.assert_sparse_parity(engine, npu, model, checks.SPARSE_OPERATORS)
