"""Looks for NVIDIA GPUs, and for the software that they need."""

import ctypes
from pathlib import Path

import pynvml

from hwplugin.errors import InstallationError
from hwplugin.hardware.cuda import SIGNS
from hwplugin.hardware.software import USE_THE_CPU, build_tag, installed_version

CUDA_DRIVER_LIBRARY = "libcuda.so.1"
_NO_DRIVER_ERRORS = (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded)
# Jetson boards have CUDA but no NVML.
_JETSON_FILES = ("etc/nv_tegra_release", "sys/class/tegra-firmware")


def find_devices(root: Path) -> str | None:
    if any((root / name).exists() for name in _JETSON_FILES):
        return "this is a Jetson board"
    count = _count_nvidia_gpus(root)
    return f"the NVIDIA driver reports {count} GPU(s)" if count else None


def require_software(reason: str) -> None:
    try:
        ctypes.CDLL(CUDA_DRIVER_LIBRARY)
    except OSError as error:
        raise InstallationError(
            f"The CUDA backend was chosen ({reason}), but the driver does not load: {error}.",
            f"Install the NVIDIA driver, or put its folder on LD_LIBRARY_PATH. {USE_THE_CPU}",
        ) from None
    if "cpu" in build_tag("torch"):
        raise InstallationError(
            f"The CUDA backend was chosen ({reason}), but torch "
            f"{installed_version('torch')} was built without CUDA.",
            f"Install the CUDA build of torch. {USE_THE_CPU}",
        )


def _count_nvidia_gpus(root: Path) -> int:
    failure: pynvml.NVMLError | None = None
    try:
        pynvml.nvmlInit()
        try:
            if count := pynvml.nvmlDeviceGetCount():
                return count
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        failure = error

    sign = SIGNS.find(root)
    if sign is None and (failure is None or isinstance(failure, _NO_DRIVER_ERRORS)):
        return 0
    raise InstallationError(
        f"An NVIDIA GPU is present ({sign or 'its driver is loaded'}), but cannot be used: "
        f"{failure or 'the driver reports no device'}.",
        "Repair the driver until `nvidia-smi` lists the GPU; a container needs `--gpus all`. "
        + USE_THE_CPU,
    )
