"""vLLM's entry points. Importing this package loads neither torch nor vLLM."""

import sys

from hwplugin.moved import OldPathImporter

sys.meta_path.append(OldPathImporter())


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

    from hwplugin.patch import platform

    # Asked of the class, because the instance logs a warning for a missing name.
    if backend := getattr(type(current_platform), "hwplugin_backend", None):
        platform.activate(backend)
    else:
        platform.stand_aside()
