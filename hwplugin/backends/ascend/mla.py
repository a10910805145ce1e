"""MLA on the fused operators: prefill, earlier context, and absorbed decode with its LSE."""

import itertools
from typing import Any, ClassVar

import torch
from torch.nn import functional
from vllm.config import get_current_vllm_config
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer, CommonAttentionMetadata
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_layout import KVCacheLayout

from hwplugin import envs
from hwplugin.backends.ascend import graphs
from hwplugin.backends.ascend.attn.chunks import context_chunk_tokens
from hwplugin.backends.ascend.attn.paging import StepLengths, split_cache
from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.operators.fallback import is_fused
from hwplugin.backends.ascend.operators.latent import pack_int8
from hwplugin.backends.ascend.patches import ASCEND_MLA, ASCEND_SPARSE_MLA
from hwplugin.common.attn.mla import (
    DecodeQuery,
    PluginMLABackend,
    PluginMLAImpl,
    PluginMLAMetadata,
    PluginMLAMetadataBuilder,
)
from hwplugin.common.attn.selection import own_mla, require
from hwplugin.kernels.paged_attention import write_slots
from hwplugin.portable.attn.mla_prefill import TorchMLAPrefill
from hwplugin.portable.fixed_rows import FixedRows
from hwplugin.topology.support import USE_CUDA
from hwplugin.topology.usage import INT8_CACHE


def choose_mla_backend(layer: AttentionSelectorConfig) -> str:
    objection = _switched_off() or contracts.against_mla_decode(layer.head_size)
    if layer.use_sparse and not objection:
        config = get_current_vllm_config().model_config.hf_text_config
        indexer = (config.index_n_heads, config.index_head_dim, config.index_topk)
        objection = contracts.against_sparse_mla(*indexer, layer.use_dcp)
    if objection:
        return require(own_mla(layer, "torch"), layer, objection, USE_CUDA)
    fused = ASCEND_SPARSE_MLA if layer.use_sparse else ASCEND_MLA
    return require(fused, layer, "the fused operator takes this layer", USE_CUDA)


def choose_prefill(dims: Any) -> type[TorchMLAPrefill]:
    shape = (dims.qk_nope_head_dim, dims.qk_rope_head_dim, dims.v_head_dim)
    objection = _switched_off() or contracts.against_mla_prefill(*shape)
    return AscendMLAPrefill if is_fused("a layer's MLA prefill", objection) else TorchMLAPrefill


def _switched_off() -> str | None:
    return "HWPLUGIN_MLA_BACKEND=torch" if envs.MLA_BACKEND.get() == "torch" else None


class AscendMLAPrefill(TorchMLAPrefill):
    @staticmethod
    def get_name() -> str:
        return "HWPLUGIN_ASCEND"

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        query_lens: list[int],
        key_lens: list[int],
        causal: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        totals = (list(itertools.accumulate(lens)) for lens in (query_lens, key_lens))
        return ops.mla_prefill(query, key, value, ops.Lengths(*totals), self.scale, causal)


def pad_heads(query: torch.Tensor) -> torch.Tensor:
    """The operators take a power of two of them."""
    spare = next_power_of_2(query.shape[1]) - query.shape[1]
    return functional.pad(query, (0, 0, 0, spare)) if spare else query


