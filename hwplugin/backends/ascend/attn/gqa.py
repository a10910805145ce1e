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

from hwplugin import envs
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
from hwplugin.portable.fixed_rows import FixedRows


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
        self.needs_tiles = not is_fused("an attention layer", self.objection())
        self.has_other_heads = not self.needs_tiles and self.head_size != contracts.GQA_HEAD_DIM
        self._shares_pages = get_current_vllm_config().model_config.is_hybrid

    def objection(self) -> str | None:
        """Why the fused operator cannot serve this layer, if it cannot."""
        if self.sinks is not None:
            return "it has sinks"
        if self.head_size != contracts.GQA_HEAD_DIM and not envs.ASCEND_OTHER_HEADS.get():
            return f"its head size is {self.head_size}"
        shape = (self.num_heads, self.num_kv_heads, self.head_size)
        return contracts.against_gqa(*shape, self.window, self.soft_cap)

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
        keys, values = self.cache_parts(kv_cache)
        ops.write_cache(key, value, keys, values, slots)

    def attend(
        self, query: torch.Tensor, kv_cache: torch.Tensor, metadata: Any, output: torch.Tensor
    ) -> None:
        if self.needs_tiles:
            super().attend(query, kv_cache, metadata, output)
            return
        query = query[: metadata.tokens]
        keys, values = self.cache_parts(kv_cache)
        call = ops.paged_gqa(query, keys, values, metadata.block_table, self.scale)
        output[: metadata.tokens] = graphs.attend(call, metadata.lengths)[0]

    def cache_parts(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The keys and the values, or both as one. Each is [blocks, tokens, heads, width]."""
        if self.needs_tiles:
            return (kv_cache.transpose(1, 2),)
        lay_out = paging.interleave_cache if self._shares_pages else paging.split_cache
        return lay_out(kv_cache, self.num_kv_heads, self.head_size)


class AscendAttentionMetadataBuilder(TorchAttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lengths = StepLengths()
        self._table = FixedRows(self.vllm_config.scheduler_config.max_num_seqs)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> Any:
        layers = vllm_config.compilation_config.static_forward_context.values()
        if any(getattr(getattr(layer, "impl", None), "needs_tiles", False) for layer in layers):
            return AttentionCGSupport.NEVER
        return AttentionCGSupport.UNIFORM_BATCH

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
            table = self._table.hold(paging.interleaved_table(table, self.kv_cache_spec.block_size))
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
