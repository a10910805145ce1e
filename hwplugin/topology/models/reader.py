"""Turns a transformers config into the planner's model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hwplugin.topology.models import converted, dialects, feed_forward, methods, mixers
from hwplugin.topology.models.config import (
    AT_LOAD,
    HAS_POOLING_MODULE,
    MISPLACED_OVERRIDE,
    QUANTISATION_KEYS,
    TEXT_CONFIGS,
    WITHOUT_MLA,
    Section,
    wrong_value,
)
from hwplugin.topology.models.families import FAMILIES, UNKNOWN, Family
from hwplugin.topology.models.model import CacheKind, Layer, Matrix, Model, Tower
from hwplugin.topology.models.quantisation import (
    OUTPUT_HEAD,
    Quantisation,
    Scheme,
    ceil_div,
    read_quantisation,
)

MAX_LAYERS = 1024
MAX_ROPE_FACTOR = 1024
CONTEXT_OF_A_SILENT_CONFIG = 2048
# With the others, vLLM multiplies the context by the scaling factor.
ROPE_TYPES_OF_STATED_LENGTH = ("su", "longrope", "llama3", "yarn", "deepseek_yarn")
# How vLLM tells from an architecture's name that it pools, or that it generates after all.
_POOLING_ENDINGS = (
    *("Model", "MaskedLM", "ColBERT"),
    *("Classification", "ForTextEncoding", "ForRewardModeling", "ForRanking", "ForRetrieval"),
)
_GENERATING_ENDINGS = (
    *("ChatModel", "LMHeadModel", "ChatGLMModel", "NemotronLabsDiffusionModel"),
    *("MiDashengLMModel", "MossAudioModel", "UltravoxModel"),
)
_TWO_WAY_IMAGE_TYPES = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
_ALWAYS_ALIBI = ("BloomForCausalLM", "BloomModel", "Step1ForCausalLM")
FLOAT16_OVERFLOWS = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
_SEARCHED_WIDTH_UNIT = 256
MAX_WIDENING = 1024
_PREFIXES = ("model.", "backbone.")
_NESTED_PREFIXES = ("model.language_model.", "language_model.model.")
_MLP_NAMES = ("block_sparse_moe", "feed_forward", "moe")
_BLOCK_LETTERS = (("mamba", "M"), ("linear", "M"), ("attention", "*"), ("mlp", "-"), ("moe", "E"))


def read_model(config: Mapping[str, Any]) -> Model:
    top = Section(config)
    architecture = next(iter(top.items(str, "architectures")), "an unnamed architecture")
    top = Section({**top.section("thinker_config").values, **config})  # of Qwen's Omni models
    family = FAMILIES.get(architecture, UNKNOWN)
    nested = top.section(*TEXT_CONFIGS)
    stated = {key: value for key, value in (nested.values or config).items() if value is not None}
    added = {WITHOUT_MLA: config.get(WITHOUT_MLA)}
    text = Section({**family.defaults, **dialects.with_usual_keys(stated), **added})
    if pattern := _block_pattern(text):
        text = Section({**text.values, "num_hidden_layers": len(pattern)})
    hidden, depth = text.size("hidden_size"), text.size("num_hidden_layers")
    drafts = text.size("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0)
    if depth + drafts > MAX_LAYERS:
        raise wrong_value("num_hidden_layers", depth + drafts, f"at most {MAX_LAYERS}")

    holder = top if any(key in top for key in QUANTISATION_KEYS) else text
    settings = holder.section(*QUANTISATION_KEYS)
    quantisation = read_quantisation(
        settings,
        has_fp4_experts="o_groups" in text and text.get("fp4", "expert_dtype") == "fp4",
    )
    prefixes = _PREFIXES + _NESTED_PREFIXES * bool(nested.values)
    shapes = [_read_layer(text, family, pattern, index) for index in range(depth)]
    shapes += [_draft_layer(shapes, hidden)] * drafts
    head_size = text.size("head_dim", default=hidden // text.size("num_attention_heads"))
    kinds: dict[Layer, int] = {}
    layers = [
        kinds.setdefault(_quantised(layer, quantisation, prefixes, family, index), len(kinds))
        for index, layer in enumerate(shapes)
    ]
    model_type = top.get("", "model_type")
    vision = _vision_section(top, architecture)
    method = methods.loading_method(quantisation.method, quantisation.algorithm, model_type)
    return Model(
        architecture=architecture,
        family=family,
        hidden=hidden,
        heads=text.size("num_attention_heads"),
        vocab=text.size("vocab_size"),
        context=_context(text),
        dtype=text.get(top.get("bfloat16", "dtype", "torch_dtype"), "dtype", "torch_dtype"),
        ties_embeddings=text.get(top.get(False, "tie_word_embeddings"), "tie_word_embeddings"),
        head_scheme=quantisation.scheme([OUTPUT_HEAD]),
        embedding_width=hidden + depth * text.size("hidden_size_per_layer_input", default=0),
        kinds=tuple(kinds),
        layers=tuple(layers[:depth]),
        draft_layers=tuple(layers[depth:]),
        tower=_read_tower(vision, hidden),
        has_vision=bool(vision.values),
        quantisation=quantisation.method,
        has_fp8_cache=quantisation.has_fp8_cache,
        is_mla=("kv_lora_rank" in text and WITHOUT_MLA not in text) or "o_groups" in text,
        is_sparse="index_topk" in text,
        has_chunked_attention="attention_chunk_size" in text,
        doubts=_doubts(top, architecture, quantisation),
        is_pooling=top.get(False, HAS_POOLING_MODULE) or _is_named_as_pooling(architecture),
        is_encoder_decoder=top.get(False, "is_encoder_decoder"),
        drafts_share_an_index=text.get(False, "index_share_for_mtp_iteration"),
        objection=quantisation.objection,
        weights=converted.weights_of(settings),
        has_uneven_heads=text.size("v_head_dim", default=head_size) != head_size,
        has_two_way_images=model_type in _TWO_WAY_IMAGE_TYPES
        or (bool(nested.values) and text.values.get("use_bidirectional_attention") == "vision"),
        checkpoint_method="" if AT_LOAD in settings else method,
        overflows_float16=model_type in FLOAT16_OVERFLOWS,
        has_alibi=has_alibi(architecture, text.values),
    )


def has_alibi(architecture: str, text_config: Mapping[str, object]) -> bool:
    """The engine asks here too, since vLLM's own test overlooks Step 1."""
    return architecture in _ALWAYS_ALIBI or bool(text_config.get("alibi"))


