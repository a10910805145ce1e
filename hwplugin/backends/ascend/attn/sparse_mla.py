"""Sparse MLA on the lightning indexer and the sparse attention operator."""

from typing import ClassVar

import torch
from vllm.v1.attention.backend import AttentionLayer

from hwplugin.backends.ascend.mla import SplitLatentCache, pad_heads
from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.patches import ASCEND_SPARSE_MLA
from hwplugin.common.attn.mla import DecodeQuery
from hwplugin.common.attn.sparse_mla import SparseMetadata, SparseMLAImpl, TorchSparseMLABackend


def _requests(metadata: SparseMetadata) -> ops.PagedRequests:
    count = metadata.num_decodes
    return ops.PagedRequests(
        metadata.query_start_loc[1 : count + 1],
        metadata.seq_lens[:count],
        metadata.rows.block_table[:count],
    )


class AscendSparseMLAImpl(SplitLatentCache, SparseMLAImpl):
    @classmethod
    def choose_tokens(
        cls,
        queries: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        metadata: SparseMetadata,
        chosen: torch.Tensor,
    ) -> None:
        requests = _requests(metadata)
        chosen.copy_(ops.choose_tokens(queries, weights, cache, requests, chosen.shape[1]))

    def forward_mqa(
        self,
        q: DecodeQuery,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: SparseMetadata,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, None]:
        latent, rope = map(pad_heads, self.latent_and_rope(q))
        caches, chosen = self._caches(kv_c_and_k_pe_cache), self.topk_indices_buffer[: len(latent)]
        output = ops.sparse_mla(latent, rope, *caches, chosen, _requests(attn_metadata), self.scale)
        return output[:, : self.num_heads], None


class AscendSparseMLABackend(TorchSparseMLABackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(contracts.HALF_TYPES)
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(contracts.CACHE_TYPES)
    registration = ASCEND_SPARSE_MLA
    impl_class = AscendSparseMLAImpl