class SplitLatentCache:
    kv_lora_rank: int
    qk_rope_head_dim: int
    kv_cache_dtype: str
    stores_evens_first = False  # of a rope's values, as the fused rotations do

    @property
    def has_int8_cache(self) -> bool:
        return self.kv_cache_dtype == INT8_CACHE

    def cache_parts(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The latents and the ropes, or the one int8 cache. Each is [blocks, 128, 1, width]."""
        if self.has_int8_cache:
            return (kv_cache.view(torch.int8).unsqueeze(2),)
        return split_cache(kv_cache, 1, self.kv_lora_rank)

    def cache_columns(self) -> list[int] | None:
        """Which of vLLM's columns each of the parts' columns holds, unless they are in order."""
        if not self.stores_evens_first:
            return None
        columns = range(self.kv_lora_rank + self.qk_rope_head_dim)
        latent, rope = columns[: self.kv_lora_rank], columns[self.kv_lora_rank :]
        return [*latent, *rope[::2], *rope[1::2]]

    def scratch_cache(self, blocks: int, like: torch.Tensor) -> torch.Tensor:
        shape = (blocks, contracts.BLOCK_SIZE)
        if self.has_int8_cache:
            return like.new_zeros(*shape, contracts.INT8_CACHE_BYTES, dtype=torch.int8)
        return like.new_zeros(*shape, contracts.LATENT_DIM + contracts.ROPE_DIM)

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
        if not kv_cache.numel():
            return
        caches, slots = self.cache_parts(kv_cache), slot_mapping.flatten()
        if self.has_int8_cache:
            write_slots(caches[0].flatten(0, 2), slots, pack_int8(kv_c_normed, k_pe[:, 0]))
        else:
            latents, ropes = caches
            ops.write_cache(kv_c_normed[:, None], k_pe, latents, ropes, slots)


class AscendMLAImpl(SplitLatentCache, PluginMLAImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._config = get_current_vllm_config()

    def reserve_workspace(self) -> None:
        """vLLM's profile holds one chunk's expansion, and a prompt holds more at its peak."""
        config = self._config
        key = self.qk_head_dim
        # The last chunk's expansion and keys are still alive, or else a float16 chunk's copies.
        values = key + self.qk_nope_head_dim + self.v_head_dim
        if config.model_config.dtype != torch.bfloat16:
            values = max(values, 2 * key + 2 * self.v_head_dim)
        shape = (context_chunk_tokens(config), self.num_heads, values)
        torch.empty(shape, dtype=config.model_config.dtype, device=config.device_config.device)

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """vLLM only hands the cache on to its gathers, whose portable forms take it in parts."""
        parts = tuple(cache.squeeze(2) for cache in self.cache_parts(kv_c_and_k_pe_cache))
        super().forward_mha(q, kv_c_normed, k_pe, parts, *args, **kwargs)

    def forward_mqa(
        self,
        q: DecodeQuery,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: PluginMLAMetadata,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        latent, rope = self.latent_and_rope(q)
        heads = latent.shape[1]
        latent, rope = pad_heads(latent), pad_heads(rope)
        wants_lse = self.dcp_world_size > 1
        latents, ropes = self.cache_parts(kv_c_and_k_pe_cache)
        table = attn_metadata.decode.block_table
        call = ops.mla_decode(latent, rope, latents, ropes, table, self.scale, wants_lse)
        output, lse = graphs.attend(call, attn_metadata.plan)
        if attn_metadata.row_lens is not None:  # a row with no key here has read one all the same
            lse = lse.masked_fill(attn_metadata.row_lens[:, None, None] == 0, -torch.inf)
        return output[:heads].transpose(0, 1), lse[:, :heads, 0] if wants_lse else None


class AscendMLAMetadataBuilder(PluginMLAMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lengths = StepLengths()
        requests = self.vllm_config.scheduler_config.max_num_seqs
        self._table = FixedRows(requests * self.reorder_batch_threshold)

    def plan_decode(self, metadata: PluginMLAMetadata, batch: CommonAttentionMetadata) -> Any:
        requests = metadata.num_decodes
        queries = metadata.num_decode_tokens // requests
        lengths = batch.seq_lens_cpu_upper_bound[:requests]
        if contracts.can_mask_mla_decode(queries, is_sharded=self.dcp_world_size > 1):
            self._lengths.set(range(queries, requests * queries + 1, queries), lengths.tolist())
            return self._lengths

        # Each query becomes a request, as only so can it have a length of its own.
        later_tokens = torch.arange(queries - 1, -1, -1)
        lengths = (lengths[:, None] - later_tokens).clamp(min=0)
        keys = self.shard.keys_below(lengths.flatten()).tolist()
        self._lengths.set(range(1, len(keys) + 1), keys)
        if queries > 1:
            table = metadata.decode.block_table[:, None].repeat(1, queries, 1).flatten(0, 1)
            metadata.decode.block_table = self._table.hold(table)
        return self._lengths


class AscendMLABackend(PluginMLABackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(contracts.HALF_TYPES)
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(contracts.CACHE_TYPES)
    registration = ASCEND_MLA
    impl_class = AscendMLAImpl
    builder_class = AscendMLAMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [contracts.BLOCK_SIZE]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """A layer's memory must be one piece, to be split in two."""
        return (KVCacheLayout.LBNHC, KVCacheLayout.LBHNC)
