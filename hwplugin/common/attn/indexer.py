"""The indexer of sparse MLA. vLLM's needs DeepGEMM, and an fp8 type that many devices lack."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CacheConfig, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.layernorm import LayerNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.sparse_attn_indexer import (
    fuse_indexer_wk_weights_proj,
    init_indexer_wk_weights_proj,
)
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.platforms import current_platform

from hwplugin.common.attn.selection import backend_for
from hwplugin.common.attn.sparse_mla import SparseMetadata, TorchSparseMLABackend
from hwplugin.kernels.sparse.shapes import SCALE_BYTES

KEY_NORM_EPSILON = 1e-6


def quantises_index_keys(dtype: torch.dtype) -> bool:
    """Not in float32, so that the choice can be compared exactly with transformers'."""
    return current_platform.has_fp8_caches and dtype != torch.float32


@functools.cache
def index_backend(attention: type[TorchSparseMLABackend]) -> type[TorchSparseMLABackend]:
    """The same backend under a name of its own.

    NIXL names a model by the first backend that no index cache uses, so one must be left.
    """
    registration = replace(attention.registration, name=f"{attention.get_name()}_INDEXER")
    members = {"registration": registration, "__module__": __name__}
    return type(f"{attention.__name__}ForIndexer", (attention,), members)


class IndexCache(DeepseekV32IndexerCache):
    def __init__(self, dim: int, prefix: str, vllm_config: VllmConfig) -> None:
        dtype = vllm_config.model_config.dtype
        stored = (dim + SCALE_BYTES, torch.uint8) if quantises_index_keys(dtype) else (dim, dtype)
        super().__init__(*stored, prefix, vllm_config.cache_config)
        self._backend = index_backend(backend_for(vllm_config, is_sparse=True))

    def get_attn_backend(self) -> Any:
        return self._backend

    def metadata(self) -> SparseMetadata | None:
        """The running step's. There is none while memory is being profiled."""
        batch = get_forward_context().attn_metadata
        if batch is None:
            return None
        return (batch[0] if isinstance(batch, list) else batch)[self.prefix]


class Indexer(nn.Module):
    """Takes the arguments of vLLM's two indexers, and has their parameters' names."""

    wk_weights_proj: nn.Module

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: Any,
        hidden_size: int,
        q_lora_rank: int,
        quant_config: Any,
        cache_config: CacheConfig,
        topk_indices_buffer: Tensor,
        prefix: str = "",
        is_inplace_rope: bool = False,
    ) -> None:
        super().__init__()
        self.n_head, self.head_dim = config.index_n_heads, config.index_head_dim
        self.topk_tokens, self.rope_dim = config.index_topk, config.qk_rope_head_dim
        self.topk_indices_buffer = topk_indices_buffer
        self.wq_b = ReplicatedLinear(
            q_lora_rank,
            self.n_head * self.head_dim,
            bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.wq_b",
        )
        init_indexer_wk_weights_proj(self, hidden_size, quant_config, prefix)
        self.k_norm = LayerNorm(self.head_dim, eps=KEY_NORM_EPSILON, dtype=torch.float32)
        self.k_cache = IndexCache(self.head_dim, f"{prefix}.k_cache", vllm_config)

    def process_weights_after_loading(self) -> None:
        fuse_indexer_wk_weights_proj(self)

    def project_queries(self, q_lora: Tensor) -> Tensor:
        return self.wq_b(q_lora)[0].unflatten(1, (self.n_head, self.head_dim))

    def project_keys(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's key, and the weights of its query's heads."""
        return self.wk_weights_proj(hidden)[0].split([self.head_dim, self.n_head], dim=1)

    def forward(self, hidden: Tensor, q_lora: Tensor, positions: Tensor, rotary: Any) -> None:
        queries = self.project_queries(q_lora)
        keys, weights = self.project_keys(hidden)
        keys = self.k_norm(keys)[:, None]
        rope = slice(self.rope_dim)
        queries[..., rope], keys[..., rope] = rotary(positions, queries[..., rope], keys[..., rope])
        # The model scales the scores too, which changes no choice.
        self._choose(queries, keys[:, 0], weights.float())

    @eager_break_during_capture
    def _choose(self, queries: Tensor, keys: Tensor, weights: Tensor) -> None:
        metadata = self.k_cache.metadata()
        if metadata is None:
            return
        cache, impl = self.k_cache.kv_cache, self.k_cache.get_attn_backend().get_impl_cls()
        real = slice(metadata.num_actual_tokens)
        impl.kernels.write_index_keys(keys[real], cache, metadata.slot_mapping[real])
        chosen = self.topk_indices_buffer[real]
        impl.choose_tokens(queries[real], weights[real], cache, metadata, chosen)
