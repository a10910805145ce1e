"""`InputKernels` as one Triton launch each."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from hwplugin.errors import UnsupportedError
from hwplugin.kernels import head_major
from hwplugin.kernels.mla.decode import INTERPRETED, check_strides
from hwplugin.kernels.sparse.fused import prepare_keys_kernel, rotate_queries_kernel
from hwplugin.kernels.sparse.inputs import Keys, Norm, Queries
from hwplugin.kernels.sparse.shapes import PACKED_BYTES

# The interpreter pays per operation rather than per element, so a program takes more there.
_TOKENS = 64 if INTERPRETED else 1
_HEAD_ROWS = 1024 if INTERPRETED else 16


def prepare_keys(
    positions: Tensor, q_lora: Tensor, q_norm: Norm, latents: Keys | None, index: Keys | None
) -> Tensor:
    check_strides(positions=positions, q_lora=q_lora)
    tokens, width = q_lora.shape
    normed = torch.empty((tokens, width), dtype=q_lora.dtype, device=q_lora.device)
    jobs = 3 if index else 2 if latents else 1
    prepare_keys_kernel[cdiv(tokens, _TOKENS), jobs](
        positions,
        tokens,
        q_lora,
        q_lora.stride(0),
        q_norm.weight,
        q_norm.epsilon,
        normed,
        Q_WIDTH=width,
        Q_LANES=next_power_of_2(width),
        TOKENS=_TOKENS,
        **_latent_arguments(latents) if latents else {},
        **_index_arguments(index) if index else {},
    )
    return normed


def rotate_queries(
    positions: Tensor, queries: Queries, rotated: Tensor, index: Queries | None
) -> Tensor:
    check_strides(positions=positions)
    tokens, heads, width = queries.values.shape
    rope = _checked_width(rotated.shape[2])
    plain = head_major.empty(tokens, heads, width - rope, queries.values)
    tiles = cdiv(tokens * heads, _HEAD_ROWS)
    index_arguments = {}
    if index:
        tiles += cdiv(tokens * index.values.shape[1], _HEAD_ROWS)
        index_arguments = {
            "index": _with_strides(index.values),
            "index_heads": index.values.shape[1],
            "index_table": index.rotary.table,
            "INDEX_ROPE": _checked_width(index.rotary.table.shape[1]),
            "INDEX_NEOX": index.rotary.is_neox,
        }
    rotate_queries_kernel[(tiles,)](
        positions,
        tokens,
        heads,
        _with_strides(queries.values),
        _with_strides(plain),
        _with_strides(rotated),
        queries.rotary.table,
        PLAIN=width - rope,
        PLAIN_LANES=next_power_of_2(width - rope),
        ROPE=rope,
        NEOX=queries.rotary.is_neox,
        ROWS=_HEAD_ROWS,
        **index_arguments,
    )
    return plain


def _latent_arguments(keys: Keys) -> dict[str, object]:
    is_scaled = keys.cache.element_size() == 1 and keys.cache.shape[2] != PACKED_BYTES
    return {
        "latents": _key_fields(keys, keys.cache.stride(1)),
        "latent_slots": keys.slots,
        "latent_count": len(keys.slots),
        "cache_scale": keys.cache_scale if is_scaled else None,
        "LATENT": _checked_width(len(keys.norm.weight)),
        "ROPE": _checked_width(keys.rotary.table.shape[1]),
        "NEOX": keys.rotary.is_neox,
        "PAGE_SIZE": keys.cache.shape[1],
    }


def _index_arguments(keys: Keys) -> dict[str, object]:
    dim = _checked_width(keys.values.shape[1])
    token_stride = dim if keys.cache.dtype == torch.uint8 else keys.cache.stride(1)
    return {
        "index": _key_fields(keys, token_stride),
        "index_slots": keys.slots,
        "index_count": len(keys.slots),
        "index_bias": keys.norm.bias,
        "INDEX_DIM": dim,
        "INDEX_ROPE": _checked_width(keys.rotary.table.shape[1]),
        "INDEX_NEOX": keys.rotary.is_neox,
        "INDEX_PAGE_SIZE": keys.cache.shape[1],
    }


def _key_fields(keys: Keys, token_stride: int) -> tuple[Tensor | float, ...]:
    check_strides(keys=keys.values, cache=keys.cache, slots=keys.slots)
    cache = keys.cache.view(torch.uint8) if keys.cache.element_size() == 1 else keys.cache
    source = (keys.values, keys.values.stride(0))
    norm = (keys.norm.weight, keys.norm.epsilon)
    return (*source, *norm, keys.rotary.table, cache, cache.stride(0), token_stride)


def _with_strides(heads: Tensor) -> tuple[Tensor, int, int]:
    check_strides(queries=heads)
    return heads, heads.stride(0), heads.stride(1)


def _checked_width(width: int) -> int:
    if width != next_power_of_2(width) or not width:
        raise UnsupportedError(
            f"The sparse layer's kernels cannot normalise or rotate {width} values.",
            "They take a power of two. Set HWPLUGIN_MLA_BACKEND=torch for this model.",
        )
    return width
