"""`InputKernels` in plain torch, for any device. It is also the Triton kernels' reference."""

import torch
from torch import Tensor
from torch.nn import functional

from hwplugin.kernels import head_major
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.inputs import Keys, Norm, Queries, Rotary
from hwplugin.kernels.sparse.shapes import E4M3_MAX, PACKED_BYTES


def normalise(values: Tensor, norm: Norm) -> Tensor:
    width, weight = norm.weight.shape, norm.weight.float()
    if norm.bias is None:
        return functional.rms_norm(values.float(), width, weight, norm.epsilon)
    return functional.layer_norm(values.float(), width, weight, norm.bias.float(), norm.epsilon)


def rotate(values: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    """[tokens, heads, rope], in float32."""
    cos, sin = rotary.table[positions, None].float().chunk(2, -1)
    pair_axis = -2 if rotary.is_neox else -1
    pairs = values.float().unflatten(-1, (2, -1) if rotary.is_neox else (-1, 2))
    first, second = pairs.unbind(pair_axis)
    turned = (first * cos - second * sin, second * cos + first * sin)
    return torch.stack(turned, pair_axis).flatten(-2)


def latent_rows(positions: Tensor, keys: Keys) -> Tensor:
    """What the latent cache is to hold, before any rounding."""
    width = len(keys.norm.weight)
    rope = rotate(keys.values[:, None, width:], positions, keys.rotary)[:, 0]
    return torch.cat((normalise(keys.values[:, :width], keys.norm), rope), dim=1)


def index_rows(positions: Tensor, keys: Keys) -> Tensor:
    """What the index cache is to hold, before any rounding."""
    rows, rope = normalise(keys.values, keys.norm), slice(keys.rotary.table.shape[1])
    rows[:, rope] = rotate(rows[:, None, rope], positions, keys.rotary)[:, 0]
    return rows


def prepare_keys(
    positions: Tensor, q_lora: Tensor, q_norm: Norm, latents: Keys | None, index: Keys | None
) -> Tensor:
    if latents:
        _write_latents(latent_rows(positions, latents), latents)
    if index:
        rows = index_rows(positions, index)
        rows = rows if index.cache.dtype == torch.uint8 else rows.to(index.cache.dtype)
        sparse_torch.write_index_keys(rows, index.cache, index.slots[: len(rows)])
    return normalise(q_lora, q_norm).to(q_lora.dtype)


def _write_latents(rows: Tensor, keys: Keys) -> None:
    cache, slots = keys.cache, keys.slots[: len(rows)].clamp(min=0)
    if cache.element_size() == 1:
        cache = cache.view(torch.uint8)
        if cache.shape[2] == PACKED_BYTES:
            rows = sparse_torch.pack_latents(*rows.tensor_split([len(keys.norm.weight)], 1))
        else:
            assert keys.cache_scale is not None
            scaled = (rows / keys.cache_scale).clamp(-E4M3_MAX, E4M3_MAX)
            rows = scaled.to(sparse_torch.E4M3).view(torch.uint8)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows[: len(slots)].to(cache.dtype)


def rotate_queries(
    positions: Tensor, queries: Queries, rotated: Tensor, index: Queries | None
) -> Tensor:
    plain, rope = queries.values.tensor_split([-rotated.shape[2]], dim=2)
    rotated.copy_(rotate(rope, positions, queries.rotary))
    if index:
        rope = index.values[..., : index.rotary.table.shape[1]]
        rope.copy_(rotate(rope, positions, index.rotary))
    tokens, heads, width = plain.shape
    return head_major.empty(tokens, heads, width, plain).copy_(plain)
