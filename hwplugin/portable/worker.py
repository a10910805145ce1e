"""vLLM's worker without its need for Triton and for CUDA's memory pools."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.math_utils import next_power_of_2
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment

from hwplugin.portable import vision
from hwplugin.portable.quantised import converted_loader, modelslim_loader


def placeholder_next_power_of_2(placeholder: Any, number: int) -> int:
    return next_power_of_2(number)


class PortableWorker(Worker):
    def _validate_triton(self) -> None:
        """The runner's Triton kernels all have torch forms here."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def join_ranks(self, device: torch.device) -> None:
        self.device = device
        # A few of vLLM's helpers are compiled on first use, which would stall a request.
        torch.compiler.set_stance("force_eager")
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        for loader in (modelslim_loader, converted_loader):
            if self.load_config.load_format == loader.LOAD_FORMAT:
                loader.register()  # no earlier, since vLLM logs it
        super().load_model(load_dummy_weights=load_dummy_weights)
        runner = self.model_runner
        if runner.supports_mm_inputs and runner.is_first_pp_rank:
            with set_current_vllm_config(self.vllm_config):
                backend = current_platform.hwplugin_backend
                vision.try_an_image(self.vllm_config, runner.model_state.encoder_runner, backend)
