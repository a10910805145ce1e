"""DeepSeek-V3.2's attention layer on our kernels. vLLM's fused ones need fp8 and DeepGEMM."""

import math
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.mla_attention import unified_mla_attention_with_output
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.models.common.ops.sequence_parallel import sp_all_gather
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.utils.math_utils import cdiv

from hwplugin.common.attn.indexer import Indexer
from hwplugin.common.attn.selection import backend_for
from hwplugin.common.attn.sparse_mla import TorchSparseMLABackend
from hwplugin.common.attn.token_choice import (
    OFFER_PARTS,
    Scoring,
    gather_by_rank,
    rows_per_exchange,
)
from hwplugin.kernels.sparse.inputs import Keys, Norm, Queries, Rotary
from hwplugin.kernels.sparse.triton_ops import scratch_bytes

# Of a step's absorbed queries, or of results of about their size. DCP gathers and exchanges them.
QUERY_COPIES, QUERY_COPIES_WITH_DCP = 2, 4


def make_attention(*args: Any, **kwargs: Any) -> DeepseekV32Attention:
    backend = backend_for(get_current_vllm_config(), is_sparse=True)
    if not issubclass(backend, TorchSparseMLABackend):
        return DeepseekV32Attention(*args, **kwargs)
    # Named, because a layer with a cache type of its own might be given one of vLLM's.
    return SparseAttention(*args, **kwargs, attn_backend=backend)


