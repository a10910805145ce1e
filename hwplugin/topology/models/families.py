"""The architectures that the planner knows, and what vLLM does for each that no config says."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    attention: str = "self_attn"  # these four name modules, for the ignore lists
    mlp: str = "mlp"
    moe: str = "mlp"
    shared_expert: str = "shared_experts"
    copies_kv_heads: bool = True  # where TP is larger than their number
    needs_an_expert_a_rank: bool = False
    copies_shared_expert: bool = False  # under TP, DP and EP together
    copies_mlp: bool = False  # likewise
    copies_in_a_pipeline: bool = True  # or does neither under PP
    embeds_on_every_stage: bool = False
    needs_triton_attention: bool = False  # on a card before Hopper
    pads_shared_expert: bool = False  # to whole FP8 blocks
    least_expert_shard: int = 0  # narrower ones are padded
    always_takes_ep: bool = False  # transformers gives its dense models a count of experts too
    caches_fp8_on_blackwell: bool = False
    takes_a_bfloat16_cache_for_auto: bool = False
    # Where TP does not divide a vision tower's heads. "whole" is never split.
    tower: Literal["refuses", "copies", "whole"] = "whole"
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of transformers' config class
    dcp_comm_backend: str | None = None  # where vLLM gives that flag another default


UNKNOWN = Family()
_PLAIN = Family()
_DEEPSEEK = Family(copies_shared_expert=True)
_SPARSE = replace(_DEEPSEEK, copies_mlp=True)
_KIMI_LINEAR = replace(
    _SPARSE, moe="block_sparse_moe", least_expert_shard=256, copies_in_a_pipeline=False
)
_QWEN_MOE = Family(shared_expert="shared_expert", needs_an_expert_a_rank=True)
_QWEN_HYBRID = replace(
    _QWEN_MOE,
    copies_shared_expert=True,
    defaults={"attn_output_gate": True, "full_attention_interval": 4},
)
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_GEMMA_3 = Family(
    embeds_on_every_stage=True,
    defaults={
        **_GEMMA,
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131_072,
    },
)
_GEMMA_4 = Family(moe="moe", needs_triton_attention=True, defaults=_GEMMA)
_LLAMA_4 = Family(
    mlp="feed_forward",
    moe="feed_forward",
    shared_expert="shared_expert",
    copies_shared_expert=True,
    tower="refuses",
    defaults={"n_shared_experts": 1},
)

FAMILIES: Mapping[str, Family] = MappingProxyType(
    {
        "DeciLMForCausalLM": _PLAIN,
        "DeepseekV2ForCausalLM": _DEEPSEEK,
        "DeepseekV3ForCausalLM": _DEEPSEEK,
        "DeepseekV32ForCausalLM": replace(_SPARSE, takes_a_bfloat16_cache_for_auto=True),
        "DeepseekV4ForCausalLM": replace(
            _DEEPSEEK,
            attention="attn",
            moe="ffn",
            pads_shared_expert=True,
            copies_in_a_pipeline=False,
        ),
        "Gemma2ForCausalLM": Family(
            embeds_on_every_stage=True, defaults={**_GEMMA, "sliding_window_pattern": 2}
        ),
        "Gemma3ForCausalLM": _GEMMA_3,
        "Gemma3ForConditionalGeneration": replace(_GEMMA_3, tower="copies"),
        "Gemma4ForCausalLM": _GEMMA_4,
        "Gemma4ForConditionalGeneration": _GEMMA_4,
        "Glm4MoeForCausalLM": _PLAIN,
        "Glm4MoeLiteForCausalLM": _PLAIN,
        "Glm4vMoeForConditionalGeneration": Family(tower="refuses"),
        "GlmMoeDsaForCausalLM": replace(
            _SPARSE, caches_fp8_on_blackwell=True, dcp_comm_backend="a2a"
        ),
        "GptOssForCausalLM": Family(copies_kv_heads=False, needs_triton_attention=True),
        "KimiK25ForConditionalGeneration": replace(_DEEPSEEK, tower="copies"),
        "KimiK3ForConditionalGeneration": replace(_KIMI_LINEAR, tower="copies"),
        "KimiLinearForCausalLM": _KIMI_LINEAR,
        "Llama4ForCausalLM": _LLAMA_4,
        "Llama4ForConditionalGeneration": _LLAMA_4,
        "LlamaForCausalLM": _PLAIN,
        "MiMoV2FlashForCausalLM": Family(needs_an_expert_a_rank=True),
        "MiniMaxM2ForCausalLM": Family(moe="block_sparse_moe", needs_an_expert_a_rank=True),
        "MistralForCausalLM": _PLAIN,
        "MixtralForCausalLM": Family(moe="block_sparse_moe", embeds_on_every_stage=True),
        "NemotronHForCausalLM": replace(
            _DEEPSEEK, attention="mixer", mlp="mixer", moe="mixer", always_takes_ep=True
        ),
        "Qwen2ForCausalLM": _PLAIN,
        "Qwen2_5_VLForConditionalGeneration": Family(tower="refuses"),
        "Qwen3ForCausalLM": _PLAIN,
        "Qwen3MoeForCausalLM": _QWEN_MOE,
        "Qwen3NextForCausalLM": _QWEN_HYBRID,
        "Qwen3VLForConditionalGeneration": Family(tower="refuses"),
        "Qwen3VLMoeForConditionalGeneration": replace(_QWEN_MOE, tower="refuses"),
        "Qwen3_5ForCausalLM": _QWEN_HYBRID,
        "Qwen3_5MoeForCausalLM": _QWEN_HYBRID,
        "Qwen3_5ForConditionalGeneration": replace(_QWEN_HYBRID, tower="refuses"),
        "Qwen3_5MoeForConditionalGeneration": replace(_QWEN_HYBRID, tower="refuses"),
    }
)
