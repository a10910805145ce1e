"""vLLM's MLA layer, from its input to its output projection, on Huawei's fused operators."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.v1.attention.backend import AttentionMetadata

from hwplugin.backends.ascend import step
from hwplugin.backends.ascend.operators import int8, latent
from hwplugin.backends.ascend.operators.int8 import Quantised
from hwplugin.backends.ascend.operators.latent import Absorbed, Angles, Norm, Prolog


class Projected(NamedTuple):
    """Before any rotation, and before the keys' norm."""

    queries: Tensor  # [tokens, heads, head dim + 64]
    keys: Tensor  # [tokens, 576]
    low_rank: Tensor | None  # the normed input of the queries' projection, if they have one


def norm_of(module: RMSNorm) -> Norm:
    return Norm(module.weight.data, module.variance_epsilon)


class AscendMLALayer(MultiHeadLatentAttentionWrapper):
    """It is vLLM's own layer until a start-up check has passed for one of these two."""

    fuses_cache_write = False
    prolog: Prolog | None = None  # which then holds the only copy of the projections' weights

    def forward(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        if not (self.fuses_cache_write or self.prolog):
            return super().forward(positions, hidden_states, llama_4_scaling, skip_o_proj)
        metadata, attention, cache, slots = get_attention_context(self.mla_attn.layer_name)
        if metadata is None:
            output = self._rehearse(hidden_states, positions)
        else:
            angles = step.once_a_step(self.rotary_emb, lambda: self.angles(positions))
            caches = attention.impl.cache_parts(cache)
            if self.prolog and not metadata.num_prefills:
                queries = self.prolog(hidden_states, angles, caches, slots, self._chooses_tokens)
                self._choose_tokens(hidden_states, queries.low_rank, positions)
                output = self._attend_absorbed(queries, llama_4_scaling, metadata)
            else:
                projected = self.project(hidden_states)
                self._choose_tokens(hidden_states, projected.low_rank, positions)
                inputs = self.rotate_and_cache(projected, angles, caches, slots)
                if llama_4_scaling is not None:
                    projected.queries.mul_(llama_4_scaling)
                output = self._attend(*inputs, metadata)
        if self.g_proj is not None:
            output = output * self.g_proj(hidden_states)[0].sigmoid()
        return output if skip_o_proj else self.o_proj(output)[0]

    def angles(self, positions: Tensor) -> Angles:
        table = self.rotary_emb._match_cos_sin_cache_dtype(self.kv_a_layernorm.weight)
        halves = table.index_select(0, positions).view(len(positions), 2, -1).transpose(0, 1)
        return Angles(*torch.cat((halves, halves), dim=2).contiguous())

    def project(self, hidden: Tensor) -> Projected:
        if self.prolog:
            is_int8 = self.prolog.query_down.scale is not None
            rows = int8.quantise(hidden) if is_int8 else hidden
            keys = self.prolog.key_down(rows, hidden.dtype)
            low_rank = self.q_a_layernorm(self.prolog.query_down(rows, hidden.dtype))
            queries = self.prolog.query_up(low_rank, hidden.dtype)
        elif self.q_lora_rank is None:
            keys, low_rank = self.kv_a_proj_with_mqa(hidden)[0], None
            queries = self.q_proj(hidden)[0]
        else:
            low_rank, keys = self.fused_qkv_a_proj(hidden)[0].tensor_split([self.q_lora_rank], 1)
            low_rank = self.q_a_layernorm(low_rank)
            queries = self.q_b_proj(low_rank)[0]
        return Projected(queries.unflatten(1, (self.num_heads, -1)), keys, low_rank)

    def rotate_and_cache(
        self, projected: Projected, angles: Angles, caches: tuple[Tensor, ...], slots: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, the latents and the keys' ropes, as vLLM's attention takes them."""
        norm = norm_of(self.kv_a_layernorm)
        latents, ropes = latent.cache_keys(projected.keys, norm, angles, caches, slots)
        rope = projected.queries[..., self.qk_nope_head_dim :]
        rope.copy_(latent.rotate_queries(rope, angles))
        return projected.queries, latents, ropes[:, None]

    @property
    def _chooses_tokens(self) -> bool:
        return bool(self.indexer and self.is_sparse and not self.skip_topk)

    def _choose_tokens(
        self, hidden: Tensor, low_rank: Tensor | Quantised | None, positions: Tensor
    ) -> None:
        if self._chooses_tokens:
            if isinstance(low_rank, Quantised):
                low_rank = low_rank.widened(hidden.dtype)
            self.indexer(hidden, low_rank, positions, self.indexer_rope_emb)

    def _rehearse(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """vLLM measures memory before the cache exists."""
        projected = self.project(hidden)
        self._choose_tokens(hidden, projected.low_rank, positions)
        latents, ropes = projected.keys.tensor_split([self.kv_lora_rank], 1)
        return self._attend(projected.queries, latents, ropes[:, None], None)

    def _attend(
        self,
        queries: Tensor,
        latents: Tensor,
        ropes: Tensor,
        metadata: AttentionMetadata | None,
        absorbed: Tensor | None = None,
    ) -> Tensor:
        attention = self.mla_attn
        output = queries.new_empty(len(queries), self.num_heads * self.v_head_dim)
        inputs = (queries, latents, ropes, attention.kv_cache, metadata)
        return attention.forward_impl(*inputs, output=output, mqa_q_prepared=absorbed)

    def _attend_absorbed(
        self, queries: Absorbed, scaling: Tensor | None, metadata: AttentionMetadata
    ) -> Tensor:
        attention, tokens = self.mla_attn, metadata.num_actual_tokens
        parts = (queries.latent, queries.rope)
        if scaling is not None:
            parts = (queries.latent.mul_(scaling), queries.rope.mul_(scaling))
        real = tuple(part[:tokens] for part in parts)
        if attention.impl.dcp_world_size > 1:
            gathered = attention.dcp_manager.query_gather(torch.cat(real, dim=-1))
            # With no prompt in the step, vLLM only counts the rows of the other three.
            return self._attend(queries.latent, *parts, metadata, gathered)
        attended, _ = attention.impl.forward_mqa(real, attention.kv_cache, metadata, attention)
        output = latent.project_values(attended, attention.W_UV)
        padding = len(queries.latent) - tokens
        return functional.pad(output, (0, 0, 0, padding)) if padding else output
