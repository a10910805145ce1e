"""Which backend serves this machine, and why. Loads neither torch nor vLLM."""

import contextlib
import ctypes
import sys
from dataclasses import dataclass
from enum import StrEnum
from importlib import metadata, util
from pathlib import Path

import pynvml

from hwplugin import envs
from hwplugin.errors import InstallationError, UnsupportedError

SUPPORTED_VLLM = "0.35.0"
CUDA_DRIVER_LIBRARY = "libcuda.so.1"
FILESYSTEM_ROOT = Path("/")
_USE_THE_CPU = "HWPLUGIN_BACKEND=host serves on the CPU instead, and off disables hwplugin."
_NO_DRIVER_ERRORS = (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded)
# Jetson boards have CUDA but no NVML.
_JETSON_FILES = ("etc/nv_tegra_release", "sys/class/tegra-firmware")


class Backend(StrEnum):
    CUDA = "cuda"
    ASCEND = "ascend"
    HOST = "host"


@dataclass(frozen=True)
class Detection:
    backend: Backend | None  # None leaves vLLM as it is
    reason: str


@dataclass(frozen=True)
class _Hardware:
    """How a kind of device shows itself, whatever the state of its software."""

    device_files: str
    pci_vendor: str
    pci_class_prefix: str

    def find(self, root: Path) -> str | None:
        if device_file := min(root.glob(self.device_files), default=None):
            return f"/{device_file.relative_to(root)}"
        for device in sorted(root.glob("sys/bus/pci/devices/*")):
            vendor, pci_class = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.strip() == self.pci_vendor and pci_class.startswith(self.pci_class_prefix):
                return f"PCI device {device.name}"
        return None


_NVIDIA_GPU = _Hardware("dev/nvidia[0-9]*", pci_vendor="0x10de", pci_class_prefix="0x03")
_ASCEND_NPU = _Hardware("dev/davinci[0-9]*", pci_vendor="0x19e5", pci_class_prefix="0x12")


def detect(root: Path = FILESYSTEM_ROOT) -> Detection:
    """Choose the backend, or raise where the settings or the installation rule it out."""
    requested = envs.BACKEND.get()
    if requested == "off":
        return Detection(None, "HWPLUGIN_BACKEND=off")
    if other_platform := _other_vllm_platform():
        if requested == envs.AUTO:
            return Detection(None, other_platform)
        raise UnsupportedError(
            f"HWPLUGIN_BACKEND={requested} cannot be used: {other_platform}.",
            f"Unset HWPLUGIN_BACKEND, or use the stock vllm=={SUPPORTED_VLLM} wheel on Linux.",
        )
    envs.validate()
    _require_supported_vllm()

    if requested == envs.AUTO:
        detection = _detect_hardware(root)
    else:
        detection = Detection(Backend(requested), f"HWPLUGIN_BACKEND={requested}")
    if detection.backend is Backend.CUDA:
        _require_cuda_stack(detection.reason)
    return detection


def _installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def _build_tag(distribution: str) -> str:
    """The part of a version after the plus sign, such as rocm7.2."""
    return _installed_version(distribution).partition("+")[2]


def _other_vllm_platform() -> str | None:
    """Why one of vLLM's own non-CUDA platforms should run, if one should."""
    if sys.platform != "linux":
        return f"this system is {sys.platform}, not Linux"
    if envs.VLLM_TARGET_DEVICE.get() == "cpu":
        return "VLLM_TARGET_DEVICE=cpu selects vLLM's own CPU platform"
    # A vLLM built from source may carry no tag, but its torch does.
    builds = {"vllm": ("rocm", "xpu", "tpu", "cpu"), "torch": ("rocm", "xpu")}
    for distribution, targets in builds.items():
        for target in targets:
            if target in _build_tag(distribution):
                return f"{distribution} {_installed_version(distribution)} is a {target} build"
    if _installed_version("vllm-tpu") or util.find_spec("libtpu"):
        return "this is a tpu installation of vLLM"
    return None


def _require_supported_vllm() -> None:
    found = _installed_version("vllm")
    if found.partition("+")[0] != SUPPORTED_VLLM:
        raise InstallationError(
            f"hwplugin needs vLLM {SUPPORTED_VLLM}, and found {found or 'none'}.",
            f"Run `pip install vllm=={SUPPORTED_VLLM}`, or set HWPLUGIN_BACKEND=off.",
        )


def _detect_hardware(root: Path) -> Detection:
    if any((root / name).exists() for name in _JETSON_FILES):
        return Detection(Backend.CUDA, "this is a Jetson board")
    if count := _count_nvidia_gpus(root):
        return Detection(Backend.CUDA, f"the NVIDIA driver reports {count} GPU(s)")
    if rival := _active_rival_plugin():
        return Detection(None, f"the platform plugin {rival} claims this machine")
    if sign := _ASCEND_NPU.find(root):
        return Detection(Backend.ASCEND, f"an Ascend NPU is present ({sign})")
    return Detection(Backend.HOST, "no NVIDIA GPU or Ascend NPU is present")


def _active_rival_plugin() -> str | None:
    """vLLM allows one platform plugin, and another may know a device that we do not."""
    allowed = envs.VLLM_PLUGINS.get()
    for plugin in metadata.entry_points(group="vllm.platform_plugins"):
        if plugin.module != __package__ and (not allowed or plugin.name in allowed.split(",")):
            # vLLM calls it too, and logs whatever it raises.
            with contextlib.suppress(Exception):
                if plugin.load()():
                    return plugin.name
    return None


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

    sign = _NVIDIA_GPU.find(root)
    if sign is None and (failure is None or isinstance(failure, _NO_DRIVER_ERRORS)):
        return 0
    raise InstallationError(
        f"An NVIDIA GPU is present ({sign or 'its driver is loaded'}), but cannot be used: "
        f"{failure or 'the driver reports no device'}.",
        "Repair the driver until `nvidia-smi` lists the GPU; a container needs `--gpus all`. "
        + _USE_THE_CPU,
    )


def _require_cuda_stack(reason: str) -> None:
    try:
        ctypes.CDLL(CUDA_DRIVER_LIBRARY)
    except OSError as error:
        raise InstallationError(
            f"The CUDA backend was chosen ({reason}), but the driver does not load: {error}.",
            f"Install the NVIDIA driver, or put its folder on LD_LIBRARY_PATH. {_USE_THE_CPU}",
        ) from None
    if "cpu" in _build_tag("torch"):
        raise InstallationError(
            f"The CUDA backend was chosen ({reason}), but torch "
            f"{_installed_version('torch')} was built without CUDA.",
            f"Install the CUDA build of torch. {_USE_THE_CPU}",
        )
