"""Turns the detection into the platform class that vLLM loads."""

import logging
from types import MappingProxyType

from hwplugin.detect import detect
from hwplugin.errors import HwpluginError, UnsupportedError
from hwplugin.hardware.catalogue import RECORDS

logger = logging.getLogger(f"vllm.{__name__}")

PLATFORM_CLASSES = MappingProxyType(
    {backend: record.platform_class for backend, record in RECORDS.items()}
)


def platform_class_path() -> str | None:
    """vLLM logs what an entry point raises and carries on without the plugin.

    So a refusal names a "platform" that raises when vLLM constructs it, where nothing catches it.
    """
    try:
        return choose_platform()
    except HwpluginError:
        return f"{__name__}.{raise_refusal.__name__}"


def raise_refusal() -> None:
    choose_platform()
    raise UnsupportedError("hwplugin's device detection gave two answers.", "Start again.")


def choose_platform() -> str | None:
    detection = detect()
    if detection.backend is None:
        logger.debug("hwplugin steps aside: %s.", detection.reason)
        return None
    return PLATFORM_CLASSES[detection.backend]
