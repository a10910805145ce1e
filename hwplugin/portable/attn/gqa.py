"""Paged grouped-query attention in plain torch, with sliding windows, soft caps and sinks."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from hwplugin.common.attn.base import RegisteredBackend
from hwplugin.errors import UnsupportedError
from hwplugin.kernels.paged_attention import (
    Tile,
    attend_one_query,
    paged_attention,
    plan_tiles,
    write_slots,
)
from hwplugin.patch.platform import TORCH_ATTENTION
from hwplugin.topology.support import USE_CUDA


@dataclass
class TorchAttentionMetadata:
    # vLLM may put layers with different windows in one group.
    tiles_by_window: dict[int | None, list[Tile]]


class TorchAttentionMetadataBuilder(AttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        impls = (layers[name].impl for name in layer_names)
        self._windows = {impl.window for impl in impls if impl.needs_tiles}

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> TorchAttentionMetadata:
        batch = common_attn_metadata
        return TorchAttentionMetadata(
            {
                window: plan_tiles(
                    batch.query_start_loc_cpu.tolist(),
                    batch.seq_lens_cpu_upper_bound.tolist(),
                    batch.seq_lens,
                    batch.block_table_tensor,
                    self.kv_cache_spec.block_size,
                    self.vllm_config.model_config.dtype,
                    window,
                )
                for window in self._windows
            }
        )


def _slot_rows(kv_cache: torch.Tensor) -> torch.Tensor:
    """View [pages, kv heads, page size, key + value] as [slots, kv heads, key + value]."""
    return kv_cache.transpose(1, 2).view(-1, kv_cache.shape[1], kv_cache.shape[3])


class TorchAttentionImpl(AttentionImpl):
    decode = staticmethod(attend_one_query)
    needs_tiles = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **options: Any,
    ) -> None:
        options["alibi_slopes"] = alibi_slopes
        if unsupported := [name for name, value in options.items() if value is not None]:
            raise UnsupportedError(
                f"This model's attention needs {', '.join(unsupported)}, which "
                "hwplugin's torch attention does not have.",
                USE_CUDA,
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.soft_cap = logits_soft_cap
        self.sinks = sinks

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        write_slots(_slot_rows(kv_cache), slot_mapping, torch.cat((key, value), dim=-1))

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: TorchAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # a profiling run, before the cache exists
            return output.zero_()
        self.attend(query, kv_cache, attn_metadata, output)
        return output

    def attend(
        self, query: torch.Tensor, kv_cache: torch.Tensor, metadata: Any, output: torch.Tensor
    ) -> None:
        tiles = metadata.tiles_by_window[self.window]
        options = (self.soft_cap, self.decode, self.sinks)
        paged_attention(query, _slot_rows(kv_cache), tiles, self.scale, output, *options)


class TorchAttentionBackend(RegisteredBackend, AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16"]
    registration = TORCH_ATTENTION
    impl_class = TorchAttentionImpl
    builder_class = TorchAttentionMetadataBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """With all heads of a token side by side, a slot is gathered as one row."""
        return (KVCacheLayout.LBNHC,)
