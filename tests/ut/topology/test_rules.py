import pytest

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

FP8_MLA, FP8_MOE = quantised(MLA, BLOCK_FP8), quantised(MOE, BLOCK_FP8)
EPLB = {"tp": 8, "ep": True, "eplb": True}


@pytest.mark.parametrize(
    ("config", "layout", "rule", "arithmetic"),
    [
        (MLA | {"num_attention_heads": 20}, {"tp": 8}, "heads", "20 % 8 = 4"),
        (DENSE, {"tp": 6}, "kv_heads", "8 % 6 = 2"),
        (DENSE | {"vocab_size": 50000}, {"tp": 24}, "vocab", "50048 % 24 = 8"),
        (DENSE | {"intermediate_size": 1004}, {"tp": 8}, "width", "1004 % 8 = 4"),
        (MOE, {"dp": 5}, "expert_width", "1536 % 5 = 1"),
        (MOE | {"num_experts": 6}, {"tp": 8}, "experts", "more than the 6 experts"),
        (DENSE, {"ep": True}, "ep_on_dense", "has 0"),
        (MOE, {"tp": 2, "eplb": True}, "eplb", "needs -ep"),
        (MOE, EPLB | {"redundant_experts": 2}, "eplb", "62 % 8 = 6). 4 redundant"),
        (quantised(MOE, AWQ), EPLB, "eplb", "cannot move integer experts"),
        (DENSE, {"pp": 16}, "pipeline", "the 10 layers"),
        (MLA, {"tp": 4, "dcp": 8}, "dcp", "4 % 8 = 4"),
        (DENSE, {"tp": 8, "dcp": 2}, "dcp", "TP 8 // 8 KV heads = 1"),
        (SLIDING, {"tp": 16, "dcp": 2}, "dcp_window", "sliding"),
        (HYBRID, {"tp": 16}, "linear_heads", "8 % 16 = 8"),
        (VISION, {"tp": 8}, "vision_heads", "12 % 8 = 4"),
        (FP8_MLA, {"tp": 16, "ep": True}, "fp8_block_linear", "1024 / 16 = 64"),
        (FP8_MOE, {"tp": 8, "dp": 4}, "fp8_block_moe", "1536 / 32 = 48"),
        (quantised(DENSE | {"intermediate_size": 896}, AWQ), {"tp": 2}, "quant_group", "= 448"),
        (quantised(MOE, INT4), {"tp": 8}, "quant_group", "1536 / 8 = 192"),
        (DENSE, {"tp": 16, "dp": 2}, "geometry", "share one port"),
        (DENSE, {"tp": 8, "pp": 9}, "geometry", "take 9 nodes"),
    ],
)
def test_a_broken_rule_shows_its_arithmetic(config, layout, rule, arithmetic):
    found = verdict(config, **layout)
    assert not found.is_valid
    assert rules(found.problems) == {rule}
    assert arithmetic in found.problems[0].message


@pytest.mark.parametrize(
    ("config", "flags", "layout"),
    [
        (DENSE, "", {"tp": 16, "dcp": 2}),
        (DENSE, "", {"pp": 2, "dp": 3}),
        (MOE, "", {"dp": 7, "ep": True}),
        (MOE, "", EPLB),
        (MOE, "", EPLB | {"redundant_experts": 4}),
        (HYBRID, "", {"tp": 4, "dcp": 2}),
        (VISION, "--mm-encoder-tp-mode data", {"tp": 8}),
        (FP8_MLA, "", {"tp": 16, "dp": 2, "ep": True}),
        (quantised(MLA, BLOCK_FP8, ignored_layers=["shared_experts"]), "", {"tp": 16, "ep": True}),
        (quantised(MOE, INT4), "", {"tp": 8, "ep": True}),
    ],
)
def test_what_vllm_allows_is_valid(config, flags, layout):
    assert verdict(config, flags=flags, **layout).problems == ()


@pytest.mark.parametrize("device", ["ascend-910b", "host"])
@pytest.mark.parametrize("scheme", [W8A8, INT4, AWQ], ids=["w8a8", "int4", "awq"])
def test_our_own_expert_layers_balance_quantised_experts(device, scheme):
    assert verdict(quantised(MOE, scheme), device, **EPLB | {"tp": 2}).problems == ()


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (VISION, "--language-model-only"),
        (VISION, "--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0"),
        (VISION | {"architectures": ["Qwen3ForCausalLM"]}, ""),
    ],
)
def test_a_chip_without_images_serves_a_vision_models_text(config, flags):
    assert verdict(config, "ascend-310p", flags).is_valid


def test_finer_scales_are_a_warning_where_the_card_can_use_them():
    assert rules(verdict(FP8_MOE, "l40s", tp=8).warnings) == {"slow_kernel"}
    assert rules(verdict(quantised(MOE, GPTQ), "a100-80gb", tp=8).warnings) == {"slow_kernel"}
    assert rules(verdict(FP8_MOE, "a100-80gb", tp=8).problems) == {"fp8_block_moe"}


