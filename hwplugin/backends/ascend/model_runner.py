"""vLLM's model runner on NPU tensors."""

from typing import Any

from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.common.model_runner import PluginModelRunner


def can_read_host_memory() -> bool:
    return False


def skip_triton_warm_up(runner: object, model_config: object) -> None:
    pass


class NPUModelRunner(PluginModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # Made now, so that memory profiling counts it and no graph captures its making.
        ops.causal_mask(self.device)

    def gather_batch_req_state(self, scheduler_output: Any, dummy_run: bool) -> tuple[Any, Any]:
        """A batch that needs several attention calls is not called uniform, so it runs eagerly."""
        batch, uniform_tokens = super().gather_batch_req_state(scheduler_output, dummy_run)
        if batch is not None and self.cudagraph_manager.graphs:
            keys = self.req_states.num_computed_tokens_np[batch.idx_mapping_np] + 1
            # A bound for every rank, so that all choose alike. A padding row reads one block.
            blocks = (keys // (contracts.BLOCK_SIZE * self.dcp_size) + 1).sum() + self.max_num_reqs
            if blocks > self.kv_cache_config.num_blocks:
                uniform_tokens = None
        return batch, uniform_tokens
