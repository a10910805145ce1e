"""Configs that give the usual shapes under other keys, rewritten with the usual ones."""

from collections.abc import Mapping
from types import MappingProxyType

from hwplugin.errors import BadInputError

Config = dict[str, object]

MISTRAL_CONTEXT = 128_000  # what vLLM takes where params.json names none
# The usual key, and what GPT-2, OPT, ChatGLM, EXAONE and others call it.
_SYNONYMS = MappingProxyType(
    {
        "hidden_size": ("n_embd", "n_embed", "d_model"),
        "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
        "num_attention_heads": ("n_head", "n_heads"),
        "num_key_value_heads": ("multi_query_group_num", "n_head_kv", "num_kv_heads"),
        "intermediate_size": ("ffn_hidden_size", "ffn_dim", "n_inner"),
        "vocab_size": ("padded_vocab_size",),
        "max_position_embeddings": ("n_positions",),
    }
)
# Their MLP has two matrices and no gate. It is four times as wide as the model, unless they say.
UNGATED_TYPES = (
    *("bert", "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "opt", "phi"),
    *("roberta", "starcoder2", "xlm-roberta"),
)
_USUAL_WIDENING = 4
_MAY_BE_LISTS = ("intermediate_size", "moe_intermediate_size", "moe_topk", "num_key_value_heads")
_MISTRAL_KEYS = MappingProxyType(
    {"dim": "hidden_size", "hidden_dim": "intermediate_size", "n_kv_heads": "num_key_value_heads"}
)
_MISTRAL_EXPERT_KEYS = MappingProxyType(
    {
        "expert_hidden_dim": "moe_intermediate_size",
        "num_shared_experts": "n_shared_experts",
        "route_every_n": "moe_layer_freq",
    }
)


def with_usual_keys(stated: Mapping[str, object]) -> Config:
    """`stated` is a language model's part of a config, without its nulls."""
    config = dict(stated)
    for usual, synonyms in _SYNONYMS.items():
        if synonym := next((key for key in synonyms if key in stated), None):
            config.setdefault(usual, stated[synonym])
    if stated.get("multi_query") is True and not stated.get("new_decoder_architecture"):
        config["num_key_value_heads"] = 1
    hidden = config.get("hidden_size")
    if config.get("model_type") in UNGATED_TYPES and isinstance(hidden, int):
        config.setdefault("intermediate_size", _USUAL_WIDENING * hidden)
    for key in _MAY_BE_LISTS:
        if isinstance(values := config.get(key), list) and values:
            config[key] = _same_in_every_layer(key, values)
    return config


def _same_in_every_layer(key: str, values: list[object]) -> object:
    if any(value != values[0] for value in values):
        raise BadInputError(
            f"The model's config gives {key} layer by layer, which the planner cannot read.",
            "For an estimate, give their mean with --hf-overrides.",
        )
    return values[0]


def from_mistral(params: Mapping[str, object]) -> Config:
    """The config that vLLM makes of Mistral's own params.json."""
    config = {_MISTRAL_KEYS.get(key, key): value for key, value in params.items()}
    architecture, model_type = "MistralForCausalLM", "mistral"
    if isinstance(experts := config.pop("moe", None), dict):
        config |= {_MISTRAL_EXPERT_KEYS.get(key, key): value for key, value in experts.items()}
        architecture, model_type = "MixtralForCausalLM", "mixtral"
        if experts.get("num_shared_experts"):
            architecture, model_type = "MistralLarge3ForCausalLM", "deepseek_v3"
    if isinstance(settings := config.pop("quantization", None), dict):
        is_fp8 = settings.get("qformat_weight") == "fp8_e4m3"
        fp8 = {"quant_method": "fp8", "activation_scheme": "static"}
        config["quantization_config"] = fp8 if is_fp8 else settings
    if tower := config.pop("vision_encoder", None):
        config["vision_config"] = tower
    if isinstance(config.get("sliding_window"), list):
        del config["sliding_window"]  # a pattern of layers, which are all counted as full ones
    config.setdefault("max_position_embeddings", params.get("max_seq_len", MISTRAL_CONTEXT))
    config.setdefault("tie_word_embeddings", params.get("tied_embeddings", False))
    return with_usual_keys(config) | {"architectures": [architecture], "model_type": model_type}
