"""vLLM's model runner on CPU tensors."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from vllm.config import SchedulerConfig
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

WARM_UP_REQUESTS = 2


class HostModelRunner(GPUModelRunner):
    scheduler_config: SchedulerConfig

    @contextmanager
    def small_warm_up(self) -> Iterator[None]:
        """vLLM warms up with a full batch, which takes a CPU minutes and proves no more."""
        full = self.scheduler_config
        self.scheduler_config = copy.copy(full)
        self.scheduler_config.max_num_seqs = min(full.max_num_seqs, WARM_UP_REQUESTS)
        try:
            yield
        finally:
            self.scheduler_config = full
