"""vLLM's model runner on CPU tensors."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import SchedulerConfig
from vllm.logger import init_logger

from hwplugin import envs
from hwplugin.backends.host.linear import pack_linear_layers
from hwplugin.common.model_runner import PluginModelRunner

logger = init_logger(f"vllm.{__name__}")

WARM_UP_REQUESTS = 2


class HostModelRunner(PluginModelRunner):
    scheduler_config: SchedulerConfig

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if envs.HOST_PACK_WEIGHTS.get():
            # vLLM casts the weight of a head that has a dtype of its own, and so reads it.
            count = pack_linear_layers(self.model, self.model_config.head_dtype == self.dtype)
            logger.info("hwplugin packed %d linear layers for oneDNN.", count)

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
