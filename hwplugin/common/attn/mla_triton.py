"""The MLA attention backend on our Triton decode kernel. Prefill stays vLLM's."""

from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionLayer,
    MultipleOf,
    max_decode_query_len,
)
from vllm.v1.worker.workspace import current_workspace_manager, is_workspace_manager_initialized

from hwplugin.common.attn.mla import (
    DecodeQuery,
    PluginMLABackend,
    PluginMLAImpl,
    PluginMLAMetadata,
    PluginMLAMetadataBuilder,
)
from hwplugin.kernels.mla.decode import (
    HEAD_SHAPES,
    MIN_CAPABILITY,
    PAGE_MULTIPLE,
    mla_decode,
    workspace_bytes,
)
from hwplugin.patch.platform import TRITON_MLA


class TritonMLAImpl(PluginMLAImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        vllm_config = get_current_vllm_config()
        self._device = vllm_config.device_config.device
        self._max_decode_rows = vllm_config.scheduler_config.max_num_seqs * max_decode_query_len(
            vllm_config
        )

    def reserve_workspace(self) -> None:
        """vLLM locks its workspace after graph capture, so claim the most that decode needs."""
        self._workspace(self._max_decode_rows, self.num_heads * self.dcp_world_size)

    def _workspace(self, rows: int, heads: int) -> torch.Tensor | None:
        if not is_workspace_manager_initialized():
            return None
        size = workspace_bytes(rows, heads, self.kv_lora_rank, self._device)
        return current_workspace_manager().get_simultaneous(((size,), torch.uint8))[0]

    def forward_mqa(
        self,
        q: DecodeQuery,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: PluginMLAMetadata,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        q_latent, q_rope = self.latent_and_rope(q)
        rows, heads, _ = q_latent.shape
        return mla_decode(
            q_latent,
            q_rope,
            kv_c_and_k_pe_cache,
            attn_metadata.decode.block_table,
            attn_metadata.decode.seq_lens,
            self.scale,
            cache_scale=self.cache_scale(layer),
            causal=attn_metadata.causal,
            row_lens=attn_metadata.row_lens,
            workspace=self._workspace(rows, heads),
        )


class TritonMLAMetadataBuilder(PluginMLAMetadataBuilder):
    # The kernel reads lengths on the device under a fixed grid, so a graph replays it as it is.
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    supports_non_causal_multi_token_decode: ClassVar[bool] = True
    supports_non_causal_multi_token_dcp: ClassVar[bool] = True

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # Between draft steps vLLM advances the global lengths in place, but not a shard's.
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1
        # A draft model has a workspace of its own, which memory profiling may not have reached.
        for name in layer_names:
            vllm_config.compilation_config.static_forward_context[name].impl.reserve_workspace()

    def update_draft_decode_metadata(self, metadata: PluginMLAMetadata) -> None:
        """Nothing is derived from the lengths on the host, so nothing goes stale."""


class TritonKernelLimits(PluginMLABackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [latent + rope for latent, rope in HEAD_SHAPES]

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        # Only the interpreter takes float32: on a card its tiles would not fit.
        return super().supports_dtype(dtype) and not (
            dtype == torch.float32 and current_platform.is_cuda()
        )

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability | None) -> bool:
        return capability is None or capability.to_int() >= MIN_CAPABILITY


class TritonMLABackend(TritonKernelLimits):
    registration = TRITON_MLA
    impl_class = TritonMLAImpl
    builder_class = TritonMLAMetadataBuilder

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True
