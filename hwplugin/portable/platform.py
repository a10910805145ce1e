"""What the platforms without vLLM's kernels and compiler have in common."""

from typing import TYPE_CHECKING, Any

from vllm.platforms.interface import Platform, PlatformEnum

from hwplugin.common.platform import PluginPlatform
from hwplugin.patch.platform import TORCH_ENCODER
from hwplugin.topology.support import USE_CUDA

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.config import ParallelConfig, VllmConfig
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from hwplugin.portable.quantised.integers import Holding


class PortablePlatform(PluginPlatform, Platform):
    """Most of vLLM imports the platform, so the methods here import vLLM's modules late."""

    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"

    def is_sleep_mode_available(self) -> bool:
        """So that the refusal is the capability table's, which has a remedy."""
        return True

    @classmethod
    def check_and_update_eplb_config(cls, parallel_config: "ParallelConfig") -> None:
        """vLLM would move experts over NIXL wherever that is installed."""
        eplb = parallel_config.eplb_config
        eplb.communicator = eplb.communicator or "torch_gloo"
        super().check_and_update_eplb_config(parallel_config)

    @classmethod
    def supports_eplb(cls) -> bool:
        """Likewise."""
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled operators are all for CUDA."""

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        from hwplugin.portable.quantised import converted_config, modelslim_config

        if vllm_config.model_config is not None:
            modelslim_config.adopt_checkpoint(vllm_config)
            converted_config.adopt_checkpoint(vllm_config)
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.kernel_config.enable_jit_warmup = False  # it compiles vLLM's Triton kernels

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from hwplugin.common.checks.usage import refuse_unsupported_config

        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.disable_custom_all_reduce = True
        if vllm_config.model_config is not None:
            refuse_unsupported_config(vllm_config, cls.hwplugin_backend)
            _name_layers_that_share_an_indexer(vllm_config.model_config.hf_text_config)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: object,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from vllm.v1.attention.backend import AttentionType

        from hwplugin.common.attn.selection import require

        if attn_selector_config.attn_type == AttentionType.ENCODER_ONLY:
            return require(TORCH_ENCODER, attn_selector_config, "this is an encoder", USE_CUDA)
        return cls.choose_cached_attention(attn_selector_config)

    @classmethod
    def choose_cached_attention(cls, layer: "AttentionSelectorConfig") -> str:
        """The class path of the attention backend for a decoder's layer."""
        raise NotImplementedError

    @classmethod
    def get_integer_method(cls, layer: "Module", stored: "Holding") -> "QuantizeMethodBase | None":
        """What computes the layer on integer weights, which it holds as its `holding` says.

        With None, they are decoded as they load.
        """
        return None

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "hwplugin.portable.lora.TorchLoRA"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from hwplugin.portable.limits import refuse_bad_transfer, refuse_unsupported_request

        super().validate_request(processed_inputs, params)
        refuse_unsupported_request(processed_inputs, cls.hwplugin_backend)
        refuse_bad_transfer(processed_inputs, params)

    @classmethod
    def get_nixl_supported_devices(cls) -> dict[str, tuple[str, ...]]:
        return {cls.device_type: ("cpu",)}


def _name_layers_that_share_an_indexer(config: Any) -> None:
    """Off CUDA, vLLM's layers read this pattern, and not the list that transformers saves."""
    if types := getattr(config, "indexer_types", None):
        config.index_topk_pattern = "".join("S" if kind == "shared" else "F" for kind in types)
