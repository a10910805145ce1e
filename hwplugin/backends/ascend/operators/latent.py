"""The operators around MLA's attention.

Each rotation here takes interleaved pairs, and gives the even values and then the odd ones. So a
layer must rotate all its queries and keys with these, or none.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from hwplugin.backends.ascend.operators import contracts, int8
from hwplugin.backends.ascend.operators.int8 import Quantised

_FLOAT_WEIGHTS, _INT8_QUERY_WEIGHT, _INT8_WEIGHTS = 0, 1, 2
_INT8_BY_TILE = 3
_SIDE_BY_SIDE = 1


class Angles(NamedTuple):
    """Both are [tokens, 64], with the same 32 values twice."""

    cos: Tensor
    sin: Tensor


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Projection:
    weight: Tensor  # tiled, [in, out]
    scale: Tensor | None  # float32 [1, out], if the weight is int8

    def __call__(self, x: Tensor | Quantised, dtype: torch.dtype) -> Tensor:
        if self.scale is not None:
            return int8.linear(int8.quantise(x), self.weight, self.scale[0], dtype)
        assert isinstance(x, Tensor)
        return x @ self.weight


class Absorbed(NamedTuple):
    """Queries that meet the cache as it is."""

    latent: Tensor  # [tokens, heads, 512]
    rope: Tensor  # [tokens, heads, 64]
    low_rank: Tensor | Quantised | None  # the normed input of the queries' projection, if asked for


@dataclass(frozen=True)
class Prolog:
    """Both projections, both norms, both rotations, the absorption and the cache write."""

    query_down: Projection
    query_norm: Norm
    query_up: Projection
    absorption: Tensor  # [heads, head dim, 512], contiguous
    key_down: Projection
    key_norm: Norm
    unclipped: Tensor  # a float32 one, which leaves an int8 cache its full range

    def __call__(
        self,
        x: Tensor,
        angles: Angles,
        caches: tuple[Tensor, ...],
        slots: Tensor,
        wants_low_rank: bool,
    ) -> Absorbed:
        """`caches` are the latents and the ropes, or the int8 one. A slot of -1 is skipped."""
        options: dict[str, object] = {"weight_quant_mode": _FLOAT_WEIGHTS}
        if self.query_up.scale is not None:
            options["weight_quant_mode"] = _INT8_QUERY_WEIGHT
            options["dequant_scale_w_uq_qr"] = self.query_up.scale
        if self.query_down.scale is not None:
            x, token_scales = int8.quantise(x)
            options["weight_quant_mode"] = _INT8_WEIGHTS
            options["dequant_scale_x"] = token_scales[:, None]
            options["dequant_scale_w_dq"] = self.query_down.scale
            options["dequant_scale_w_dkv_kr"] = self.key_down.scale
        if len(caches) == 1:
            caches += (angles.cos.new_empty(0),)
            options["kv_cache_quant_mode"] = _INT8_BY_TILE
            options["ckvkr_repo_mode"] = _SIDE_BY_SIDE
            options["quant_scale_repo_mode"] = _SIDE_BY_SIDE
            options["k_nope_clip_alpha"] = self.unclipped
        latent, rope, _, low_rank, low_rank_scales = torch_npu.npu_mla_prolog_v3(
            x.contiguous(),
            self.query_down.weight,
            self.query_up.weight,
            self.absorption,
            self.key_down.weight,
            self.query_norm.weight,
            self.key_norm.weight,
            angles.sin,
            angles.cos,
            *caches,
            cache_index=slots,
            rmsnorm_epsilon_cq=self.query_norm.epsilon,
            rmsnorm_epsilon_ckv=self.key_norm.epsilon,
            query_norm_flag=wants_low_rank,
            **options,
        )
        if not wants_low_rank:
            return Absorbed(latent, rope, None)
        if self.query_up.scale is not None:
            low_rank = Quantised(low_rank, low_rank_scales.flatten())
        return Absorbed(latent, rope, low_rank)


def rotate_queries(rope: Tensor, angles: Angles) -> Tensor:
    """rope is [tokens, heads, 64]."""
    cos, sin = (part[:, None, None] for part in angles)
    return torch_npu.npu_interleave_rope(rope.contiguous()[:, :, None], cos, sin)[:, :, 0]


def cache_keys(
    keys: Tensor, norm: Norm, angles: Angles, caches: tuple[Tensor, ...], slots: Tensor
) -> tuple[Tensor, Tensor]:
    """Norms and rotates [tokens, 576], and stores it but for slots of -1. Returns the two parts."""
    latents, ropes = caches
    _, _, rope, latent = torch_npu.npu_kv_rmsnorm_rope_cache(
        keys.contiguous()[:, None, None],
        norm.weight,
        angles.cos[:, None, None],
        angles.sin[:, None, None],
        slots,
        ropes,
        latents,
        epsilon=norm.epsilon,
        cache_mode="PA",
        is_output_kv=True,
    )
    return latent[:, 0, 0], rope[:, 0, 0]


def project_values(attended: Tensor, weight: Tensor) -> Tensor:
    """From [tokens, heads, 512] to [tokens, heads x value dim]. weight is [heads, 512, that]."""
    is_narrow = attended.shape[1] * attended.shape[2] <= contracts.MAX_ROW_ELEMENTS
    if attended.is_contiguous() and is_narrow:
        values = torch_npu.npu_transpose_batchmatmul(attended, weight, perm_x1=(1, 0, 2))
    else:
        values = torch_npu.npu_transpose_batchmatmul(attended.transpose(0, 1), weight)
    return values.flatten(1)


def pack_int8(latent: Tensor, rope: Tensor) -> Tensor:
    """Rows of the int8 cache: the latent's values, the rope's bytes, and a scale for each tile."""
    values, scales = torch_npu.npu_dynamic_quant(
        latent.contiguous().unflatten(1, (-1, contracts.INT8_TILE))
    )
    parts = (values.flatten(1), rope.contiguous().view(torch.int8), scales.view(torch.int8))
    return torch.cat(parts, dim=1)


def unpack_int8(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The latents and the ropes that `pack_int8` was given, but for its rounding."""
    rope_end = contracts.LATENT_DIM + contracts.ROPE_DIM * dtype.itemsize
    values, rope, scales = rows.tensor_split([contracts.LATENT_DIM, rope_end], dim=1)
    tiles = values.unflatten(1, (-1, contracts.INT8_TILE))
    latent = tiles * scales.contiguous().view(torch.float32)[..., None]
    return latent.flatten(1).to(dtype), rope.contiguous().view(dtype)
