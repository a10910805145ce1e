"""The inputs that `bench mla` gives to every kernel."""

from dataclasses import dataclass

import torch

from hwplugin.bench.kernel.grid import KV_DTYPES, PACKED_DTYPES, Grid
from hwplugin.kernels.mla.cases import SCORE_DEVIATION, DecodeCase
from hwplugin.kernels.mla.shapes import FP8_DTYPES
from hwplugin.kernels.sparse.shapes import PACKED_BYTES
from hwplugin.kernels.sparse.torch_ops import pack_latents

# The cache is filled this many tokens at a time, so that it needs no second copy.
FILL_TOKENS = 1 << 17


@dataclass(frozen=True)
class Problem:
    """One point of the grid: a batch of requests with the same context length."""

    grid: Grid
    kv_dtype: str
    heads: int
    query_len: int
    batch: int
    context: int

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        queries, cache = KV_DTYPES[self.kv_dtype]
        return getattr(torch, queries), getattr(torch, cache)

    @property
    def width(self) -> int:
        return self.grid.latent_dim + self.grid.rope_dim

    @property
    def is_packed(self) -> bool:
        return self.kv_dtype in PACKED_DTYPES

    @property
    def token_bytes(self) -> int:
        return PACKED_BYTES if self.is_packed else self.width * self.dtypes[1].itemsize

    @property
    def cache_bytes(self) -> int:
        """What a perfect kernel reads: every key once."""
        return self.batch * self.context * self.token_bytes

    @property
    def flops(self) -> int:
        visible = sum(self.context - later for later in range(self.query_len))
        return 2 * self.batch * self.heads * visible * (self.width + self.grid.latent_dim)

    def allocate(self, device: torch.device) -> DecodeCase:
        """Random values in shuffled pages; on the meta device, shapes alone."""
        dtype, cache_dtype = self.dtypes
        latent_dim, page_size = self.grid.latent_dim, self.grid.page_size
        pages = self.batch * -(-self.context // page_size)
        rows = self.batch * self.query_len
        stored_width = self.token_bytes // cache_dtype.itemsize
        cache = torch.empty(pages, page_size, stored_width, dtype=cache_dtype, device=device)
        if not cache.is_meta:
            for part in cache.flatten(0, 1).split(FILL_TOKENS):
                tokens = torch.randn(len(part), self.width, dtype=dtype, device=device)
                part.copy_(pack_latents(*tokens.split(latent_dim, 1)) if self.is_packed else tokens)
        q_latent = torch.randn(self.heads, rows, latent_dim, dtype=dtype, device=device)
        return DecodeCase(
            q_latent=q_latent.transpose(0, 1),
            q_rope=torch.randn(rows, self.heads, self.grid.rope_dim, dtype=dtype, device=device),
            cache=cache,
            block_table=torch.randperm(pages, device=device).int().view(self.batch, -1),
            seq_lens=torch.full((self.batch,), self.context, dtype=torch.int32, device=device),
            scale=SCORE_DEVIATION * self.width**-0.5,
            cache_scale=torch.ones(1, device=device) if cache_dtype in FP8_DTYPES else None,
        )
