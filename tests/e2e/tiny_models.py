"""Tiny random models of the real architectures. MLA ones keep the real head sizes."""

import zlib

from hwplugin.diagnostics.selftest.engine import save_random_model

VOCAB_SIZE = 512
# Small steps and pages, so that short prompts are chunked and cross pages.
FLAGS = (
    "--skip-tokenizer-init",
    "--max-num-batched-tokens",
    48,
    "--max-num-seqs",
    8,
    "--block-size",
    16,
    "--kv-cache-memory-bytes",
    "32M",
)
PROMPT_LENGTHS = (1, 15, 16, 33, 130)

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    # Wide enough for attention to be sharp, so that a wrong mask or scale shows.
    "initializer_range": 0.08,
}
_DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_SPARSE = {
    **_DEEPSEEK,
    "q_lora_rank": 64,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_group": 1,
    "topk_group": 1,
    "pad_token_id": None,  # its embedding of zeros would score every key alike
    "index_topk": 24,
    # With fewer, some keys would score 0 on every head, and transformers breaks ties at random.
    "index_n_heads": 32,
    "index_head_dim": 128,
}
_GROUPED_QUERIES = {"num_key_value_heads": 2, "head_dim": 128}
_DELTA_NET = {
    **_GROUPED_QUERIES,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
    "max_position_embeddings": 1024,
}
_SHARED_EXPERT = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_CONFIGS = {
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT | {"head_dim": 256},
    "gpt_oss": {
        "num_key_value_heads": 2,
        "head_dim": 64,
        "sliding_window": 24,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
    },
    "deepseek_v2": {
        **_DEEPSEEK,
        "q_lora_rank": None,
        "topk_method": "greedy",
        "n_group": 1,
        "topk_group": 1,
    },
    "deepseek_v3": {
        **_DEEPSEEK,
        "q_lora_rank": 64,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "n_group": 4,
        "topk_group": 2,
    },
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": {
        **_SPARSE,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "indexer_rope_interleave": True,
        "indexer_types": ["full", "shared", "full"],
    },
    "gemma2": {
        **_GROUPED_QUERIES,
        "sliding_window": 24,
        "attn_logit_softcapping": 5.0,
        "query_pre_attn_scalar": 32,
    },
    "glm4_moe": {
        **_GROUPED_QUERIES,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "glm4_moe_lite": {**_DEEPSEEK, "q_lora_rank": 64, "qk_nope_head_dim": 192, "v_head_dim": 256},
    "llama4_text": {
        **_GROUPED_QUERIES,
        "num_hidden_layers": 4,
        "num_local_experts": 4,
        "intermediate_size_mlp": 64,
        "attention_chunk_size": 32,
    },
    "mistral": {**_GROUPED_QUERIES, "sliding_window": 24},
    "qwen3": _GROUPED_QUERIES,
    "qwen3_moe": {
        **_GROUPED_QUERIES,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "minimax_m2": {
        **_GROUPED_QUERIES,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "rotary_dim": 128,
    },
}


def settings_of(name):
    return _COMMON | _CONFIGS[name]


def build(name, root, **changes):
    folder = root / (f"{name}-{zlib.crc32(repr(changes).encode()):x}" if changes else name)
    if not folder.exists():
        save_random_model(folder, name, settings_of(name) | changes)
    return folder
