"""Configs with the shapes and weight formats of the published MLA models."""

import json

_SHARED = {
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
    "tie_word_embeddings": False,
    # Layers of each kind, and an indexer that runs once the experts hold their workspace.
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
}
_SPARSE = {"index_topk": 2048, "index_head_dim": 128}
_GLM = _SHARED | {
    **_SPARSE,
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "indexer_types": ["full", "shared", "full"],
    "indexer_rope_interleave": True,
    "index_share_for_mtp_iteration": True,
    "moe_router_dtype": "float32",
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 1 << 20,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
}
_DEEPSEEK = _SHARED | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 163840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_SPARSE_DEEPSEEK = _DEEPSEEK | {
    **_SPARSE,
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 64,
}
_MXFP4 = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {
        "experts": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32},
        }
    },
    "ignore": [
        "re:.*(self_attn|shared_experts|lm_head|vision_tower|mm_projector).*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
}
_KIMI_TEXT = {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "dtype": "bfloat16",
    "vocab_size": 163840,
    "hidden_size": 7168,
    "intermediate_size": 33792,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "attn_res_block_size": 12,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1 << 20,
    "num_attention_heads": 96,
    "num_key_value_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "latent_moe_use_norm": True,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "use_grouped_topk": True,
    "num_expert_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "tie_word_embeddings": False,
    "quantization_config": _MXFP4,
    # As in the published model, the first layer is linear attention. These count from 1.
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "linear_attn_config": {
        "kda_layers": [1, 2],
        "full_attn_layers": [3],
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    # The published checkpoint has no MTP layer, though vLLM has a class for one.
    "num_nextn_predict_layers": 1,
}
_KIMI = {
    "architectures": ["KimiK3ForConditionalGeneration"],
    "model_type": "kimi_k3",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "text_config": _KIMI_TEXT,
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# Only the routed experts are quantised, and not the draft layer's. It asks for an fp8 cache.
_NVFP4 = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "group_size": 16,
    "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
    "ignore": ["lm_head", "*.layers.0.*", "*.self_attn*", "*.shared_experts*", "*.layers.3*"],
}
CONFIGS = {
    "glm-fp8": _GLM | {"quantization_config": _FP8},
    "glm-nvfp4": _GLM | {"quantization_config": _NVFP4},
    "deepseek-v3": _DEEPSEEK | {"quantization_config": _FP8},
    "deepseek-v3.2": _SPARSE_DEEPSEEK | {"quantization_config": _FP8 | {"scale_fmt": "ue8m0"}},
    "kimi-k3": _KIMI,
}


def write(name, root):
    folder = root / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return str(folder)
