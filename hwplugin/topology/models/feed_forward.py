"""The half of a layer that works on each token, read from a config: an MLP or experts."""

from dataclasses import replace

from hwplugin.topology.models.config import Section
from hwplugin.topology.models.dialects import UNGATED_TYPES
from hwplugin.topology.models.families import Family
from hwplugin.topology.models.mixers import of_layer
from hwplugin.topology.models.model import Experts, Layer, Matrix, Split

EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")


def read_feed_forward(text: Section, family: Family, index: int) -> Layer:
    hidden, extra = text.size("hidden_size"), Layer()
    if per_layer := text.size("hidden_size_per_layer_input", default=0):
        extra = Layer((Matrix("per_layer_input_gate", 3 * per_layer, hidden),))
    if "enable_moe_block" in text:  # Gemma 4's experts stand beside its MLP
        beside = moe(text, family) if text.get(False, "enable_moe_block") else Layer()
        shares_cache = index >= text.size("num_hidden_layers") - text.get(0, "num_kv_shared_layers")
        is_double = shares_cache and text.get(False, "use_double_wide_mlp")
        return mlp(text, family.mlp, text.size("intermediate_size") << is_double) + beside + extra
    if _has_experts(text, index):
        return moe(text, family)
    return mlp(text, family.mlp, text.size("intermediate_size_mlp", "intermediate_size"))


def _has_experts(text: Section, index: int) -> bool:
    if not text.size(*EXPERT_COUNT_KEYS, default=0):
        return False
    if isinstance(text.values.get("moe_layer_freq"), list):
        return bool(of_layer(text, int, "moe_layer_freq", index))
    if "first_k_dense_replace" not in text and "mlp_layer_types" in text:
        return of_layer(text, str, "mlp_layer_types", index) != "dense"
    return (
        index >= text.get(0, "first_k_dense_replace")
        and index % text.size("moe_layer_freq", default=1) == 0
        and (index + 1) % text.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        == 0
        and index not in text.items(int, "mlp_only_layers")
    )


def _is_gated(text: Section) -> bool:
    return (
        text.get("", "mlp_hidden_act") != "relu2"
        and text.values.get("model_type") not in UNGATED_TYPES
    )


def mlp(text: Section, name: str, width: int) -> Layer:
    hidden, is_gated = text.size("hidden_size"), _is_gated(text)
    up = Matrix(f"{name}.up_proj", width, hidden, Split.FUSED if is_gated else Split.COLUMN)
    gate = (replace(up, name=f"{name}.gate_proj"),) * is_gated
    return Layer((*gate, up, Matrix(f"{name}.down_proj", hidden, width, Split.ROW)))


def moe(text: Section, family: Family) -> Layer:
    hidden, count = text.size("hidden_size"), text.size(*EXPERT_COUNT_KEYS)
    width = text.size("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    active = text.size(
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_k",
        "moe_topk",
        "moe_top_k",
    )
    latent = text.size("routed_expert_hidden_size", "moe_latent_size", default=0)
    matrices = [Matrix(f"{family.moe}.gate", count, hidden, is_quantisable=False)]
    if latent:  # to it and back
        is_quantisable = "moe_latent_size" in text
        name = f"{family.moe}.fc1_latent_proj"
        matrices.append(Matrix(name, 2 * latent, hidden, is_quantisable=is_quantisable))
    shared_width = text.size(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        default=width * text.size("n_shared_experts", "num_shared_experts", default=0),
    )
    if shared_width:
        shared = mlp(text, f"{family.moe}.{family.shared_expert}", shared_width)
        matrices += [replace(matrix, is_shared_expert=True) for matrix in shared.matrices]
    name = f"{family.moe}.experts.0.down_proj"
    experts = Experts(name, count, min(active, count), width, latent or hidden, _is_gated(text))
    return Layer(tuple(matrices), experts=experts)
