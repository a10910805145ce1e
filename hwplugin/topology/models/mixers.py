"""The half of a layer that mixes tokens, read from a config: attention or a recurrent layer."""

from collections.abc import Sequence
from typing import TypeVar

from hwplugin.topology.models.config import WITHOUT_MLA, Section, wrong_value
from hwplugin.topology.models.families import Family
from hwplugin.topology.models.model import (
    SCALE_BYTES,
    Cache,
    CacheKind,
    Count,
    Layer,
    Matrix,
    Split,
)

V4_ENTRY_BYTES = 584
V4_INDEXED_RATIO = 4  # layers of this compression have an indexer, and overlapping windows
HALF_BYTES, FLOAT32_BYTES = 2, 4

Item = TypeVar("Item")


def of_layer(text: Section, kind: type[Item], key: str, index: int) -> Item | None:
    """This layer's entry in a list that has one for each. None where there is no such list."""
    entries: Sequence[Item] = text.items(kind, key)
    if entries and index >= len(entries):
        raise wrong_value(key, entries, "one entry for each layer")
    return entries[index] if entries else None


def read_mixer(text: Section, family: Family, index: int) -> Layer:
    layer_type = of_layer(text, str, "layer_types", index)
    if "linear_attn_config" in text:
        linear = text.section("linear_attn_config")
        if index + 1 in linear.items(int, "kda_layers"):
            return _delta_attention(text, linear)
    elif "linear_num_key_heads" in text:
        is_full = (index + 1) % text.size("full_attention_interval", default=1) == 0
        if layer_type == "linear_attention" or not (layer_type or is_full):
            return _gated_delta_net(text)
    if "o_groups" in text:
        return _compressed_attention(text, index)
    if "kv_lora_rank" in text:
        return _latent_attention(text) + _indexer(text, index)
    return grouped_attention(text, family, index, _is_sliding(text, layer_type, index))


def _is_sliding(text: Section, layer_type: str | None, index: int) -> bool:
    if "hybrid_layer_pattern" in text:
        return bool(of_layer(text, int, "hybrid_layer_pattern", index))
    if layer_type:
        return layer_type == "sliding_attention"
    if period := text.size("sliding_window_pattern", default=0):
        return (index + 1) % period != 0
    return text.get(True, "use_sliding_window") and index >= text.get(0, "max_window_layers")


