"""The platform of the Ascend backend. Importing this module needs torch_npu and CANN."""

from typing import TYPE_CHECKING, Any

import torch
import torch_npu
from vllm.logger import init_logger

from hwplugin import envs
from hwplugin.backends.ascend import allocator
from hwplugin.backends.ascend.chip import chip_in_use
from hwplugin.backends.ascend.operators import contracts
from hwplugin.errors import UnsupportedError
from hwplugin.hardware.ascend import RECORD
from hwplugin.portable.platform import PortablePlatform
from hwplugin.topology import support
from hwplugin.topology.support import USE_CUDA
from hwplugin.topology.usage import asks_for_graphs

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from hwplugin.portable.quantised.integers import Holding

logger = init_logger(f"vllm.{__name__}")


class AscendPlatform(PortablePlatform):
    """Most of vLLM imports the platform, so the methods here import vLLM's modules late."""

    hwplugin_backend = RECORD.name
    worker_class = "hwplugin.backends.ascend.worker.AscendWorker"
    has_fp8_caches = RECORD.has_fp8_caches

    device_name = "npu"
    device_type = RECORD.device_type
    dispatch_key = "PrivateUse1"
    dist_backend = RECORD.collectives
    device_control_env_var = envs.ASCEND_RT_VISIBLE_DEVICES.name
    ray_device_key = RECORD.vendor.resource
    ray_noset_device_env_vars = ("RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES",)

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        chip = chip_in_use()
        needs = {torch.bfloat16: support.BFLOAT16, torch.float16: support.FLOAT16}
        served = [dtype for dtype, feature in needs.items() if not feature.is_refused_by(chip)]
        # With no type for a model that overflows float16, vLLM would crash before we refuse it.
        return [*served, torch.float32] if support.WIDE_RANGE.is_refused_by(chip) else served

    @classmethod
    def import_ir_kernels(cls) -> None:
        from hwplugin.backends.ascend.fused import layers

        super().import_ir_kernels()
        layers.register_norms()

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> Any:
        from vllm.config.kernel import IrOpPriorityConfig

        from hwplugin.backends.ascend.fused.layers import PROVIDER

        fused = [PROVIDER, "native"]
        return IrOpPriorityConfig.with_default(["native"], rms_norm=fused, fused_add_rms_norm=fused)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return torch_npu.npu.get_device_name(device_id) if torch_npu.npu.is_initialized() else "npu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        # vLLM's front end asks in order to choose batch sizes, and has defaults for an error.
        # An answer would open the device there, after which no worker could be forked.
        if not torch_npu.npu.is_initialized():
            raise UnsupportedError("This process has not opened an NPU.", "Ask in a worker.")
        return torch_npu.npu.get_device_properties(device_id).total_memory

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        torch_npu.npu.empty_cache()
        return torch_npu.npu.memory_allocated(device)

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch_npu.npu.get_device_properties(device_id).cube_core_num

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch_npu.npu.set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch_npu.npu.manual_seed_all(seed)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        usual = "hwplugin.backends.ascend.communicator.AscendCommunicator"
        return chip_in_use().communicator or usual

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CUDAGraphMode

        is_declined = vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
        super().apply_config_platform_defaults(vllm_config)
        # A pooling model has no decode steps to capture.
        is_pooling = getattr(vllm_config.model_config, "runner_type", None) == "pooling"
        if asks_for_graphs(envs.ASCEND_GRAPHS) and not (is_declined or is_pooling):
            vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        cache = vllm_config.cache_config
        if not cache.user_specified_block_size and cache.block_size % contracts.BLOCK_SIZE:
            cache.block_size = contracts.BLOCK_SIZE

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from hwplugin.common.attn.selection import has_our_indexer

        super().check_and_update_config(vllm_config)
        allocator.prefer_expandable_segments()
        # Layers of different cache groups share memory, which takes a layout by page. Only a
        # model with linear layers cannot do without them.
        if not vllm_config.model_config or not vllm_config.model_config.is_hybrid:
            vllm_config.scheduler_config.disable_hybrid_kv_cache_manager = True
        if vllm_config.speculative_config and not has_our_indexer(vllm_config.model_config):
            logger.info_once(
                "hwplugin turns asynchronous scheduling off: dense attention takes its lengths "
                "from the host, which must first learn how many drafts were rejected."
            )
            vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.parallel_config.expert_placement_strategy != "linear":
            logger.info_once(
                "hwplugin places experts in order, whatever --expert-placement-strategy says: "
                "the routing operator takes a rank's experts as one range."
            )
            vllm_config.parallel_config.expert_placement_strategy = "linear"
        if torch_npu.npu.is_initialized():  # vLLM makes this check for CUDA alone
            envs.VLLM_WORKER_MULTIPROC_METHOD.set("spawn")

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """It is 128, or the multiple of that whose page also holds a linear layer's state."""
        if vllm_config.model_config and vllm_config.model_config.is_hybrid:
            super().update_block_size_for_backend(vllm_config)

    @classmethod
    def choose_cached_attention(cls, layer: "AttentionSelectorConfig") -> str:
        from hwplugin.backends.ascend.mla import choose_mla_backend
        from hwplugin.backends.ascend.patches import ASCEND_ATTENTION, INSTALLS
        from hwplugin.common.attn.selection import require

        if layer.use_mla:
            return choose_mla_backend(layer)
        name = chip_in_use().attention or ASCEND_ATTENTION.name
        [attention] = (one for one in INSTALLS.attention_backends if one.name == name)
        return require(attention, layer, "this is an NPU", USE_CUDA)

    @classmethod
    def get_integer_method(
        cls, layer: torch.nn.Module, stored: "Holding"
    ) -> "QuantizeMethodBase | None":
        from hwplugin.backends.ascend.fused.integers import method_for

        return method_for(layer, stored)

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from hwplugin.backends.ascend.mla import choose_prefill

        return choose_prefill(mla_selector_config.mla_dimensions)
