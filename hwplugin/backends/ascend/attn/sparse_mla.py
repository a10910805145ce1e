"""Sparse MLA on the lightning indexer and the sparse attention operator."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from hwplugin.backends.ascend.mla import SplitLatentCache, pad_heads
from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.patches import ASCEND_SPARSE_MLA
from hwplugin.common.attn.mla import DecodeQuery
from hwplugin.common.attn.sparse_mla import (
    SparseMetadata,
    SparseMetadataBuilder,
    SparseMLAImpl,
    TorchSparseMLABackend,
)
from hwplugin.kernels.sparse.shapes import Rows
from hwplugin.topology.usage import INT8_CACHE


class AscendSparseMetadataBuilder(SparseMetadataBuilder):
    """The operators read their lengths from the device, so a replay needs nothing from the CPU."""

    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        requests = self.vllm_config.scheduler_config.max_num_seqs
        self._starts = torch.zeros(requests + 1, dtype=torch.int32, device=self.device)
        self._lengths = torch.zeros(requests, dtype=torch.int32, device=self.device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMetadata:
        batch = common_attn_metadata
        requests, tokens = batch.num_reqs, batch.num_actual_tokens
        starts, lengths = self._starts[: requests + 1], self._lengths[:requests]
        if batch.query_start_loc_cpu[requests] < tokens:
            # vLLM gives a graph's padding requests no rows, and every row must have a request.
            queries = tokens // requests
            torch.arange(0, tokens + 1, queries, out=starts)
            torch.clamp(batch.seq_lens[:requests], min=queries, out=lengths)
        else:
            starts.copy_(batch.query_start_loc[: requests + 1])
            lengths.copy_(batch.seq_lens[:requests])
        unused = lengths[:0]  # the operators find each row's request themselves
        return SparseMetadata(
            Rows(unused, unused, batch.block_table_tensor, batch.max_seq_len),
            batch.slot_mapping,
            starts,
            lengths,
            batch.max_seq_len,
            num_actual_tokens=tokens,
            num_decode_tokens=tokens,
            num_decodes=requests,
        )


def _requests(metadata: SparseMetadata) -> ops.PagedRequests:
    count = metadata.num_decodes
    return ops.PagedRequests(
        metadata.query_start_loc[1 : count + 1],
        metadata.seq_lens[:count],
        metadata.rows.block_table[:count],
    )


class AscendSparseMLAImpl(SplitLatentCache, SparseMLAImpl):
    def reserve_workspace(self) -> None:
        """vLLM's profile skips the absorbed queries, their joined form and their results."""
        config = get_current_vllm_config()
        shape = (3, config.scheduler_config.max_num_batched_tokens, self.num_heads, self.head_size)
        torch.empty(shape, dtype=config.model_config.dtype, device=config.device_config.device)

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
        latents, *ropes = self.cache_parts(kv_c_and_k_pe_cache)
        choice = (self.topk_indices_buffer[: len(latent)], _requests(attn_metadata), self.scale)
        if self.has_int8_cache:
            output = ops.sparse_mla_int8(torch.cat((latent, rope), dim=-1), latents, *choice)
        else:
            output = ops.sparse_mla(latent, rope, latents, ropes[0], *choice)
        return output[:, : self.num_heads], None


class AscendSparseMLABackend(TorchSparseMLABackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(contracts.HALF_TYPES)
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*contracts.CACHE_TYPES, INT8_CACHE]
    registration = ASCEND_SPARSE_MLA
    impl_class = AscendSparseMLAImpl
    builder_class = AscendSparseMetadataBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.dtype == torch.int8:
            spec = replace(spec, state_content_bytes=contracts.INT8_CACHE_BYTES)
        return super().customize_spec(spec)
