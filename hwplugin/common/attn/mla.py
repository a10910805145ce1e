"""What our MLA attention backends have in common, whatever their decode kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import ParallelConfig
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionLayer, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from hwplugin.common.attn.base import RegisteredBackend
from hwplugin.kernels.shard import Shard

# Latent and rope parts, apart or already joined.
DecodeQuery = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def own_shard(parallel: ParallelConfig) -> Shard:
    if parallel.decode_context_parallel_size == 1:
        return Shard()
    group = get_dcp_group()
    return Shard(group.rank_in_group, group.world_size, parallel.cp_kv_cache_interleave_size)


@dataclass
class PluginMLAMetadata(MLACommonMetadata):
    # Under DCP, how many of this shard's keys each row of a multi-token decode may see.
    row_lens: torch.Tensor | None = None
    plan: Any = None  # what the builder's `plan_decode` gave


class PluginMLAMetadataBuilder(MLACommonMetadataBuilder):
    query_len_support: ClassVar[QueryLenSupport] = QueryLenSupport.UNIFORM

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(
            *args, **kwargs, metadata_cls=PluginMLAMetadata, supports_dcp_with_varlen=True
        )
        is_sharded = self.dcp_world_size > 1  # a draft model's cache may not be
        self.shard = own_shard(self.vllm_config.parallel_config) if is_sharded else Shard()
        # A captured graph keeps reading these at one address.
        rows = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._row_lens = torch.zeros(rows, dtype=torch.int32, device=self.device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PluginMLAMetadata:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        rows, requests = metadata.num_decode_tokens, metadata.num_decodes
        if self.dcp_world_size > 1 and metadata.causal and rows > requests:
            # A request's last tokens are spread over the ranks, so a shard's own last keys are not
            # the queries. Each row's limit comes from its place in the whole sequence.
            later_tokens = torch.arange(rows // requests - 1, -1, -1, device=self.device)
            visible = (metadata.decode.dcp_tot_seq_lens[:, None] - later_tokens).clamp(min=0)
            metadata.row_lens = self._row_lens[:rows].copy_(
                self.shard.keys_below(visible.flatten())
            )
        if metadata.decode is not None:
            metadata.plan = self.plan_decode(metadata, common_attn_metadata)
        return metadata

    def plan_decode(self, metadata: PluginMLAMetadata, batch: CommonAttentionMetadata) -> Any:
        """What a decode kernel needs from the host, made once a step for all layers."""


class LatentAttention:
    """What our dense and sparse implementations share."""

    kv_lora_rank: int
    qk_rope_head_dim: int
    kv_cache_dtype: str

    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def latent_and_rope(self, q: DecodeQuery) -> Sequence[torch.Tensor]:
        return (
            q if isinstance(q, tuple) else q.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        )

    def cache_scale(self, layer: AttentionLayer) -> torch.Tensor | None:
        return layer._k_scale if is_quantized_kv_cache(self.kv_cache_dtype) else None


class PluginMLAImpl(LatentAttention, MLACommonImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # An fp8 cache is widened as it is read, so queries keep their precision.
        self.supports_quant_query_input = False
        # With 128 heads, vLLM takes FlashInfer's kernel wherever that package is installed.
        self._use_flashinfer_concat_mla_k &= current_platform.is_cuda()


class PluginMLABackend(RegisteredBackend, MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        "auto",
        "float16",
        "bfloat16",
        "fp8",
        "fp8_e4m3",
    ]
