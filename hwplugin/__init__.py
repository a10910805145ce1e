"""vLLM's entry points, and the planner's `check`, `plan`, `size` and `models`.

Importing this package loads neither torch nor vLLM.
"""

import sys
from typing import TYPE_CHECKING

from hwplugin.moved import OldPathImporter

if TYPE_CHECKING:
    from hwplugin.api.functions import check, models, plan, size

__all__ = ["activate", "check", "models", "plan", "register_platform", "size"]

sys.meta_path.append(OldPathImporter())


def __getattr__(name: str) -> object:
    """The planner is imported when it is asked for, since vLLM and the kernels do without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hwplugin.api import functions

    return getattr(functions, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def register_platform() -> str | None:
    """Name the platform class for this machine, or None to leave vLLM as it is."""
    from hwplugin.common.checks import last_words
    from hwplugin.startup import platform_class_path

    if path := platform_class_path():
        last_words.install()
    return path


def activate() -> None:
    """Run in every vLLM process, once the platform is known."""
    from vllm.platforms import current_platform

    from hwplugin.common.checks import last_words
    from hwplugin.patch import platform
    from hwplugin.patch.registry import apply_patches

    # Asked of the class, because the instance logs a warning for a missing name.
    if backend := getattr(type(current_platform), "hwplugin_backend", None):
        platform.activate(backend)
        if last_words.is_vllm_command():
            apply_patches(platform.COMMAND_PATCHES, backend)
    else:
        platform.stand_aside()
