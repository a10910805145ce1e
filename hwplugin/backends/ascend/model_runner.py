"""vLLM's model runner on NPU tensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import Module
from vllm.config import CUDAGraphMode
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState

from hwplugin import envs
from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.speedups import dispatch, heads, int8, mla, trial
from hwplugin.common.attn.selection import has_our_indexer
from hwplugin.common.model_runner import PluginModelRunner
from hwplugin.common.ranks import agreement
from hwplugin.portable.runner_kernels import shortcuts

logger = init_logger(f"vllm.{__name__}")


def can_read_host_memory() -> bool:
    return False


def skip_triton_warm_up(runner: object, model_config: object) -> None:
    pass


class NPUModelRunner(PluginModelRunner):
    _is_plain_decode = False
    _is_eager = False

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # A draft may share modules with its target.
        modules = dict.fromkeys(x for model in self.loaded_models() for x in model.modules())
        with self.eplb.suppress():
            self.prepare_layers(list(modules))
        torch.accelerator.empty_cache()

    def prepare_layers(self, modules: list[Module]) -> None:
        # Made now, so that memory profiling counts it and no graph captures its making.
        ops.causal_mask(self.device)
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        heads.adopt(modules, like)
        mla.adopt(modules)  # before the weights that it slices are tiled
        int8.adopt(modules, like, has_lora=self.lora_config is not None)
        dispatch.adopt(modules, like, self.vllm_config)

    # Graphs

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, is_profiling: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        """Attention counts a block for each sequence of a graph, even for padding."""
        needed = self.max_num_reqs * self._sequences_of_a_request
        if is_profiling:
            builder = get_kv_cache_config_builder(self.vllm_config)
            kv_cache_config = builder.get_kv_cache_config_from_groups(
                self.vllm_config, kv_cache_config.kv_cache_groups, num_blocks=needed
            )
        elif self.has_limits_on_a_call:
            blocks = min(agreement.gather(kv_cache_config.num_blocks, get_world_group()))
            if self.compilation_config.cudagraph_mode and blocks < needed:
                logger.warning(
                    "hwplugin serves without graphs: they need a cache of %d blocks, and it has "
                    "%d. Lower --max-num-seqs to %d.",
                    needed,
                    blocks,
                    max(1, blocks // self._sequences_of_a_request),
                )
                self.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        super().initialize_kv_cache(kv_cache_config, is_profiling, *args, **kwargs)

    @property
    def _sequences_of_a_request(self) -> int:
        """MLA gives each of a request's queries a sequence, unless it can mask them."""
        queries = self.decode_query_len
        can_mask = contracts.can_mask_mla_decode(queries, is_sharded=self.dcp_size > 1)
        return queries if self.model_config.use_mla and not can_mask else 1

    def capture_model(self, *, profile_only: bool = False) -> int:
        if profile_only:
            return super().capture_model(profile_only=True)
        return self._unless_it_fails("capture", super().capture_model)

    def profile_cudagraph_memory(self) -> int:
        return self._unless_it_fails("measure", super().profile_cudagraph_memory)

    def _unless_it_fails(self, verb: str, record: Callable[[], int]) -> int:
        """The bytes that `record` gives. If it fails on any rank, all serve without graphs."""
        size, fault = 0, ""
        try:
            size = record() if self.compilation_config.cudagraph_mode else 0
        except Exception as error:  # CANN's refusals have no type of their own
            logger.exception("hwplugin could not %s a graph.", verb)
            fault = trial.describe(error)
        trial.wait_for_the_others(fault)
        if fault := next(filter(None, agreement.gather(fault, get_world_group())), ""):
            cause = f"hwplugin could not {verb} a graph: {fault}."
            if envs.ASCEND_GRAPHS.is_forced:
                raise trial.refusal_to_go_on(envs.ASCEND_GRAPHS, cause)
            trial.turn_off(envs.ASCEND_GRAPHS, cause)
            self.drop_graphs()
            return 0
        return size

    def drop_graphs(self) -> None:
        self.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        drafts = vars(self.speculator).values() if self.speculator else ()
        for manager in (self.cudagraph_manager, *drafts):
            if isinstance(manager, CudaGraphManager):
                manager.release_graphs()

    @contextlib.contextmanager
    def eagerly(self) -> Iterator[None]:
        """The target model replays no graph meanwhile."""
        self._is_eager = True
        try:
            yield
        finally:
            self._is_eager = False

    def gather_batch_req_state(self, scheduler_output: Any, dummy_run: bool) -> tuple[Any, Any]:
        """A batch that needs several attention calls is not called uniform, so it runs eagerly."""
        batch, uniform_tokens = super().gather_batch_req_state(scheduler_output, dummy_run)
        self._is_plain_decode = False
        if self._is_eager:
            uniform_tokens = None
        if batch is None:
            return batch, uniform_tokens
        lengths = self.req_states.num_computed_tokens_np[batch.idx_mapping_np]
        lengths = lengths + batch.num_scheduled_tokens
        self._is_plain_decode = self._is_plain(batch, lengths)
        if uniform_tokens and not self._fits_a_graph(lengths, uniform_tokens):
            logger.info_once(
                "hwplugin runs a step eagerly, since it needs several attention calls."
            )
            uniform_tokens = None
        return batch, uniform_tokens

    @property
    def has_limits_on_a_call(self) -> bool:
        """Those of the dense attention operators, on a call's keys and blocks."""
        return not has_our_indexer(self.model_config)

    def _fits_a_graph(self, lengths: NDArray[np.int32], queries: int) -> bool:
        """By a bound that holds for every rank, so that all choose alike."""
        if not (self.cudagraph_manager.graphs and self.has_limits_on_a_call):
            return True
        requests = self.max_num_reqs  # another engine's batch may decide the graph's size
        if self.parallel_config.data_parallel_size == 1 and self.lora_config is None:
            graph = self.cudagraph_manager.dispatch(
                len(lengths), len(lengths) * queries, queries, 0
            )
            requests = graph.num_reqs
        keys = lengths // self.dcp_size + contracts.BLOCK_SIZE * (self.dcp_size > 1)
        padding = requests - len(lengths)
        blocks = (contracts.blocks_read(keys).sum() + padding) * self._sequences_of_a_request
        capacity = self.kv_cache_config.num_blocks * self.cache_config.block_size
        is_short = keys.max() <= contracts.MAX_DECODE_KEYS
        return is_short and blocks * contracts.BLOCK_SIZE <= capacity

    # A step

    def _is_plain(self, batch: BatchReqState, lengths: NDArray[np.int32]) -> bool:
        has_room = lengths.max() < self.max_model_len
        return has_room and not (batch.has_prefill or self.num_speculative_steps)

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with trial.naming_the_way_out():
            return super().execute_model(*args, **kwargs)

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        with shortcuts.plain_decode(self._is_plain_decode):
            return super().prepare_inputs(*args, **kwargs)

    def prepare_attn(self, input_batch: InputBatch) -> Any:
        with shortcuts.plain_decode(self._is_plain_decode):
            return super().prepare_attn(input_batch)

    def sample_tokens(self, grammar_output: Any) -> Any:
        with trial.naming_the_way_out(), shortcuts.plain_decode(self._is_plain_decode):
            return super().sample_tokens(grammar_output)
