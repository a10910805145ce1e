"""The worker of the host backend."""

import torch
from vllm.logger import init_logger
from vllm.platforms.interface import get_assigned_physical_gpu_ids, set_assigned_physical_gpu_ids
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.mem_utils import format_gib
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.worker_base import CompilationTimes

from hwplugin.backends.host import resources
from hwplugin.backends.host.model_runner import HostModelRunner
from hwplugin.common.checks.preflight import confirm_mla_kernel
from hwplugin.portable.worker import PortableWorker

logger = init_logger(f"vllm.{__name__}")


class HostWorker(PortableWorker):
    def init_device(self) -> None:
        resources.limit_cached_kernels()
        self._idle_release = resources.IdleRelease()
        self._local_workers = resources.workers_on_this_machine(self.vllm_config)
        self._threads = resources.compute_threads(self._local_workers)
        if self.parallel_config.nnodes > 1 and get_assigned_physical_gpu_ids() is None:
            # vLLM tells which ranks share a node by its count of devices, and torch counts one CPU.
            set_assigned_physical_gpu_ids(list(range(self.parallel_config.local_world_size)))
        self.join_ranks(torch.device("cpu"))
        self._init_workspace_and_model_runner()

    def _make_model_runner(self) -> HostModelRunner:
        return HostModelRunner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        confirm_mla_kernel(self.vllm_config, self.device, fallback="torch")
        super().load_model(load_dummy_weights=load_dummy_weights)
        # vLLM has just cut torch to one thread, as suits a worker that only feeds a GPU.
        torch.set_num_threads(self._threads)
        logger.info("hwplugin computes on %d thread(s).", self._threads)

    def determine_available_memory(self) -> int:
        size = resources.cache_bytes(
            self.cache_config.kv_cache_memory_bytes,
            self._local_workers,
            is_buffered=self.vllm_config.kv_transfer_config is not None,
        )
        logger.info("KV cache: %s GiB. --kv-cache-memory-bytes sets it.", format_gib(size))
        return size

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Run real steps, so that a model which needs a CUDA kernel fails now, not in a request."""
        resources.keep_freed_memory()
        with self.model_runner.small_warm_up(), self.model_runner.eplb.suppress():
            warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        freeze_gc_heap()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def execute_model(
        self, scheduler_output: SchedulerOutput
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | None:
        self._idle_release.before_step(has_tokens=scheduler_output.total_num_scheduled_tokens > 0)
        output = super().execute_model(scheduler_output)
        # The scheduler sends one more step, without tokens, to remove the last request.
        self._idle_release.after_step(is_idle=self.model_runner.req_states.num_reqs == 0)
        return output
