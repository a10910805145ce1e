"""Helpers with which a platform chooses an attention backend and says why."""

from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from hwplugin.errors import UnsupportedError
from hwplugin.patch.registry import Registration

if TYPE_CHECKING:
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
