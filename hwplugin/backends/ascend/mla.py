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
from hwplugin.backends.ascend.attn.paging import StepLengths, split_cache
from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.operators.fallback import is_fused
from hwplugin.backends.ascend.patches import ASCEND_MLA, ASCEND_SPARSE_MLA
from hwplugin.common.attn.mla import (
    DecodeQuery,
    PluginMLABackend,
    PluginMLAImpl,
    PluginMLAMetadata,
    PluginMLAMetadataBuilder,
)
from hwplugin.common.attn.selection import own_mla, require
from hwplugin.portable.attn.mla_prefill import TorchMLAPrefill
from hwplugin.topology.support import USE_CUDA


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

    def _caches(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return split_cache(kv_cache, 1, self.kv_lora_rank)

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
        if kv_cache.numel():
            caches = self._caches(kv_cache)
            ops.write_cache(kv_c_normed[:, None], k_pe, *caches, slot_mapping.flatten())


class AscendMLAImpl(SplitLatentCache, PluginMLAImpl):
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
        parts = tuple(cache.squeeze(2) for cache in self._caches(kv_c_and_k_pe_cache))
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
        caches, table = self._caches(kv_c_and_k_pe_cache), attn_metadata.decode.block_table
        call = ops.mla_decode(latent, rope, *caches, table, self.scale, wants_lse)
        output, lse = graphs.attend(call, attn_metadata.plan)
        if attn_metadata.row_lens is not None:  # a row with no key here has read one all the same
            lse = lse.masked_fill(attn_metadata.row_lens[:, None, None] == 0, -torch.inf)
        return output[:heads].transpose(0, 1), lse[:, :heads, 0] if wants_lse else None


class AscendMLAMetadataBuilder(PluginMLAMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = (
        AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lengths = StepLengths()

    def plan_decode(self, metadata: PluginMLAMetadata, batch: CommonAttentionMetadata) -> Any:
        """Each query is a request of its own, as only so can it have a length of its own."""
        queries = metadata.num_decode_tokens // metadata.num_decodes
        later_tokens = torch.arange(queries - 1, -1, -1)
        lengths = batch.seq_lens_cpu_upper_bound[: metadata.num_decodes, None] - later_tokens
        keys = self.shard.keys_below(lengths.flatten()).tolist()
        self._lengths.set(range(1, len(keys) + 1), keys)
        if queries > 1:
            table = metadata.decode.block_table
            metadata.decode.block_table = table[:, None].repeat(1, queries, 1).flatten(0, 1)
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