def grouped_attention(text: Section, family: Family, index: int, is_sliding: bool) -> Layer:
    def size(*keys: str, default: int | None = None) -> int:
        """MiMo prefixes the keys of its sliding layers, and Gemma those of its others."""
        own = f"swa_{keys[0]}" if is_sliding else f"global_{keys[0]}"
        return text.size(own, default=0) or text.size(*keys, default=default)

    hidden, heads = text.size("hidden_size"), size("num_attention_heads")
    kv_heads = size("num_key_value_heads", default=heads)
    if not is_sliding and text.get(False, "attention_k_eq_v"):
        kv_heads = text.size("num_global_key_value_heads", default=kv_heads)
    key = size("head_dim", "attention_head_dim", default=max(1, hidden // heads))
    value = size("v_head_dim", default=key)
    queries = heads * key * (2 if text.get(False, "attn_output_gate") else 1)
    window = text.size("sliding_window", "sliding_window_size", default=0) * is_sliding
    owns_cache = index < text.size("num_hidden_layers") - text.get(0, "num_kv_shared_layers")
    name = family.attention
    return Layer(
        (
            Matrix(f"{name}.q_proj", queries, hidden, Split.FUSED),
            Matrix(f"{name}.k_proj", kv_heads * key, hidden, Split.FUSED, most_shards=kv_heads),
            Matrix(f"{name}.v_proj", kv_heads * value, hidden, Split.FUSED, most_shards=kv_heads),
            Matrix(f"{name}.o_proj", hidden, heads * value, Split.ROW),
        ),
        (Cache(CacheKind.KEYS_AND_VALUES, key + value, kv_heads, window),) * owns_cache,
        (
            Count("heads", "query heads", heads),
            Count("kv_heads", "KV heads", kv_heads, may_be_copied=family.copies_kv_heads),
        ),
    )


def _latent_attention(text: Section) -> Layer:
    hidden, heads = text.size("hidden_size"), text.size("num_attention_heads")
    latent, rope = text.size("kv_lora_rank"), text.size("qk_rope_head_dim", default=0)
    key, value = text.size("qk_nope_head_dim"), text.size("v_head_dim")
    matrices = [
        Matrix("self_attn.kv_a_proj_with_mqa", latent + rope, hidden),
        Matrix("self_attn.kv_b_proj", heads * (key + value), latent, Split.COLUMN),
        Matrix("self_attn.o_proj", hidden, heads * value, Split.ROW),
    ]
    if rank := text.size("q_lora_rank", default=0):
        matrices.append(Matrix("self_attn.q_a_proj", rank, hidden))
    name = "self_attn.q_b_proj" if rank else "self_attn.q_proj"
    matrices.append(Matrix(name, heads * (key + rope), rank or hidden, Split.COLUMN))
    if text.get(False, "mla_use_output_gate"):
        matrices.append(Matrix("self_attn.g_proj", heads * value, hidden, Split.FUSED))
    cache = Cache(CacheKind.LATENT, latent + rope, entries_read=text.size("index_topk", default=0))
    if WITHOUT_MLA in text:  # vLLM then pads each value to the size of a key
        cache = Cache(CacheKind.KEYS_AND_VALUES, 2 * (key + rope), heads)
    return Layer(tuple(matrices), (cache,), (Count("heads", "query heads", heads),))


def _indexer(text: Section, index: int) -> Layer:
    if "index_topk" not in text or _shares_an_indexer(text, index):
        return Layer()
    hidden, heads, dim = map(text.size, ("hidden_size", "index_n_heads", "index_head_dim"))
    return Layer(
        (
            Matrix("self_attn.indexer.wq_b", heads * dim, text.size("q_lora_rank")),
            Matrix("self_attn.indexer.wk", dim + heads, hidden, is_quantisable=False),
        ),
        (Cache(CacheKind.INDEX, dim),),
    )


def _shares_an_indexer(text: Section, index: int) -> bool:
    if "indexer_types" in text:
        return of_layer(text, str, "indexer_types", index) == "shared"
    if "index_topk_pattern" in text:
        return "".join(map(str, _listed(text, "index_topk_pattern")))[index : index + 1] == "S"
    place = max(0, index + 1 - text.get(2, "index_skip_topk_offset"))
    return place % text.size("index_topk_freq", default=1) != 0


def _listed(text: Section, key: str) -> Sequence[str]:
    return text.get("", key) if isinstance(text.values[key], str) else text.items(str, key)


def _compressed_attention(text: Section, index: int) -> Layer:
    """DeepSeek-V4's: a short window of every token, and a compressed cache of them all."""
    hidden, heads, dim = map(text.size, ("hidden_size", "num_attention_heads", "head_dim"))
    rank, groups, out_rank = map(text.size, ("q_lora_rank", "o_groups", "o_lora_rank"))
    matrices = [
        Matrix("attn.wq_a", rank + dim, hidden),
        Matrix("attn.wq_b", heads * dim, rank, Split.COLUMN),
        Matrix("attn.wo_a", groups * out_rank, heads * dim // groups, Split.COLUMN),
        Matrix("attn.wo_b", hidden, groups * out_rank, Split.ROW),
    ]
    caches = [Cache(CacheKind.PACKED, V4_ENTRY_BYTES, window=text.size("sliding_window"))]
    ratio = of_layer(text, int, "compress_ratios", index) or 0
    compressed = [(dim, V4_ENTRY_BYTES)] if ratio > 1 else []
    if ratio == V4_INDEXED_RATIO:
        index_heads, index_dim = text.size("index_n_heads"), text.size("index_head_dim")
        matrices.append(Matrix("attn.indexer.wq_b", index_heads * index_dim, rank))
        compressed.append((index_dim, index_dim + SCALE_BYTES))
    overlap = 2 if ratio == V4_INDEXED_RATIO else 1
    for width, entry_bytes in compressed:
        state = 2 * overlap * width  # values and their gates
        matrices.append(Matrix("attn.compressor", state, hidden, is_quantisable=False))
        caches.append(Cache(CacheKind.PACKED, entry_bytes, tokens_per_entry=ratio))
        caches.append(Cache(CacheKind.PACKED, state * FLOAT32_BYTES, window=overlap * ratio))
    streams = text.size("hc_mult", default=1)
    # Two mixes of the residual streams, in float32.
    mixes = 2 * (streams + 2) * streams * FLOAT32_BYTES // HALF_BYTES
    matrices.append(Matrix("hc_fn", mixes, streams * hidden, is_quantisable=False))
    counts = (Count("heads", "query heads", heads), Count("heads", "output groups", groups))
    return Layer(tuple(matrices), tuple(caches), counts)


def _state(convolved: int, kernel: int, recurrent: int, dtype: str) -> tuple[Cache, ...]:
    recurrent_bytes = recurrent * (FLOAT32_BYTES if dtype == "float32" else HALF_BYTES)
    return (Cache(CacheKind.STATE, convolved * (kernel - 1) * HALF_BYTES + recurrent_bytes),)


def _gated_delta_net(text: Section) -> Layer:
    hidden, key_dim = text.size("hidden_size"), text.size("linear_key_head_dim")
    key_heads, value_heads = text.size("linear_num_key_heads"), text.size("linear_num_value_heads")
    values = value_heads * text.size("linear_value_head_dim")
    convolved, kernel = 2 * key_heads * key_dim + values, text.size("linear_conv_kernel_dim")
    name = "in_proj_qkvz" if text.get("", "model_type") == "qwen3_next" else "in_proj_qkv"
    return Layer(
        (
            Matrix(f"linear_attn.{name}", convolved + values, hidden, Split.FUSED),
            Matrix("linear_attn.in_proj_ba", 2 * value_heads, hidden, Split.FUSED, 0, False),
            Matrix("linear_attn.out_proj", hidden, values, Split.ROW),
        ),
        _state(convolved, kernel, values * key_dim, text.get("", "mamba_ssm_dtype")),
        (
            Count("linear_heads", "key heads of the linear layers", key_heads),
            Count("linear_heads", "value heads of the linear layers", value_heads),
        ),
    )


def _delta_attention(text: Section, linear: Section) -> Layer:
    """Kimi's KDA."""
    hidden, heads, dim = text.size("hidden_size"), linear.size("num_heads"), linear.size("head_dim")
    width, has_full_gate = heads * dim, linear.get(False, "use_full_rank_gate")
    low_rank_gates = 1 if has_full_gate else 2
    return Layer(
        (
            Matrix("self_attn.q_proj", (3 + has_full_gate) * width + heads, hidden, Split.FUSED),
            Matrix("self_attn.f_a_proj", low_rank_gates * dim, hidden),
            Matrix("self_attn.f_b_proj", low_rank_gates * width, dim, Split.COLUMN),
            Matrix("self_attn.o_proj", hidden, width, Split.ROW),
        ),
        _state(3 * width, linear.size("short_conv_kernel_size"), width * dim, "float32"),
        (Count("linear_heads", "heads of the linear layers", heads),),
    )


def mamba(text: Section) -> Layer:
    hidden, heads = text.size("hidden_size"), text.size("mamba_num_heads")
    groups, state = text.size("n_groups", "mamba_n_groups"), text.size("ssm_state_size")
    width = heads * text.size("mamba_head_dim")
    convolved = width + 2 * groups * state
    dtype = text.get("float32", "mamba_ssm_cache_dtype")
    return Layer(
        (
            Matrix("mixer.in_proj", width + convolved + heads, hidden, Split.FUSED),
            Matrix("mixer.out_proj", hidden, width, Split.ROW),
        ),
        _state(convolved, text.size("conv_kernel", "mamba_d_conv"), width * state, dtype),
        (
            Count("mamba", "Mamba heads", heads),
            Count("mamba", "Mamba groups", groups, may_be_copied=groups == 1),
        ),
    )
