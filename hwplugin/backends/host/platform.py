"""The platform of the host backend."""

from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.logger import init_logger

from hwplugin import envs
from hwplugin.hardware.host import RECORD
from hwplugin.portable.platform import PortablePlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger(f"vllm.{__name__}")

# vLLM's spelling of "the longest context that the cache holds".
FIT_CONTEXT_TO_CACHE = -1


class HostPlatform(PortablePlatform):
    """Most of vLLM imports the platform, so the methods here import vLLM's modules late."""

    hwplugin_backend = RECORD.name
    worker_class = "hwplugin.backends.host.worker.HostWorker"

    device_name = "cpu"  # vLLM makes a torch device from this name
    device_type = RECORD.device_type
    dispatch_key = "CPU"
    dist_backend = RECORD.collectives
    # vLLM can place a Ray worker only on an accelerator, so `ray start --num-gpus` counts workers.
    ray_device_key = RECORD.vendor.resource
    ray_noset_device_env_vars = ("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",)

    def __init__(self) -> None:
        # Triton reads this when it is imported, which vLLM does just after it builds the platform.
        if envs.MLA_BACKEND.get() == "triton":
            envs.TRITON_INTERPRET.set("1")

    @classmethod
    def import_ir_kernels(cls) -> None:
        from hwplugin.backends.host import norm

        super().import_ir_kernels()
        norm.register()

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> Any:
        from vllm.config.kernel import IrOpPriorityConfig

        from hwplugin.backends.host import norm

        return IrOpPriorityConfig.with_default(["native"], rms_norm=[norm.PROVIDER, "native"])

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "host"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has already seeded the CPU's generator."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NIXL's worker asks, and would confine the whole process to one core of each node."""
        return []

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def check_and_update_eplb_config(cls, parallel_config: Any) -> None:
        eplb = parallel_config.eplb_config
        if eplb.use_async:
            logger.info_once("hwplugin moves experts between steps: host has no streams for EPLB.")
            eplb.use_async = False
        super().check_and_update_eplb_config(parallel_config)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "hwplugin.backends.host.communicator.HostCommunicator"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from hwplugin.backends.host.resources import refuse_cache_beyond_memory

        super().check_and_update_config(vllm_config)
        refuse_cache_beyond_memory(vllm_config)
        model = vllm_config.model_config
        # Many models declare a context that the modest default cache could not hold.
        if model is not None and model.original_max_model_len is None:
            model.original_max_model_len = FIT_CONTEXT_TO_CACHE

    @classmethod
    def choose_cached_attention(cls, layer: "AttentionSelectorConfig") -> str:
        from hwplugin.backends.host.attention import choose_attention_backend
        from hwplugin.backends.host.mla import choose_mla_backend

        choose = choose_mla_backend if layer.use_mla else choose_attention_backend
        return choose(layer)

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from hwplugin.portable.attn.mla_prefill import TorchMLAPrefill

        return TorchMLAPrefill