class SparseAttention(DeepseekV32Attention):
    indexer_cls = Indexer

    @property
    def chunked_prefill_workspace_size(self) -> int:
        """Memory profiling skips attention, and allocates this many tokens' keys and values."""
        config, ranks, choices = (
            self._vllm_config,
            self.impl.dcp_world_size,
            self.topk_indices_buffer,
        )
        (tokens, count), heads = choices.shape, self.num_heads * ranks
        keys = cdiv(config.model_config.max_model_len, ranks)
        scratch = scratch_bytes(tokens, keys, count, heads, self.kv_lora_rank, choices.device)
        copies = QUERY_COPIES_WITH_DCP if ranks > 1 else QUERY_COPIES
        elements = copies * tokens * heads * self.head_size + scratch // self.act_dtype.itemsize
        return cdiv(elements, self.num_heads * (self.qk_nope_head_dim + self.v_head_dim))

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        tokens = positions.shape[0]
        if self.sequence_parallel_moe or hidden_states.shape[0] < tokens:
            hidden_states = sp_all_gather(hidden_states)[:tokens]
        kernels = self.impl.input_kernels
        indexer = None if self.skip_topk else self.indexer
        rotary = _rotary(self.rotary_emb)

        projected = self.fused_qkv_a_proj(hidden_states)[0]
        q_lora, latents = projected.split([self.q_lora_rank, self.head_size], dim=1)
        index_keys = index_weights = index_queries = None
        if indexer is not None:
            keys, index_weights = indexer.project_keys(hidden_states)
            index_keys = self._index_keys(keys)
        q_norm = _rms_norm(self.q_a_layernorm)
        latent_keys = self._latent_keys(latents, rotary)
        q_lora = kernels.prepare_keys(positions, q_lora, q_norm, latent_keys, index_keys)

        queries = self.q_b_proj(q_lora)[0].unflatten(1, (self.num_heads, self.qk_head_dim))
        index = None
        if indexer is not None:
            index_queries = indexer.project_queries(q_lora)
            index = Queries(index_queries, _rotary(self.indexer_rope_emb))
        parcel = self._new_parcel(queries, has_offer=indexer is not None)
        absorbed = self._queries_in(parcel, tokens)
        latent, rope = absorbed.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=2)
        plain = kernels.rotate_queries(positions, Queries(queries, rotary), rope, index)
        torch.bmm(plain.transpose(0, 1), self.W_UK_T, out=latent.transpose(0, 1))
        self._apply_lora_projection(plain.transpose(0, 1), latent, is_query=True)

        output = queries.new_empty(tokens, self.num_heads * self.v_head_dim)
        self._attend(parcel, index_queries, index_weights, output)
        return self.o_proj(output)[0]

    def _latent_keys(self, latents: Tensor, rotary: Rotary) -> Keys | None:
        slots = _slots(self.layer_name, self.kv_cache)
        if slots is None:
            return None
        norm = _rms_norm(self.kv_a_layernorm)
        return Keys(latents, norm, rotary, self.kv_cache, slots, self.impl.cache_scale(self))

    def _index_keys(self, keys: Tensor) -> Keys | None:
        cache, layer_norm = self.indexer.k_cache, self.indexer.k_norm
        slots = _slots(cache.prefix, cache.kv_cache)
        if slots is None:
            return None
        norm = Norm(layer_norm.weight, layer_norm.eps, layer_norm.bias)
        return Keys(keys, norm, _rotary(self.indexer_rope_emb), cache.kv_cache, slots)

    def _new_parcel(self, queries: Tensor, has_offer: bool) -> Tensor:
        """Flat storage for the absorbed queries, and under DCP for the indexer's candidates.

        One all-gather then carries both, which spares a small step the wait for a second.
        """
        tokens, count = len(queries), self.topk_indices_buffer.shape[1]
        shards = self.impl.dcp_world_size
        size = tokens * self.num_heads * self.head_size
        if has_offer and shards > 1 and tokens <= rows_per_exchange(shards, count):
            size += OFFER_PARTS * tokens * count * torch.int32.itemsize // queries.element_size()
        return queries.new_empty(size)

    def _queries_in(self, parcels: Tensor, tokens: int) -> Tensor:
        """[..., tokens, heads, latent + rope]."""
        shape = (tokens, self.num_heads, self.head_size)
        return parcels[..., : math.prod(shape)].unflatten(-1, shape)

    def _offer_in(self, parcels: Tensor, tokens: int, rows: int) -> Tensor:
        """[..., OFFER_PARTS, rows, count], from parcels that were made for `tokens`."""
        shape = (OFFER_PARTS, rows, self.topk_indices_buffer.shape[1])
        behind = parcels[..., tokens * self.num_heads * self.head_size :].view(torch.int32)
        return behind[..., : math.prod(shape)].unflatten(-1, shape)

    @eager_break_during_capture
    def _attend(
        self,
        parcel: Tensor,
        index_queries: Tensor | None,
        index_weights: Tensor | None,
        output: Tensor,
    ) -> None:
        """All that depends on the step's requests, and so stays out of a piecewise graph."""
        tokens = len(output)
        own = self._queries_in(parcel, tokens)
        metadata = get_attention_context(self.layer_name)[0]
        queries = None
        if metadata is not None:  # or else memory is being profiled
            if index_queries is not None and index_weights is not None:
                queries = self._choose(parcel, index_queries, index_weights)
            if queries is None:
                queries = self._gather_queries(own[: metadata.num_actual_tokens])
        # Given prepared queries, vLLM reads only the type and length of its first three arguments.
        unified_mla_attention_with_output(
            own, own, own, output, self.layer_name, mqa_q_prepared=queries
        )

    def _choose(self, parcel: Tensor, index_queries: Tensor, weights: Tensor) -> Tensor | None:
        """Choose each row's tokens. Return the DCP group's queries, if they came along."""
        metadata, cache = self.indexer.k_cache.metadata(), self.indexer.k_cache.kv_cache
        tokens, rows = len(index_queries), metadata.num_actual_tokens
        chosen = self.indexer.topk_indices_buffer[:rows]
        inputs = (index_queries[:rows], weights[:rows], cache)
        has_room = len(parcel) > tokens * self.num_heads * self.head_size
        if not has_room or metadata.takes_turns or metadata.max_seq_len <= chosen.shape[1]:
            self.impl.choose_tokens(*inputs, metadata, chosen)
            return None
        scoring = Scoring(self.impl.kernels, *inputs, metadata.rows)
        scoring.make_offer(self._offer_in(parcel, tokens, rows))
        parcels = gather_by_rank(self.dcp_manager.group, parcel)
        scoring.merge_offers(self._offer_in(parcels, tokens, rows), chosen)
        return self._queries_in(parcels, tokens).transpose(0, 1)

    def _gather_queries(self, own: Tensor) -> Tensor:
        manager = self.dcp_manager
        if manager is None:
            return own
        if len(own) <= manager.direct_query_gather_max_tokens:
            return manager.query_gather(own)
        # As [tokens, ranks, heads, width], which attention reads with no copy.
        return gather_by_rank(manager.group, own).transpose(0, 1)


def _rms_norm(layer: RMSNorm) -> Norm:
    return Norm(layer.weight, layer.variance_epsilon)


def _rotary(layer: RotaryEmbeddingBase) -> Rotary:
    return Rotary(layer.cos_sin_cache, layer.is_neox_style)


def _slots(layer_name: str, cache: Tensor) -> Tensor | None:
    """None while memory is being profiled, when there is no cache yet."""
    return get_forward_context().slot_mapping.get(layer_name) if cache.numel() else None
