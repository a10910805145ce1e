"""What the runner keeps for a model with Gated DeltaNet layers, and hands them at each step."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from hwplugin.portable.linear.batch import Batch
from hwplugin.portable.linear.places import Bookmarks, FixedStep, Places, Step


@dataclass(frozen=True, eq=False)
class CacheGroup:
    """Each has its own block table, and shares the rest of a step with the others."""

    block_table: Tensor
    fixed_step: FixedStep


class CacheGroupBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._fixed_step = FixedStep(self.vllm_config.scheduler_config.max_num_seqs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CacheGroup:
        return CacheGroup(common_attn_metadata.block_table_tensor, self._fixed_step)


class DeltaNetBackend(GDNAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "HWPLUGIN_TORCH_DELTA_NET"

    @staticmethod
    def get_builder_cls() -> type[CacheGroupBuilder]:
        return CacheGroupBuilder


class DeltaNetModelState(DefaultModelState):
    def __init__(
        self,
        vllm_config: VllmConfig,
        model: Module,
        encoder_cache: EncoderCache | None,
        device: torch.device,
    ) -> None:
        super().__init__(vllm_config, model, encoder_cache, device)
        self._drafts = vllm_config.num_speculative_tokens
        self._history = vllm_config.model_config.hf_text_config.linear_conv_kernel_dim - 1
        self._bookmarks = Bookmarks(self.max_num_reqs, self._drafts, device)
        self._step: Step | None = None
        self._graph_batches: dict[tuple[int, int], Batch] = {}

    @property
    def _block(self) -> int | None:
        """vLLM settles it only after the model has loaded."""
        cache = self.vllm_config.cache_config
        return cache.mamba_block_size if cache.enable_prefix_caching else None

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        self._bookmarks.start(req_index, new_req_data.num_computed_tokens, self._block)

    def preprocess_state(
        self,
        input_batch: InputBatch,
        block_tables: tuple[Tensor, ...],
        kv_cache_config: KVCacheConfig,
        num_computed_tokens: Tensor,
    ) -> None:
        count = input_batch.num_reqs
        lengths = input_batch.num_scheduled_tokens[:count].astype(np.int64)
        ends = input_batch.seq_lens[:count].long()
        starts = ends - input_batch.query_start_loc[: count + 1].diff()
        places = self._bookmarks.advance(
            input_batch.idx_mapping.long(), starts, ends, self._has_drafts(input_batch), self._block
        )
        batch = Batch.of(lengths, self._drafts + 1, self._history, self.device)
        self._step = Step(batch, places, is_new=starts == 0)

    def _has_drafts(self, batch: InputBatch) -> Tensor:
        """The scheduler may pad a prompt's last token with drafts."""
        may_have = ~batch.is_prefilling_np
        if batch.prefill_runs_as_decode_np is not None:
            may_have |= batch.prefill_runs_as_decode_np
        is_short = batch.num_scheduled_tokens[: batch.num_reqs] <= self._drafts + 1
        return async_tensor_h2d(may_have & is_short, device=self.device)

    def prepare_attn(
        self,
        input_batch: InputBatch,
        cudagraph_mode: CUDAGraphMode,
        *args: object,
        for_capture: bool = False,
        **kwargs: object,
    ) -> dict[str, object]:
        """A dummy run has no step, and so leaves the states alone."""
        step = self._step
        self._step = None
        is_in_graph = for_capture or cudagraph_mode == CUDAGraphMode.FULL

        @functools.cache
        def step_of(group: CacheGroup) -> Step | None:
            own = replace(step, places=step.places.in_table(group.block_table)) if step else None
            if not is_in_graph:
                return own
            batch = self._graph_batch(input_batch)
            return group.fixed_step.hold(own or self._empty_step(batch), batch)

        by_layer = super().prepare_attn(
            input_batch, cudagraph_mode, *args, for_capture=for_capture, **kwargs
        )
        return {
            name: step_of(x) if isinstance(x, CacheGroup) else x for name, x in by_layer.items()
        }

    def _graph_batch(self, batch: InputBatch) -> Batch:
        """It is the same at every replay, and the graph keeps reading its tensors."""
        size = (batch.num_reqs_after_padding, batch.num_tokens_after_padding)
        if size not in self._graph_batches:
            requests, tokens = size
            lengths = np.full(requests, tokens // requests, dtype=np.int64)
            self._graph_batches[size] = Batch.of(
                lengths, self._drafts + 1, self._history, self.device
            )
        return self._graph_batches[size]

    def _empty_step(self, batch: Batch) -> Step:
        pages = torch.empty(0, self._drafts + 2, dtype=torch.long, device=self.device)
        has_block_ends = self._block is not None and self._drafts > 0
        block_end = pages[:, :2] if has_block_ends else None
        places = Places(pages[:, :1], pages[:, 1:], pages[:, :1], block_end)
        return Step(batch, places, is_new=pages[:, 0].bool())
