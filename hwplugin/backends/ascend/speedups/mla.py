"""The fused cache write and the MLA prolog."""

import torch
from torch import Tensor
from torch.nn import Module, functional
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase

from hwplugin import envs
from hwplugin.backends.ascend.attn.layer import AscendMLALayer, norm_of
from hwplugin.backends.ascend.fused.layers import FusedRotation
from hwplugin.backends.ascend.fused.w8a8 import has_int8_product
from hwplugin.backends.ascend.mla import SplitLatentCache
from hwplugin.backends.ascend.operators import contracts, int8, latent
from hwplugin.backends.ascend.operators.fallback import is_faster
from hwplugin.backends.ascend.operators.latent import Projection, Prolog
from hwplugin.backends.ascend.speedups import trial

CACHE_WRITE = "the fused norm, rope and cache write"
PROLOG = "the MLA prolog"


def adopt(modules: list[Module]) -> None:
    """The layers of a model are alike, so the first of them stands for all."""
    layers = [module for module in modules if isinstance(module, AscendMLALayer)]
    layers = [layer for layer in layers if isinstance(layer.mla_attn.impl, SplitLatentCache)]

    switch = envs.ASCEND_ROPE_CACHE
    able = [x for x in layers if switch.get() and is_faster(CACHE_WRITE, _against_cache_write(x))]
    if trial.passes(switch, CACHE_WRITE, lambda: _cache_write_gap(able[0]) if able else None):
        for layer in able:
            layer.fuses_cache_write = True

    switch = envs.ASCEND_MLA_PROLOG
    able = [x for x in layers if switch.get() and is_faster(PROLOG, _against_prolog(x))]
    kinds = {_int8_projections(layer): layer for layer in reversed(able)}
    if trial.passes(switch, PROLOG, lambda: max(map(_prolog_gap, kinds.values()), default=None)):
        for layer in able:
            _move_weights_into(_prolog_of(layer), layer)

    for layer in layers:
        layer.mla_attn.impl.stores_evens_first = bool(layer.fuses_cache_write or layer.prolog)


def _against_either(layer: AscendMLALayer) -> str | None:
    rotary = layer.rotary_emb
    if not isinstance(rotary, FusedRotation) or layer.rotary_emb.is_neox_style:
        return "its rope does not turn neighbouring values"
    if layer.dcp_q_replicate:
        return "its queries are replicated for DCP"
    return None if _is_plain(layer.kv_a_layernorm) else "its norm has a bias"


def _against_cache_write(layer: AscendMLALayer) -> str | None:
    if layer.mla_attn.impl.has_int8_cache:
        return "its cache is int8"
    return _against_either(layer)


def _against_prolog(layer: AscendMLALayer) -> str | None:
    dtype = layer.kv_a_layernorm.weight.dtype
    sizes = (layer.hidden_size, layer.q_lora_rank, layer.num_heads, layer.qk_nope_head_dim)
    if objection := contracts.against_prolog(*sizes, dtype) or _against_either(layer):
        return objection
    if not (layer.is_sparse or layer.fuses_cache_write):
        return f"prompts would need {CACHE_WRITE}, which orders the rope's values alike"
    projections = (layer.fused_qkv_a_proj, layer.q_b_proj)
    if not _is_plain(layer.q_a_layernorm) or any(x.bias is not None for x in projections):
        return "its projections or norms have a bias"
    down_is_int8, up_is_int8 = _int8_projections(layer)
    is_known = all(has_int8_product(x) or x.weight.dtype == dtype for x in projections)
    if not is_known or (down_is_int8 and not up_is_int8):
        return "its weights are neither bfloat16 nor W8A8"
    if layer.mla_attn.impl.has_int8_cache and not up_is_int8:
        return "it writes an int8 cache only with int8 weights"
    return None


def _is_plain(norm: RMSNorm) -> bool:
    return not hasattr(norm, "modelslim_shift")


def _int8_projections(layer: AscendMLALayer) -> tuple[bool, bool]:
    return has_int8_product(layer.fused_qkv_a_proj), has_int8_product(layer.q_b_proj)


def _projection(linear: LinearBase, outputs: slice) -> Projection:
    if not has_int8_product(linear):
        return Projection(int8.tiled(linear.weight.data[outputs].T), None)
    scale = linear.weight_scale.data[None, outputs].float().clone()
    return Projection(int8.tiled(linear.weight.data[:, outputs]), scale)


