"""Helpers with which a platform chooses an attention backend and says why."""

from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from hwplugin.errors import UnsupportedError
from hwplugin.patch.platform import TORCH_MLA, TORCH_SPARSE_MLA, TRITON_MLA, TRITON_SPARSE_MLA
from hwplugin.patch.registry import Registration
from hwplugin.topology import support

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger(f"vllm.{__name__}")


def objections(attention: Registration, layer: "AttentionSelectorConfig") -> str:
    """Why this attention backend cannot serve the layer. Empty if it can."""
    reasons = resolve_obj_by_qualname(attention.path).validate_configuration(
        device_capability=current_platform.get_device_capability(), **layer._asdict()
    )
    return "; ".join(reasons)


def require(
    attention: Registration, layer: "AttentionSelectorConfig", reason: str, remedy: str
) -> str:
    """The backend's class path, or an error if it cannot serve the layer."""
    if found := objections(attention, layer):
        raise UnsupportedError(
            f"{attention.name} was chosen ({reason}), but cannot serve a layer with head size "
            f"{layer.head_size}, {layer.dtype} and cache type {layer.kv_cache_dtype}: {found}.",
            remedy,
        )
    return announce(attention.path, reason)


def announce(class_path: str, reason: str) -> str:
    name = resolve_obj_by_qualname(class_path).get_name()
    logger.info_once("hwplugin uses %s for attention: %s.", name, reason)
    return class_path


def backend_for(
    config: "VllmConfig",
    is_sparse: bool,
    model: "ModelConfig | None" = None,
    parallel: "ParallelConfig | None" = None,
) -> Any:
    """The class that a model's MLA layers get, by default for the config's own model."""
    # Late, because most of vLLM imports the platform.
    from vllm.model_executor.layers.attention.mla_attention import get_mla_dims
    from vllm.v1.attention.selector import get_attn_backend

    model, parallel = model or config.model_config, parallel or config.parallel_config
    dims = get_mla_dims(model)
    return get_attn_backend(
        dims.kv_lora_rank + dims.qk_rope_head_dim,
        model.dtype,
        config.cache_config.cache_dtype,
        use_mla=True,
        use_sparse=is_sparse,
        num_heads=model.get_num_attention_heads(parallel),
    )


def own_mla(layer: "AttentionSelectorConfig", kernels: str) -> Registration:
    """`kernels` is triton or torch."""
    if layer.use_sparse:
        return TRITON_SPARSE_MLA if kernels == "triton" else TORCH_SPARSE_MLA
    return TRITON_MLA if kernels == "triton" else TORCH_MLA


def has_our_indexer(model: "ModelConfig") -> bool:
    is_sparse = hasattr(model.hf_text_config, "index_topk")
    return is_sparse and not support.SPARSE_ARCHITECTURES.isdisjoint(model.architectures)
