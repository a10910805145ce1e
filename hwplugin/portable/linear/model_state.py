"""What the runner keeps for a model with Gated DeltaNet layers, and hands them at each step."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from hwplugin.portable.linear.batch import Batch
from hwplugin.portable.linear.places import Bookmarks, Step


@dataclass(frozen=True, eq=False)
class CacheGroup:
    """Each has its own block table, and shares the rest of a step with the others."""

    block_table: Tensor


class CacheGroupBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CacheGroup:
        return CacheGroup(common_attn_metadata.block_table_tensor)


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

    def prepare_attn(self, *args: object, **kwargs: object) -> dict[str, object]:
        """A dummy run has no step, and so leaves the states alone."""
        step = self._step
        self._step = None

        @functools.cache
        def step_of(group: CacheGroup) -> Step | None:
            return replace(step, places=step.places.in_table(group.block_table)) if step else None

        by_layer = super().prepare_attn(*args, **kwargs)
        return {
            name: step_of(x) if isinstance(x, CacheGroup) else x for name, x in by_layer.items()
        }