@pytest.mark.parametrize(
    ("device", "flags", "layout", "found"),
    [
        ("a100-80gb", "", {"tp": 8}, {"needs_hwplugin"}),
        ("l40s", "", {"tp": 8, "dcp": 2}, {"needs_hwplugin"}),
        ("rtx-pro-6000", "", {"tp": 8}, set()),
        ("rtx-pro-6000", "", {"tp": 8, "dcp": 2}, {"needs_hwplugin"}),
        ("rtx-pro-6000", "--kv-cache-dtype bfloat16", {"tp": 8}, {"needs_hwplugin"}),
        ("h200", "", {"tp": 2, "dcp": 2}, set()),
        ("h200", "--kv-cache-dtype fp8", {"tp": 2, "dcp": 2}, {"sparse_mla"}),
        ("h200", "--kv-cache-dtype fp8", {"tp": 4, "dcp": 2}, set()),
        ("h200", "--kv-cache-dtype fp8_e4m3", {"tp": 4, "dcp": 2}, {"needs_hwplugin"}),
        ("ascend-910b", "", {"tp": 8}, set()),
        ("ascend-910b", "", {"tp": 8, "dcp": 2}, {"slow_kernel"}),
    ],
)
def test_sparse_attention_by_card(device, flags, layout, found):
    judged = verdict(SPARSE, device, flags, **layout)
    assert rules(judged.problems + judged.warnings) == found
    assert judged.works == ("sparse_mla" not in found)


def test_our_sparse_backend_is_for_two_architectures():
    other = SPARSE | {"architectures": ["OtherForCausalLM"]}
    assert rules(verdict(other, "a100-80gb").problems) == {"sparse_mla"}
    assert rules(verdict(other, "host").problems) == {"backend"}


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (DENSE, "--kv-cache-dtype fp8_ds_mla"),
        (DENSE, "--block-size 7"),
        (MLA, "--kv-cache-dtype fp8_e5m2"),
        (MLA, "--dtype float32"),
    ],
)
def test_a_cache_that_no_kernel_reads(config, flags):
    assert rules(verdict(config, flags=flags).problems) == {"cache_type"}


@pytest.mark.parametrize(
    ("device", "config", "flags", "layout", "feature"),
    [
        ("host", quantised(DENSE, GPTQ, desc_act=True), "", {}, "desc_act"),
        ("ascend-910b", MOE, "--enable-lora", {}, "LoRA"),
        ("host", DENSE, "--attention_backend=FLASH_ATTN", {}, "own attention"),
        (
            "host",
            HYBRID | {"architectures": ["OlmoHybridForCausalLM"], "full_attention_interval": 4},
            "",
            {},
            "Mamba",
        ),
        ("host", DENSE, "--cpu-offload-gb 1", {}, "offloading"),
        ("ascend-910b", quantised(MLA, {"quant_method": "mxfp8"}), "", {}, "other quantisation"),
        ("ascend-910b", DENSE, "--kv-cache-dtype fp8", {}, "quantised KV cache"),
        ("ascend-910b", DENSE, "--dtype float32", {}, "float32"),
        ("ascend-910b", DENSE, "", {"tp": 16, "dcp": 2}, "without MLA"),
        ("ascend-310p", MOE, "", EPLB, "load balancing"),
        ("ascend-310p", VISION, "", {}, "images in a request on the 310P. Pass --language-model"),
        ("ascend-310p", VISION | {"vision_config": {"width": 1152}}, "", {}, "images"),
        ("ascend-310p", SLIDING, "", {}, "overflow float16"),
        ("host", DENSE | {"architectures": ["BloomForCausalLM"]}, "", {}, "ALiBi"),
        ("host", DENSE | {"architectures": ["BloomModel"]}, "", {}, "ALiBi"),
        ("ascend-910b", DENSE | {"alibi": True}, "", {}, "ALiBi"),
    ],
)
def test_our_backends_limits(device, config, flags, layout, feature):
    (problem,) = verdict(config, device, flags, **layout).problems
    assert feature in problem.message
    assert verdict(config, "h200", flags, **layout).is_valid


def test_ascend_takes_w8a8_and_a_context_beyond_one_attention_call():
    config = quantised(MLA | {"max_position_embeddings": 1 << 20}, W8A8)
    assert verdict(config, "ascend-910b", tp=8).memory.longest_context == 1 << 20


def test_a_context_beyond_the_model():
    assert rules(verdict(DENSE, flags="--max-model-len 64k").problems) == {"context"}


@pytest.mark.parametrize(
    ("flags", "layout", "broken"),
    [
        ("--ubatch-size 2", {}, {"micro_batches"}),
        ("--enable-dbo", {"tp": 2, "ep": True}, {"micro_batches"}),
        ("--enable-dbo", {"tp": 2}, set()),
        ("--enable-dbo --all2all-backend deepep_low_latency", {"dp": 2, "ep": True}, set()),
    ],
)
def test_micro_batches_need_communication_that_they_can_overlap(flags, layout, broken):
    assert rules(verdict(MOE, flags=flags, **layout).problems) == broken
