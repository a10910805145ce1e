"""What the vendors' probes share: the versions of installed packages."""

from importlib import metadata

USE_THE_CPU = "HWPLUGIN_BACKEND=host serves on the CPU instead, and off disables hwplugin."


def installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def build_tag(distribution: str) -> str:
    """The part of a version after the plus sign, such as rocm7.2."""
    return installed_version(distribution).partition("+")[2]
