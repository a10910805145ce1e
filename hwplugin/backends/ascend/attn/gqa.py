"""Paged grouped-query attention on the fused operator, or in torch where that cannot serve."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionLayer,
    CommonAttentionMetadata,
    MultipleOf,
)

from hwplugin.backends.ascend import graphs
from hwplugin.backends.ascend.attn import paging
from hwplugin.backends.ascend.attn.paging import StepLengths
from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.operators.fallback import is_fused
from hwplugin.backends.ascend.patches import ASCEND_ATTENTION
from hwplugin.kernels.paged_attention import attend_many_queries
from hwplugin.portable.attn.gqa import (
    TorchAttentionBackend,
    TorchAttentionImpl,
    TorchAttentionMetadata,
    TorchAttentionMetadataBuilder,
)


@dataclass
class AscendAttentionMetadata(TorchAttentionMetadata):
    tokens: int
    block_table: torch.Tensor
    lengths: StepLengths


class AscendAttentionImpl(TorchAttentionImpl):
    # The portable decode is tuned for the CPU, around an operator that few devices have in bf16.
    decode = staticmethod(attend_many_queries)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shape = (self.num_heads, self.num_kv_heads, self.head_size)
        objection = contracts.against_gqa(*shape, self.window, self.soft_cap)
        if self.sinks is not None:
            objection = objection or "it has sinks"
        self.needs_tiles = not is_fused("an attention layer", objection)
        self._shares_pages = get_current_vllm_config().model_config.is_hybrid

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.needs_tiles:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        slots = paging.interleaved_slots(slot_mapping) if self._shares_pages else slot_mapping
        ops.write_cache(key, value, *self._caches(kv_cache), slots)

    def attend(
        self, query: torch.Tensor, kv_cache: torch.Tensor, metadata: Any, output: torch.Tensor
    ) -> None:
        if self.needs_tiles:
            super().attend(query, kv_cache, metadata, output)
            return
        query = query[: metadata.tokens]
        call = ops.paged_gqa(query, *self._caches(kv_cache), metadata.block_table, self.scale)
        output[: metadata.tokens] = graphs.attend(call, metadata.lengths)[0]

    def _caches(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        lay_out = paging.interleave_cache if self._shares_pages else paging.split_cache
        return lay_out(kv_cache, self.num_kv_heads, self.head_size)


class AscendAttentionMetadataBuilder(TorchAttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lengths = StepLengths()

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> Any:
        layers = vllm_config.compilation_config.static_forward_context.values()
        if any(getattr(getattr(layer, "impl", None), "needs_tiles", False) for layer in layers):
            return AttentionCGSupport.NEVER
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AscendAttentionMetadata:
        batch = common_attn_metadata
        self._lengths.set(
            batch.query_start_loc_cpu[1:].tolist(), batch.seq_lens_cpu_upper_bound.tolist()
        )
        table = batch.block_table_tensor
        if self.vllm_config.model_config.is_hybrid:
            table = paging.interleaved_table(table, self.kv_cache_spec.block_size)
        return AscendAttentionMetadata(
            super().build(common_prefix_len, batch, fast_build).tiles_by_window,
            batch.num_actual_tokens,
            table,
            self._lengths,
        )


class AscendAttentionBackend(TorchAttentionBackend):
    registration = ASCEND_ATTENTION
    impl_class = AscendAttentionImpl
    builder_class = AscendAttentionMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(contracts.BLOCK_SIZE)]
