"""The shapes and dtypes that an MLA decode call may have."""

from dataclasses import dataclass
from typing import Literal

import torch

from hwplugin.errors import BadInputError

FP8_DTYPES = (torch.float8_e4m3fn, torch.uint8)
QUERY_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The queries' dtype, e4m3 with one scale, or vLLM's fp8_ds_mla, which only sparse attention reads.
CacheFormat = Literal["plain", "fp8", "packed"]
# In a packed cache, the values of a latent, and how many of them share one scale.
PACKED_LATENT = 512
PACKED_GROUP = 128


@dataclass(frozen=True)
class DecodeShape:
    """The sizes of one call. A row is one query token of one request."""

    requests: int
    query_len: int
    heads: int
    latent_dim: int
    rope_dim: int
    page_size: int

    @property
    def rows(self) -> int:
        return self.requests * self.query_len

    @property
    def queries(self) -> int:
        """The (token, head) pairs of one request, which all read the same keys."""
        return self.query_len * self.heads


def decode_shape(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    cache_scale: torch.Tensor | None,
    row_lens: torch.Tensor | None,
) -> DecodeShape:
    """Check that the tensors agree with each other, without reading their values."""
    if not (q_latent.ndim == q_rope.ndim == cache.ndim == 3) or (
        q_latent.shape[:2] != q_rope.shape[:2]
        or cache.shape[2] != q_latent.shape[2] + q_rope.shape[2]
        or q_latent.shape[1] == 0
    ):
        raise BadInputError(
            f"q_latent {list(q_latent.shape)}, q_rope {list(q_rope.shape)} and cache "
            f"{list(cache.shape)} do not fit together.",
            "Pass [rows, heads, latent], [rows, heads, rope] and "
            "[pages, page_size, latent + rope].",
        )
    rows, heads, latent_dim = q_latent.shape
    requests = seq_lens.numel()
    _check_indices("seq_lens", seq_lens, 1, requests)
    _check_indices("block_table", block_table, 2, requests)
    if row_lens is not None:
        _check_indices("row_lens", row_lens, 1, rows)
    query_len = rows // requests if requests else 1
    if requests * query_len != rows:
        raise BadInputError(
            f"{rows} query rows do not divide among {requests} requests.",
            "Give every request the same number of query tokens.",
        )
    _check_dtypes(q_latent, q_rope, cache, cache_scale)
    tensors = (q_latent, q_rope, cache, block_table, seq_lens, cache_scale, row_lens)
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        raise BadInputError(
            f"The tensors are on different devices: {', '.join(sorted(map(str, devices)))}.",
            "Move them all to the cache's device.",
        )
    return DecodeShape(requests, query_len, heads, latent_dim, q_rope.shape[2], cache.shape[1])


def _check_indices(name: str, tensor: torch.Tensor, ndim: int, length: int) -> None:
    if tensor.dtype != torch.int32 or tensor.ndim != ndim or tensor.shape[0] != length:
        raise BadInputError(
            f"{name} is {tensor.dtype} with shape {list(tensor.shape)}.",
            f"Pass a {ndim}-dimensional int32 tensor whose first size is {length}.",
        )


def _check_dtypes(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    cache: torch.Tensor,
    cache_scale: torch.Tensor | None,
) -> None:
    dtype = q_latent.dtype
    if (
        dtype not in QUERY_DTYPES
        or q_rope.dtype != dtype
        or cache.dtype not in (dtype, *FP8_DTYPES)
    ):
        raise BadInputError(
            f"q_latent is {dtype}, q_rope is {q_rope.dtype} and the cache is {cache.dtype}.",
            "Use one of bfloat16, float16 and float32 for all three, or fp8 e4m3 for the cache.",
        )
    if cache.dtype in FP8_DTYPES and (
        cache_scale is None or cache_scale.dtype != torch.float32 or cache_scale.numel() != 1
    ):
        raise BadInputError(
            "An fp8 cache cannot be read without its scale.",
            "Pass cache_scale as a float32 tensor of one element.",
        )
