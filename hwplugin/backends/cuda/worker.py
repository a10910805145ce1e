"""The worker of the CUDA backend."""

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from hwplugin.backends.cuda.model_runner import CudaModelRunner
from hwplugin.backends.cuda.nixl import warn_of_handshake
from hwplugin.backends.cuda.symmetric_memory import settle_direct_merge, settle_prefill_split
from hwplugin.common.checks.preflight import confirm_mla_kernel


class CudaWorker(Worker):
    def _make_model_runner(self) -> GPUModelRunner:
        if self.vllm_config.is_mm_encoder_only:
            return super()._make_model_runner()
        return CudaModelRunner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        # Dummy weights mark a worker that joins an elastic deployment, whose peers are serving.
        confirm_mla_kernel(self.vllm_config, self.device, fallback="vllm", alone=load_dummy_weights)
        settle_direct_merge(self.parallel_config, self.device, alone=load_dummy_weights)
        settle_prefill_split(self.vllm_config, self.device)
        super().load_model(load_dummy_weights=load_dummy_weights)

    def notify_kv_cache_ready(self) -> None:
        super().notify_kv_cache_ready()
        if has_kv_transfer_group():
            warn_of_handshake(get_kv_transfer_group())