def _is_named_as_pooling(architecture: str) -> bool:
    return architecture.endswith(_POOLING_ENDINGS) and not architecture.endswith(
        _GENERATING_ENDINGS
    )


def _doubts(top: Section, architecture: str, quantisation: Quantisation) -> tuple[str, ...]:
    doubts = []
    if key := top.get("", MISPLACED_OVERRIDE):
        doubts.append(f"This model has no {key} for --hf-overrides to change, and vLLM may fail")
    if architecture not in FAMILIES:
        doubts.append(f"The planner does not know {architecture}")
    if quantisation.method and not quantisation.schemes:
        doubts.append(f"The planner counts this {quantisation.method} checkpoint as unquantised")
    return tuple(doubts)


def _block_pattern(text: Section) -> str:
    """Nemotron-H's layers each have one half, named by a letter."""
    if "mamba_num_heads" not in text:
        return ""
    return text.get("", "hybrid_override_pattern") or "".join(
        next((letter for word, letter in _BLOCK_LETTERS if word in name), "?")
        for name in text.items(str, "layers_block_type")
    )


def _read_layer(text: Section, family: Family, pattern: str, index: int) -> Layer:
    norms = Layer((Matrix("norms", 2, text.size("hidden_size"), is_quantisable=False),))
    match pattern[index : index + 1]:
        case "" if "block_configs" in text:
            return _searched_layer(text, family, index) + norms
        case "":
            mixer = mixers.read_mixer(text, family, index)
            return mixer + feed_forward.read_feed_forward(text, family, index) + norms
        case "M":
            return mixers.mamba(text)
        case "*":
            return mixers.grouped_attention(text, family, index, is_sliding=False)
        case "-":
            return feed_forward.mlp(text, family.mlp, text.size("intermediate_size"))
        case "E":
            return feed_forward.moe(text, family)
    raise wrong_value("hybrid_override_pattern", pattern, "made of M, *, - and E")


