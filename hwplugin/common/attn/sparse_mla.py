"""The sparse MLA attention backends. Prefill and decode alike attend to an indexer's choice."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionLayer,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
    max_decode_query_len,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from hwplugin.common.attn.mla import DecodeQuery, LatentAttention, PluginMLABackend, own_shard
from hwplugin.common.attn.token_choice import MAX_GATHERED_CANDIDATES as MAX_GATHERED_CANDIDATES
from hwplugin.common.attn.token_choice import Scoring
from hwplugin.kernels.ragged import count_reached
from hwplugin.kernels.shard import Shard
from hwplugin.kernels.sparse import inputs_torch as sparse_inputs_torch
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.inputs import InputKernels
from hwplugin.kernels.sparse.shapes import Rows, SparseKernels
from hwplugin.patch.platform import TORCH_SPARSE_MLA


@dataclass(eq=False)
class SparseMetadata(AttentionMetadata):
    """vLLM's MLA layer sends every token that is called a decode token to `forward_mqa`."""

    rows: Rows
    slot_mapping: torch.Tensor
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    max_seq_len: int
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    prefill: None = None
    decode: None = None
    # Whether the TP ranks share out the indexer's rows, at the price of one more exchange.
    takes_turns: bool = False


class SparseMetadataBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        is_sharded = kv_cache_spec.dcp_sharded  # a draft model's cache may not be
        self._shard = own_shard(vllm_config.parallel_config) if is_sharded else Shard()
        self._tp_ranks = get_tp_group().world_size
        self._longest_decode = max_decode_query_len(vllm_config)
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._row_numbers = torch.arange(tokens, dtype=torch.int32, device=device)
        # A captured graph keeps reading these at one address.
        self._requests, self._keys = torch.zeros(2, tokens, dtype=torch.int32, device=device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMetadata:
        batch, tokens = common_attn_metadata, common_attn_metadata.num_actual_tokens
        numbers, ends = self._row_numbers[:tokens], batch.query_start_loc[1 : batch.num_reqs + 1]
        requests = self._requests[:tokens].copy_(count_reached(ends[:-1], numbers))
        later_rows = ends.index_select(0, requests) - 1 - numbers
        visible = (batch.seq_lens.index_select(0, requests) - later_rows).clamp(min=0)
        keys = self._shard.keys_below(torch.where(later_rows < 0, 0, visible))
        table = batch.block_table_tensor
        most_keys = min(
            self._shard.most_keys(max(1, batch.max_seq_len)),
            table.shape[1] * self.kv_cache_spec.block_size,
        )
        has_prefill = batch.max_query_len > self._longest_decode
        return SparseMetadata(
            Rows(requests, self._keys[:tokens].copy_(keys), table, most_keys, self._shard),
            batch.slot_mapping,
            batch.query_start_loc,
            batch.seq_lens,
            batch.max_seq_len,
            num_actual_tokens=tokens,
            num_decode_tokens=tokens,
            num_decodes=batch.num_reqs,
            takes_turns=has_prefill and self._shard.ranks < self._tp_ranks <= tokens,
        )


class SparseMLAImpl(LatentAttention, SharedTopkIndicesBuffer, MLAAttentionImpl):
    kernels: ClassVar[SparseKernels] = sparse_torch
    input_kernels: ClassVar[InputKernels] = sparse_inputs_torch

    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_rope_head_dim: int,
        topk_indices_buffer: torch.Tensor,
        indexer: Any = None,
        **others: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_lora_rank, self.qk_rope_head_dim = kv_lora_rank, qk_rope_head_dim
        self.kv_cache_dtype = kv_cache_dtype
        # vLLM later points a draft's indexer at its target's buffer.
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        """A packed token's rope is bfloat16, and vLLM's operator would store float16's bits."""
        if kv_cache_dtype != "fp8_ds_mla" or k_pe.dtype != torch.float16:
            rest = (kv_cache_dtype, k_scale, skip_scale)
            super().do_kv_cache_update(kv_c_normed, k_pe, kv_cache, slot_mapping, *rest)
        elif kv_cache.numel():
            sparse_torch.write_packed(kv_c_normed, k_pe[:, 0], kv_cache, slot_mapping.flatten())

    def record_logical_topk_ready(self) -> None:
        """The indexer runs on the stream that attention does."""

    @classmethod
    def choose_tokens(
        cls,
        queries: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        metadata: SparseMetadata,
        chosen: torch.Tensor,
    ) -> None:
        """Fill `chosen` with positions in the whole sequence, the same ones on every rank."""
        count = chosen.shape[1]
        scoring = Scoring(cls.kernels, queries, weights, cache, metadata.rows)
        if metadata.max_seq_len <= count:  # attention leaves out those that a row may not see
            chosen.copy_(torch.arange(count, dtype=chosen.dtype, device=chosen.device))
        elif metadata.takes_turns:
            scoring.choose_in_turns(chosen)
        else:
            scoring.choose(chosen)

    def forward_mqa(
        self,
        q: DecodeQuery,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: SparseMetadata,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        q_latent, q_rope = self.latent_and_rope(q)
        rows, chosen = attn_metadata.rows, self.topk_indices_buffer[: len(q_latent)]
        # vLLM's direct merge takes only token-major partials. A matmul wants its heads apart.
        merge_comes_next = self.dcp_world_size > 1 and layer.W_UV_dcp is None
        return self.kernels.attend(
            q_latent,
            q_rope,
            kv_c_and_k_pe_cache,
            rows,
            chosen,
            self.scale,
            self.cache_scale(layer),
            token_major=merge_comes_next,
        )


class TorchSparseMLABackend(PluginMLABackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *PluginMLABackend.supported_kv_cache_dtypes,
        "fp8_ds_mla",
    ]
    registration = TORCH_SPARSE_MLA
    impl_class = SparseMLAImpl
    builder_class = SparseMetadataBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """DCP with a replicated draft needs blocks outermost, which only CUDA's writer takes."""
        by_layer = (KVCacheLayout.LBNHC, KVCacheLayout.LBHNC)
        by_block = (KVCacheLayout.BLNHC, KVCacheLayout.BLHNC)
        return by_layer + by_block if current_platform.is_cuda() else by_layer
