"""Invented configs, and short ways to ask the planner about them."""

from hwplugin.topology.judge import Judge
from hwplugin.topology.machines.cluster import Cluster, usual_fabric
from hwplugin.topology.machines.devices import find_device
from hwplugin.topology.models.reader import read_model
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.options import read_options

DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 10,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 49152,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
MOE = DENSE | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
}
MLA = DENSE | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "head_dim": None,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "kv_lora_rank": 512,
    "q_lora_rank": 1024,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1024,
    "num_nextn_predict_layers": 1,
}
SPARSE = MLA | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "indexer_types": ["full", "shared"] * 5,
}
SLIDING = DENSE | {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "sliding_window": 1024,
    "tie_word_embeddings": True,
}
HYBRID = MOE | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_hidden_layers": 12,
    "num_key_value_heads": 2,
    "shared_expert_intermediate_size": 512,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
VISION = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "text_config": DENSE | {"architectures": None, "model_type": "qwen3_vl_text"},
    "vision_config": {
        "depth": 24,
        "hidden_size": 768,
        "num_heads": 12,
        "intermediate_size": 3072,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [2],
    },
}

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


def compressed(weights, inputs=None, format="pack-quantized", ignore=()):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "ignore": ["lm_head", *ignore],
        "config_groups": {"group_0": group},
    }


_INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
W8A8 = compressed(
    _INT8 | {"strategy": "channel"}, _INT8 | {"strategy": "token", "dynamic": True}, "int-quantized"
)
INT4 = compressed(_INT8 | {"num_bits": 4, "strategy": "group", "group_size": 128})


def quantised(config, settings, **changes):
    return config | {"quantization_config": settings | changes}


INVENTED = {
    "mla": MLA,
    "sliding": SLIDING | {"hidden_size": 3072},
    "hybrid": HYBRID,
    "vision": VISION,
    "sparse": SPARSE,
    "mla fp8": quantised(MLA, BLOCK_FP8),
    "moe awq": quantised(MOE, AWQ),
    "moe gptq": quantised(MOE, GPTQ),
    "moe int4": quantised(MOE, INT4, ignore=["lm_head", "re:.*mlp.gate$"]),
    "mla w8a8": quantised(MLA, W8A8, ignore=["lm_head", "re:.*mlp.gate$"]),
}


def make_judge(config, device="h100-80gb", flags="", nodes=8, per_node=8, fabric=None, **geometry):
    device = find_device(device)
    cluster = Cluster(device, nodes, fabric or usual_fabric(device, per_node))
    return Judge(read_model(config), read_options(flags.split()), cluster, **geometry)


def verdict(config, device="h100-80gb", flags="", **layout):
    return make_judge(config, device, flags, replicas=1).judge(Layout(**layout))


def rules(problems):
    return {problem.rule for problem in problems}