def _searched_layer(text: Section, family: Family, index: int) -> Layer:
    """An architecture search gave each layer its own widths, and removed some halves."""
    block = Section(mixers.of_layer(text, dict, "block_configs", index) or {})
    attention, mlp = block.section("attention"), block.section("ffn")
    layer = Layer()
    if not attention.get(False, "no_op"):
        kv_heads = text.size("num_attention_heads") // attention.size("n_heads_in_group")
        own = Section({**text.values, "num_key_value_heads": kv_heads})
        layer += mixers.grouped_attention(own, family, index, is_sliding=False)
    if not mlp.get(False, "no_op"):
        layer += feed_forward.mlp(text, family.mlp, _searched_width(mlp, text.size("hidden_size")))
    return layer


def _searched_width(mlp: Section, hidden: int) -> int:
    if "ffn_mult" not in mlp:
        return mlp.size("intermediate_size")
    factor = mlp.values["ffn_mult"]
    if not isinstance(factor, int | float) or not 0 < factor <= MAX_WIDENING:
        raise wrong_value("an ffn_mult of block_configs", factor, f"from 0 to {MAX_WIDENING}")
    # The factor is for an MLP of two matrices, and this one has three.
    return ceil_div(int(2 * factor * hidden / 3), _SEARCHED_WIDTH_UNIT) * _SEARCHED_WIDTH_UNIT


def _draft_layer(layers: list[Layer], hidden: int) -> Layer:
    """An MTP layer is taken to be like the fullest of the last attention layers."""
    attending = [
        layer for layer in layers if any(c.kind is not CacheKind.STATE for c in layer.caches)
    ]
    like = max(
        reversed(attending or layers), key=lambda layer: (bool(layer.experts), len(layer.caches))
    )
    return like + Layer((Matrix("eh_proj", hidden, 2 * hidden, is_quantisable=False),))


def _quantised(
    layer: Layer, quantisation: Quantisation, prefixes: tuple[str, ...], family: Family, index: int
) -> Layer:
    def scheme(name: str) -> Scheme | None:
        others = _MLP_NAMES if family is UNKNOWN else ()
        names = {name, *(name.replace("mlp", other, 1) for other in others)}
        spellings = [f"{prefix}layers.{index}.{one}" for prefix in prefixes for one in names]
        return quantisation.scheme(spellings)

    if not quantisation.schemes:
        return layer
    matrices = tuple(
        replace(matrix, scheme=scheme(matrix.name)) if matrix.is_quantisable else matrix
        for matrix in layer.matrices
    )
    experts = layer.experts and replace(layer.experts, scheme=scheme(layer.experts.name))
    return replace(layer, matrices=matrices, experts=experts)


def _context(text: Section) -> int:
    keys = ("max_position_embeddings", "model_max_length", "seq_length", "max_seq_len")
    context = text.size(*keys, default=CONTEXT_OF_A_SILENT_CONFIG)
    rope = text.section("rope_scaling", "rope_parameters")
    factor = rope.values.get("factor")
    if (
        isinstance(factor, int | float)
        and 1 <= factor <= MAX_ROPE_FACTOR
        and rope.get("", "rope_type", "type") not in ROPE_TYPES_OF_STATED_LENGTH
        and "gemma3" not in text.get("", "model_type")
    ):
        return int(context * factor)
    return context


def _vision_section(top: Section, architecture: str) -> Section:
    """--hf-overrides may name the text model inside a vision model, and leave its tower unused."""
    is_text_model = architecture in FAMILIES and architecture.endswith("ForCausalLM")
    return Section({}) if is_text_model else top.section("vision_config")


def _read_tower(vision: Section, text_hidden: int) -> Tower | None:
    hidden = vision.size("vt_hidden_size", "embed_dim", "hidden_size", default=0)
    depth = vision.size("vt_num_hidden_layers", "depth", "num_hidden_layers", default=0)
    if not (hidden and depth):
        return None
    heads = vision.size("vt_num_attention_heads", "num_heads", "num_attention_heads", default=1)
    width = vision.size("vt_intermediate_size", "intermediate_size", default=4 * hidden)
    is_gated = "hidden_activation" in vision or vision.get("", "hidden_act") == "silu"
    block = hidden * (4 * vision.size("qkv_hidden_size", default=hidden) + (2 + is_gated) * width)
    merged = 4 * hidden  # two by two patches
    mergers = 1 + len(vision.items(int, "deepstack_visual_indexes"))
    return Tower(depth * block + mergers * merged * (merged + text_hidden), heads, width, hidden)
