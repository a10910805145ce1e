"""The platform of the CUDA backend. Importing this module needs the NVIDIA driver."""

from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.platforms import cuda

from hwplugin.common.platform import PluginPlatform
from hwplugin.hardware.cuda import RECORD
from hwplugin.topology.serving.options import PACKED_ON_SM120

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger(f"vllm.{__name__}")

CHECKPOINT_EXECUTOR = "vllm.v1.executor.cuda_checkpoint_executor"
STOCK_WORKER = "vllm.v1.worker.gpu_worker.Worker"


class CudaPlatform(PluginPlatform, cuda.CudaPlatform):
    """Keeps vLLM's CUDA enum, on which its quantisation, MoE and collective kernels depend."""

    hwplugin_backend = RECORD.name
    worker_class = "hwplugin.backends.cuda.worker.CudaWorker"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from hwplugin.common.checks.usage import refuse_unsupported_config  # imports much of vLLM

        parallel = vllm_config.parallel_config
        # That executor refuses every worker class but vLLM's own.
        if parallel.worker_cls == "auto" and CHECKPOINT_EXECUTOR in str(
            parallel.distributed_executor_backend
        ):
            parallel.worker_cls = STOCK_WORKER
        if vllm_config.model_config is not None and parallel.decode_context_parallel_size > 1:
            cls._keep_the_packed_cache(vllm_config)
        super().check_and_update_config(vllm_config)
        if vllm_config.model_config is not None:
            refuse_unsupported_config(vllm_config, cls.hwplugin_backend)

    @classmethod
    def _keep_the_packed_cache(cls, vllm_config: "VllmConfig") -> None:
        """vLLM's sparse backend for sm120 always packs it, so DCP would otherwise gain no room."""
        from hwplugin.common.attn.selection import has_our_indexer

        cache = vllm_config.cache_config
        if (
            cache.cache_dtype in PACKED_ON_SM120
            and has_our_indexer(vllm_config.model_config)
            and cls.is_device_capability_family(120)
        ):
            logger.info_once("hwplugin uses the fp8_ds_mla cache, as vLLM does without -dcp.")
            cache.cache_dtype = "fp8_ds_mla"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "hwplugin.backends.cuda.communicator.CudaCommunicator"

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        # Late, because most of vLLM imports the platform.
        from hwplugin.backends.cuda.mla import choose_mla_backend

        ask_vllm = partial(
            super().get_attn_backend_cls,
            attn_selector_config=attn_selector_config,
            num_heads=num_heads,
        )
        if not attn_selector_config.use_mla:
            return ask_vllm(selected_backend)
        return choose_mla_backend(
            attn_selector_config, cls.get_device_capability(), selected_backend, ask_vllm
        )
