"""The kinds of fault that users of vLLM have reported, on configs of our own."""

import json
import shlex
from typing import get_args

import pytest

from hwplugin import check, plan
from hwplugin.errors import BadInputError
from hwplugin.topology.models import methods
from tests.ut.topology.configs import (
    AWQ,
    BLOCK_FP8,
    DENSE,
    GPTQ,
    INT4,
    MLA,
    MOE,
    SPARSE,
    VISION,
    quantised,
)

GEMMA = DENSE | {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text"}
MXFP4 = quantised(MOE, {"quant_method": "mxfp4"})
NVFP4 = quantised(DENSE, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
SHAPE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def qwen3(*shape, **others):
    usual = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936}
    config = DENSE | usual | {"max_position_embeddings": 40_960}
    return config | dict(zip(SHAPE_KEYS, shape, strict=True)) | others


QWEN3_06B = qwen3(1024, 3072, 28, 16, tie_word_embeddings=True)
QWEN3_8B = qwen3(4096, 12_288, 36, 32)
QWEN3_32B = qwen3(5120, 25_600, 64, 64)


@pytest.fixture
def ask(save):
    def run(config, device="h200", flags="", variables=""):
        return check(f"{variables} vllm serve {shlex.quote(str(save(config)))} {flags}", device)

    return run


def messages(result):
    return " ".join(problem.message for problem in result.problems)


def test_the_cache_on_ascend_is_what_vllm_ascend_logged(ask):
    """The logs are in its quick start and its issue 5044, and the third run in Alauda's guide."""
    small = ask(QWEN3_06B, "ascend-910c", "--max-num-batched-tokens 8192")
    assert small.kv_cache_gib == pytest.approx(54.98, rel=0.02)
    flags = "--max-model-len 10000 --max-num-batched-tokens 4096 --gpu-memory-util 0.9"
    eager = ask(QWEN3_8B, "ascend-910b4", f"{flags} --enforce-eager")
    assert eager.kv_cache_tokens == pytest.approx(72_448, rel=0.06)
    flags = "-tp 4 --max-model-len 40960 --max-num-batched-tokens 40960 --gpu-memory-util 0.8"
    assert ask(QWEN3_32B, "ascend-910b4", flags).fits


def test_the_overhead_follows_the_requests_the_links_and_the_experts(ask):
    def overhead(config, device, flags):
        return ask(config, device, f"--max-num-batched-tokens 8192 {flags}").overhead_gib[1] / 1.5

    # vLLM 0.19 logged 2.46 GiB for this model on an H100.
    assert overhead(QWEN3_8B, "h100-80gb", "") == pytest.approx(2.46, rel=0.05)
    assert overhead(QWEN3_8B, "h100-80gb", "--max-num-seqs 2") < 1.5
    pair = "-tp 2 --max-num-seqs 2"
    links = overhead(QWEN3_8B, "h100-80gb", pair) - overhead(QWEN3_8B, "rtx-3090", pair)
    assert links == pytest.approx(1.3, abs=0.01)
    two, eight = (overhead(MOE | {"num_experts_per_tok": n}, "h200", "") for n in (2, 8))
    assert eight - two == pytest.approx(3.4 * 6 * 2048 / 32_768, abs=0.01)


@pytest.mark.parametrize(
    ("device", "tp", "fits"),
    [("l20", 2, True), ("ascend-910b4", 2, False), ("ascend-910b4-1", 2, True), ("t4", 4, False)],
)
def test_a_card_holds_what_its_size_allows(ask, device, tp, fits):
    result = ask(QWEN3_32B, device, f"-tp {tp} --max-model-len 32768")
    assert (result.valid, result.fits) == (True, fits)


def test_a_longer_context_needs_vllms_variable(ask, monkeypatch):
    flags, name = "--max-model-len 72000", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
    assert name in messages(ask(DENSE, flags=flags))
    allowed = ask(DENSE, flags=flags, variables=f"{name}=1")
    assert (allowed.fits, allowed.max_model_len, allowed.longest_context) == (True, 72_000, 72_000)
    monkeypatch.setenv(name, "True")
    assert ask(DENSE, flags=flags) == allowed
    assert not ask(DENSE, flags=flags, variables=f"{name}=yes").valid


def test_a_variable_gives_the_layers_of_each_stage(ask):
    def staged(counts):
        return ask(DENSE, flags="-pp 2", variables=f"VLLM_PP_LAYER_PARTITION={counts}")

    assert staged("5,5") == ask(DENSE, flags="-pp 2")
    assert staged("8,2").kv_bytes_per_token == 8 * 8 * 256 * 2
    for counts in ("5,4", "4,3,3", "11,-1", "a,b"):
        assert "add up to the 10 layers" in messages(staged(counts))


def test_without_mla_whole_keys_and_values_are_cached(ask):
    key = MLA["qk_nope_head_dim"] + MLA["qk_rope_head_dim"]
    result = ask(MLA, flags="-tp 2", variables="VLLM_MLA_DISABLE=1")
    assert result.kv_bytes_per_token == 10 * MLA["num_attention_heads"] // 2 * 2 * key * 2
    assert "needs MLA" in messages(ask(SPARSE, variables="VLLM_MLA_DISABLE=1"))


@pytest.mark.parametrize(
    "setting", ["HWPLUGIN_ASCEND_GRAPHS=0", "HWPLUGIN_ASCEND_SPEEDUPS=0", "TASK_QUEUE_ENABLE=2"]
)
def test_a_lines_setting_counts_as_the_shells_does(ask, monkeypatch, setting):
    in_the_line = ask(DENSE, "ascend-910b", variables=setting)
    assert in_the_line != ask(DENSE, "ascend-910b")
    monkeypatch.setenv(*setting.split("="))
    assert in_the_line == ask(DENSE, "ascend-910b")


@pytest.mark.parametrize(
    ("config", "device", "flags", "cause"),
    [
        (DENSE, "t4", "--dtype bfloat16", "bfloat16 needs compute capability sm80"),
        (DENSE, "t4", "--kv-cache-dtype fp8", "A cache of fp8 needs"),
        (GEMMA, "h200", "--dtype half", "refuses float16"),
        (quantised(DENSE, AWQ), "v100-32gb", "", "awq needs compute capability sm75"),
        (quantised(DENSE, INT4), "v100-32gb", "", "needs compute capability sm75"),
        (quantised(GEMMA, AWQ), "t4", "", "and this is float32"),
        (MXFP4, "t4", "", "mxfp4 needs compute capability sm80"),
        (MXFP4, "h200", "--dtype float16", "computes in bfloat16"),
        (quantised(DENSE, {"quant_method": "bitsandbytes"}), "h200", "", "loads no bitsandbytes"),
        (DENSE, "h200", "-q awq", "this one is not quantised"),
        (DENSE, "h200", "-q fp8_per_blok", "Did you mean fp8_per_block?"),
        (DENSE, "ascend-910b", "-q ascend", "for a ModelSlim checkpoint"),
        (MOE, "h200", "-q nvfp4_per_token", "sm100"),
        (quantised(DENSE, AWQ), "h200", "-q gptq", "does not match this awq"),
        (quantised(DENSE, INT4), "h200", "-q awq", "does not match this compressed-tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_cannot_load_is_refused(ask, config, device, flags, cause):
    assert cause in messages(ask(config, device, flags))


@pytest.mark.parametrize(
    ("config", "device", "flags"),
    [
        (DENSE, "t4", ""),
        (quantised(DENSE, GPTQ), "v100-32gb", ""),
        (quantised(DENSE, AWQ), "t4", "-q awq_marlin"),
        (quantised(DENSE, BLOCK_FP8), "rtx-3090", "-q fp8"),
        (quantised(DENSE, INT4), "ascend-910b", "-q awq"),
        (MXFP4, "rtx-3090", ""),
        (NVFP4, "dgx-spark", "-q modelopt"),
        (MOE, "gb200", "-q fp8_per_block -tp 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_loads_is_not_refused(ask, config, device, flags):
    assert messages(ask(config, device, flags)) == ""


def test_gemma_runs_in_float32_on_a_card_without_bfloat16(ask):
    assert ask(GEMMA, "t4").kv_bytes_per_token == 2 * ask(GEMMA, "l4").kv_bytes_per_token
    assert ask(GEMMA, "t4").weights_gib == pytest.approx(2 * ask(GEMMA, "l4").weights_gib, 0.001)


def test_weights_that_are_quantised_as_they_load_shrink(ask):
    assert (
        ask(MOE, flags="-q fp8_per_block").weights_gib == ask(quantised(MOE, BLOCK_FP8)).weights_gib
    )
    experts_gib = 10 * 60 * 3 * 2048 * 1536 / 2**30
    saved = ask(MOE).weights_gib - ask(MOE, flags="-q experts_int8").weights_gib
    assert saved == pytest.approx(experts_gib, rel=0.01)
    assert ask(MOE, flags="-q nvfp4_weight_only").weights_gib > 2 * experts_gib


def test_the_flag_finds_an_early_checkpoints_own_settings(ask, save):
    expected = ask(quantised(DENSE, AWQ))
    save({"w_bit": 4, "q_group_size": 128}, "quant_config.json")
    assert ask(DENSE, flags="-q awq") == expected


def test_our_methods_are_vllms(plugin_undone_afterwards):
    from vllm.model_executor.layers.quantization import QuantizationMethods

    assert methods.METHODS.keys() == set(get_args(QuantizationMethods))


def test_layers_that_a_search_gave_their_own_widths(ask):
    whole = {"attention": {"n_heads_in_group": 6}, "ffn": {"ffn_mult": 4.5}}  # 6144 wide
    halved = whole | {"attention": {"no_op": True}}
    config = DENSE | {"intermediate_size": None, "num_key_value_heads": None}
    assert ask(config | {"block_configs": [whole] * 10}) == ask(DENSE)
    fewer = ask(config | {"block_configs": [whole, halved] * 5})
    assert fewer.kv_bytes_per_token == ask(DENSE).kv_bytes_per_token // 2


def test_mistrals_own_format_is_planned_and_saved(save, tmp_path):
    shapes = {"dim": 4096, "n_layers": 32, "hidden_dim": 14_336, "n_heads": 32, "n_kv_heads": 8}
    folder = save(shapes | {"vocab_size": 32_768}, "params.json")
    best = plan(folder, "h200", tp=1, output=tmp_path / "plan.json").layouts[0]
    assert best.weights_gib == pytest.approx(7.248e9 * 2 / 2**30, rel=0.001)
    assert json.loads((tmp_path / "plan.json").read_text())["model"] == str(folder)


def test_shapes_under_other_keys(ask):
    gpt2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50_257}
    result = ask(gpt2 | {"tie_word_embeddings": True})
    assert result.weights_gib == pytest.approx(124e6 * 2 / 2**30, rel=0.01)
    assert ask(DENSE | {"intermediate_size": [6144] * 10}) == ask(DENSE)
    with pytest.raises(BadInputError, match="intermediate_size layer by layer"):
        ask(DENSE | {"intermediate_size": [6144, 1024] * 5})


@pytest.mark.parametrize(
    ("name", "content", "named", "cause"),
    [
        ("model", b"GGUF\x03\xff", "model", "GGUF format"),
        ("q4.gguf", b"", "", "GGUF format"),
        ("adapter_config.json", b'{"base_model_name_or_path": "a/b"}', "", "base model, a/b,"),
        ("model.safetensors", b"\x08", "model.safetensors", "holds weights"),
        ("config.json", b"version https://git-lfs", "", "Git LFS pointer"),
        ("config.json", b"<!DOCTYPE html>", "", "web page"),
        ("snapshots/abc/config.json", b"{}", "", "such as .*snapshots/abc"),
    ],
)
def test_what_is_no_model_is_called_what_it_is(tmp_path, name, content, named, cause):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInputError, match=cause):
        check(tmp_path / named, "h200")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("https://huggingface.co/someone/model/tree/main", "Name its id, someone/model"),
        ("s3://bucket/model", "from a URL or a bucket"),
        ("someone/model:Q4_K_M", "GGUF format"),
    ],
)
def test_a_name_that_is_no_hub_id(name, cause):
    with pytest.raises(BadInputError, match=cause):
        check(name, "h200")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-num-batched-tokens 128 --max-num-seqs 256", "less than --max-num-seqs 256"),
        ("--max-num-batched-tokens 128", ""),
        ("--max-num-active-seqs 9 --max-num-seqs 8", "more than --max-num-seqs 8"),
        ("--no-enable-chunked-prefill --max-num-batched-tokens 2048", "whole context"),
        ("--no-enable-chunked-prefill --max-num-batched-tokens 2048 --max-model-len 2K", ""),
    ],
)
def test_limits_that_vllms_scheduler_refuses(ask, flags, cause):
    result = ask(DENSE, flags=flags)
    assert result.valid == (not cause)
    assert cause in messages(result)


def test_other_flags_of_the_scheduler_count_or_get_a_note(ask, save):
    doubled = ask(DENSE, flags="--max-num-batched-tokens 16384 --max-num-seqs 2048")
    assert ask(DENSE, flags="--performance-mode throughput") == doubled != ask(DENSE)
    assert "unchunked" in ask(DENSE, flags="--no-enable-chunked-prefill").notes[0]
    line = f"vllm serve {save(DENSE)} --max-num-active-seqs 2"
    assert check(line, "h200", max_concurrency=64).load.running_requests == 2


def test_a_tower_that_may_get_no_input_is_not_loaded(ask):
    limit = "--limit-mm-per-prompt"
    without = ask(VISION, flags="--language-model-only")
    assert ask(VISION, flags=f"{limit}.image 0 {limit}.video.count 0") == without
    assert ask(VISION, flags=f"{limit}.image 0") == ask(VISION) != without
