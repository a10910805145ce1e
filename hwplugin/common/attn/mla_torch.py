"""The MLA attention backend with its decode in plain torch, for any device."""

import torch
from vllm.v1.attention.backend import AttentionLayer, CommonAttentionMetadata
from vllm.v1.kv_cache_layout import KVCacheLayout

from hwplugin.common.attn.mla import (
    DecodeQuery,
    PluginMLABackend,
    PluginMLAImpl,
    PluginMLAMetadata,
    PluginMLAMetadataBuilder,
)
from hwplugin.kernels.paged_attention import Tile, paged_mla_decode, plan_tiles
from hwplugin.patch.platform import TORCH_MLA


class TorchMLAImpl(PluginMLAImpl):
    def forward_mqa(
        self,
        q: DecodeQuery,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: PluginMLAMetadata,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return paged_mla_decode(
            torch.cat(q, dim=-1) if isinstance(q, tuple) else q,
            kv_c_and_k_pe_cache.view(-1, self.head_size),
            attn_metadata.plan,
            self.scale,
            self.kv_lora_rank,
            self.cache_scale(layer),
        )


class TorchMLAMetadataBuilder(PluginMLAMetadataBuilder):
    def plan_decode(
        self, metadata: PluginMLAMetadata, batch: CommonAttentionMetadata
    ) -> list[Tile]:
        return plan_tiles(
            batch.query_start_loc_cpu[: metadata.num_decodes + 1].tolist(),
            self.shard.keys_below(batch.seq_lens_cpu_upper_bound).tolist(),
            metadata.decode.seq_lens,
            metadata.decode.block_table,
            self.page_size,
            torch.float32,
            row_lens=metadata.row_lens,
        )


class TorchMLABackend(PluginMLABackend):
    registration = TORCH_MLA
    impl_class = TorchMLAImpl
    builder_class = TorchMLAMetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Slots must lie evenly spaced within a layer, to be gathered as rows."""
        return (KVCacheLayout.LBNHC, KVCacheLayout.LBHNC)
