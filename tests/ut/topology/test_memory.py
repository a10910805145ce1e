import pytest

from hwplugin.topology.machines.devices import GIB
from hwplugin.topology.models.reader import read_model
from tests.ut.topology.configs import (
    AWQ,
    BLOCK_FP8,
    DENSE,
    GPTQ,
    HYBRID,
    INT4,
    MLA,
    MOE,
    SLIDING,
    SPARSE,
    VISION,
    W8A8,
    quantised,
    rules,
    verdict,
)

ATTENTION, MLP, EMBEDDINGS = 10 * 2048 * 128 * (2 * 48 + 2 * 8), 10 * 3 * 2048 * 6144, 49152 * 4096
NVFP4 = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
LARGE = DENSE | {"num_hidden_layers": 640, "max_position_embeddings": 131072}

V32 = {"architectures": ["DeepseekV32ForCausalLM"]}


def weights(config, flags="", **layout):
    return verdict(config, flags=flags, **layout).memory.weights


@pytest.mark.parametrize(
    ("settings", "bytes_per_weight"),
    [
        ({}, 2),
        (BLOCK_FP8, 1),
        (W8A8, 1),
        (AWQ, 0.5 + 2.5 / 128),
        (GPTQ, 0.5 + 2.5 / 128),
        (INT4, 0.5 + 2 / 128),
        (NVFP4, 0.5 + 1 / 16),
    ],
)
def test_bytes_of_each_format(settings, bytes_per_weight):
    expected = (ATTENTION + MLP) * bytes_per_weight + 2 * EMBEDDINGS
    assert weights(quantised(DENSE, settings)) == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize(
    "settings",
    [
        BLOCK_FP8 | {"modules_to_not_convert": ["gate", "self_attn"]},
        BLOCK_FP8
        | {
            "ignored_layers": [
                f"model.layers.{n}.self_attn.{part}_proj" for n in range(10) for part in "qkvo"
            ]
        },
        W8A8 | {"ignore": ["re:.*self_attn.*", "re:.*mlp.gate$"]},
        {"quantization": {"quant_algo": "FP8", "exclude_modules": ["model.layers.*.self_attn"]}},
        GPTQ | {"bits": 8, "group_size": -1, "dynamic": {"-:.*attn.*": {}}},
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {f"model.layers.{n}.mlp": {"quant_algo": "FP8"} for n in range(10)},
        },
    ],
)
def test_each_way_to_leave_attention_unquantised(settings):
    expected = 2 * ATTENTION + MLP + 2 * EMBEDDINGS
    assert weights(quantised(DENSE, settings)) == pytest.approx(expected, rel=0.002)


def test_the_fullest_rank_has_the_spare_expert():
    one_expert = 10 * 3 * 2048 * 1536 * 2
    assert weights(MOE, dp=7, ep=True) - weights(MOE, dp=10, ep=True) == (9 - 6) * one_expert


@pytest.mark.parametrize("layers", [1, 7, 61, 78])
def test_stages_are_vllms(layers):
    from vllm.distributed.utils import get_pp_indices

    model = read_model(DENSE | {"num_hidden_layers": layers})
    for pp in range(1, min(layers, 16) + 1):
        bounds = [get_pp_indices(layers, rank, pp) for rank in range(pp)]
        theirs = {(end - start, start == 0, end == layers) for start, end in bounds}
        assert {(s.layers[0][1], s.is_first, s.is_last) for s in model.stages(pp, False)} == theirs


@pytest.mark.parametrize(
    ("config", "device", "flags", "layout", "expected"),
    [
        (DENSE, "h200", "", {"tp": 2}, 10 * 4 * 256 * 2),
        (DENSE, "h200", "", {"tp": 16, "pp": 2}, 5 * 256 * 2),
        (DENSE, "host", "--dtype float32", {}, 10 * 8 * 256 * 4),
        (quantised(DENSE, NVFP4), "h200", "", {}, 10 * 8 * 256),
        (MLA, "h200", "", {"tp": 8, "dcp": 8}, 10 * 1152),
        (MLA, "h200", '--speculative-config {"method":"mtp"}', {}, 11 * 1152),
        (SPARSE, "h200", "", {}, 10 * 1152 + 5 * 132),
        (SPARSE, "h200", "--kv-cache-dtype fp8", {}, 10 * 656 + 5 * 132),
        (SPARSE, "b200", "", {}, 10 * 576 + 5 * 132),
        (SPARSE, "rtx-pro-6000", "", {}, 10 * 656 + 5 * 132),
        (SPARSE, "rtx-pro-6000", "--kv-cache-dtype bfloat16", {}, 10 * 1152 + 5 * 132),
        (SPARSE | V32, "rtx-pro-6000", "--kv-cache-dtype bfloat16", {}, 10 * 656 + 5 * 132),
        (SPARSE, "a100-80gb", "--kv-cache-dtype fp8", {}, 10 * 576 + 5 * 132),
        (SPARSE, "ascend-910b", "", {}, 10 * 1152 + 5 * 256),
        (HYBRID, "h200", "", {}, 3 * 2 * 256 * 2),
    ],
)
def test_cache_bytes_of_a_token(config, device, flags, layout, expected):
    assert verdict(config, device, flags, **layout).memory.token_bytes == expected


def test_windows_are_freed_only_where_the_backend_can():
    flags = "--kv-cache-memory-bytes 8G --max-num-batched-tokens 512"
    freed, kept, full = (
        verdict(config, device, flags).memory.tokens
        for config, device in ((SLIDING, "h200"), (SLIDING, "ascend-910b"), (DENSE, "h200"))
    )
    assert kept == pytest.approx(full, rel=0.002)
    assert freed == pytest.approx(full * 2 * 32768 / (32768 + 2048 + 64), rel=0.002)


def test_the_vision_tower_counts_unless_left_out():
    assert weights(VISION, "--language-model-only") == weights(DENSE)
    assert weights(VISION) > weights(DENSE) + 2 * 24 * 12 * 768**2


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe"])
def test_qwen3_5_without_its_tower_is_sized_as_the_text_of_one_with(family):
    text = HYBRID | {"architectures": [f"{family}ForCausalLM"]}
    whole = VISION | {"architectures": [f"{family}ForConditionalGeneration"], "text_config": text}
    assert verdict(text).memory == verdict(whole, flags="--language-model-only").memory
    assert read_model(text).doubts == ()


def test_the_offload_named_is_the_least_that_fits():
    needed = verdict(LARGE).offload_gb
    assert verdict(LARGE, flags=f"--cpu-offload-gb {needed}").works
    assert not verdict(LARGE, flags=f"--cpu-offload-gb {needed - 1}").works
    assert verdict(LARGE, "ascend-910b").offload_gb is None


def test_the_longest_context_is_the_last_that_fits():
    found = verdict(LARGE, tp=2)
    longest = found.memory.longest_context
    assert rules(found.warnings) == {"context"}
    assert verdict(LARGE, flags=f"--max-model-len {longest}", tp=2).works
    (problem,) = verdict(LARGE, flags=f"--max-model-len {longest + 1}", tp=2).problems
    assert f"--max-model-len {longest} would fit" in problem.message


def test_utilisation_defaults_to_all_on_cuda_alone():
    cuda, ascend = (verdict(DENSE, device).memory for device in ("h200", "ascend-910b"))
    assert cuda.total - cuda.budget == 2 * GIB
    assert ascend.budget == pytest.approx(0.92 * ascend.total)


def test_a_stated_cache_size_overrules_the_utilisation():
    assert verdict(DENSE, flags="--gpu-memory-utilization 0.1 --kv-cache-memory-bytes 40G").works