def _prolog_of(layer: AscendMLALayer) -> Prolog:
    absorption = layer.mla_attn.W_UK_T.data.contiguous()
    return Prolog(
        query_down=_projection(layer.fused_qkv_a_proj, slice(layer.q_lora_rank)),
        query_norm=norm_of(layer.q_a_layernorm),
        query_up=_projection(layer.q_b_proj, slice(None)),
        absorption=absorption,
        key_down=_projection(layer.fused_qkv_a_proj, slice(layer.q_lora_rank, None)),
        key_norm=norm_of(layer.kv_a_layernorm),
        unclipped=absorption.new_ones(1, dtype=torch.float32),
    )


def _move_weights_into(prolog: Prolog, layer: AscendMLALayer) -> None:
    layer.prolog = prolog
    attention = layer.mla_attn
    attention.W_UK_T.data = prolog.absorption
    attention.W_UV.data = attention.W_UV.data.contiguous()
    for linear in (layer.fused_qkv_a_proj, layer.q_b_proj):
        linear.weight.data = linear.weight.new_empty(0)


class _Step:
    """A few tokens, the last of them padding, and what the plain operators make of them."""

    def __init__(self, layer: AscendMLALayer) -> None:
        like = layer.kv_a_layernorm.weight
        impl = layer.mla_attn.impl
        self.hidden = trial.normal(like, trial.TOKENS, layer.hidden_size)
        positions = torch.arange(1, trial.TOKENS + 1, device=like.device)
        self.slots = torch.where(positions < trial.TOKENS, positions - 1, -1)
        self.angles = layer.angles(positions)
        self.caches = impl.cache_parts(impl.scratch_cache(trial.TOKENS, like))

        self.projected = layer.project(self.hidden)
        nope, rope = self.projected.queries.tensor_split([layer.qk_nope_head_dim], 2)
        latents, ropes = self.projected.keys.tensor_split([layer.kv_lora_rank], 1)
        rope, ropes = layer.rotary_emb(positions, rope.clone(), ropes[:, None].clone())
        self.query_nope = nope
        self.query_rope = _evens_then_odds(rope)
        self.keys = (layer.kv_a_layernorm(latents), _evens_then_odds(ropes))

    def cache_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Over the whole cache, so that a write for the padding shows wherever it lands."""
        parts = tuple(cache.flatten(0, 2) for cache in self.caches)
        if len(parts) == 1:
            parts = latent.unpack_int8(parts[0], self.hidden.dtype)
        real = (keys[:-1].flatten(1) for keys in self.keys)
        return [
            (part, functional.pad(rows, (0, 0, 0, len(part) - len(rows))))
            for part, rows in zip(parts, real, strict=True)
        ]


def _evens_then_odds(rope: Tensor) -> Tensor:
    return torch.cat((rope[..., ::2], rope[..., 1::2]), dim=-1)


def _cache_write_gap(layer: AscendMLALayer) -> float:
    plain = _Step(layer)
    queries, *keys = layer.rotate_and_cache(
        plain.projected, plain.angles, plain.caches, plain.slots
    )
    pairs = (
        (queries[..., layer.qk_nope_head_dim :], plain.query_rope),
        *((ours[:-1], simple[:-1]) for ours, simple in zip(keys, plain.keys, strict=True)),
        *plain.cache_pairs(),
    )
    return trial.gap(*zip(*pairs, strict=True))


def _prolog_gap(layer: AscendMLALayer) -> float:
    plain, prolog = _Step(layer), _prolog_of(layer)
    dtype = plain.hidden.dtype
    queries = prolog(plain.hidden, plain.angles, plain.caches, plain.slots, wants_low_rank=True)
    low_rank = queries.low_rank
    assert low_rank is not None
    assert plain.projected.low_rank is not None
    absorbed = torch.bmm(plain.query_nope.transpose(0, 1), prolog.absorption).transpose(0, 1)
    values = torch.bmm(queries.latent.transpose(0, 1), layer.mla_attn.W_UV).transpose(0, 1)
    pairs = (
        (queries.latent, absorbed),
        (queries.rope, plain.query_rope),
        (
            low_rank if isinstance(low_rank, Tensor) else low_rank.widened(dtype),
            plain.projected.low_rank,
        ),
        *plain.cache_pairs(),
        # Prompts take the same weights through plain matmuls.
        (prolog.key_down(plain.hidden, dtype), plain.projected.keys),
        (latent.project_values(queries.latent, layer.mla_attn.W_UV.contiguous()), values),
    )
    return trial.gap(*zip(*pairs, strict=True))
