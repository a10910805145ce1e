"""Paged attention on ATB's operators, whose caches are tiled."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionLayer, CommonAttentionMetadata

from hwplugin.backends.ascend import step
from hwplugin.backends.ascend.atlas_310p import operators
from hwplugin.backends.ascend.atlas_310p.operators import Caches, Requests
from hwplugin.backends.ascend.attn.gqa import (
    AscendAttentionBackend,
    AscendAttentionImpl,
    AscendAttentionMetadata,
    AscendAttentionMetadataBuilder,
)
from hwplugin.backends.ascend.patches import ATTENTION_ON_310P


@dataclass
class Atlas310PMetadata(AscendAttentionMetadata):
    requests: Requests


class Atlas310PImpl(AscendAttentionImpl):
    caches: Caches  # the runner makes them, in place of vLLM's

    def objection(self) -> str | None:
        if self.head_size % operators.STRIP or self.head_size > operators.MOST_HEAD_DIM:
            return f"its head size is {self.head_size}"
        is_plain = self.window is None and not self.soft_cap and self.sinks is None
        return None if is_plain else "it has a sliding window, a soft cap or sinks"

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
    ) -> None:
        if self.needs_tiles:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        else:
            slots = step.once_a_step(slot_mapping.data_ptr(), slot_mapping.int)
            operators.write_cache(key, value, self.caches, slots)

    def attend(self, query: Tensor, kv_cache: Tensor, metadata: Any, output: Tensor) -> None:
        if self.needs_tiles:
            super().attend(query, kv_cache, metadata, output)
            return
        query, output = query[: metadata.tokens], output[: metadata.tokens]
        operators.attend(
            query, self.caches, metadata.requests, self.num_kv_heads, self.scale, output
        )


class Atlas310PMetadataBuilder(AscendAttentionMetadataBuilder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Atlas310PMetadata:
        batch = common_attn_metadata
        queries = None
        if batch.max_query_len > 1:
            queries = batch.query_start_loc_cpu.diff().to(torch.int32)
        requests = Requests(batch.block_table_tensor, batch.seq_lens[: batch.num_reqs], queries)
        usual = super().build(common_prefix_len, batch, fast_build)
        return Atlas310PMetadata(**vars(usual), requests=requests)


class Atlas310PAttentionBackend(AscendAttentionBackend):
    registration = ATTENTION_ON_310P
    impl_class = Atlas310PImpl
    builder_class = Atlas310PMetadataBuilder
