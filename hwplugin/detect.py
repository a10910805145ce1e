"""Which backend serves this machine, and why. Loads neither torch nor vLLM."""

import contextlib
import sys
from dataclasses import dataclass
from importlib import import_module, metadata, util
from pathlib import Path
from typing import cast

from hwplugin import envs, moved
from hwplugin.errors import InstallationError, UnsupportedError
from hwplugin.hardware.catalogue import FALLBACK, RECORDS
from hwplugin.hardware.records import Backend, Probe
from hwplugin.hardware.software import build_tag, installed_version

SUPPORTED_VLLM = "0.35.0"
_BUT_ON_ASCEND = "(on Ascend, follow hwplugin's docs/install.md)"  # the wheel would break torch_npu
REINSTALL = f"Reinstall vllm=={SUPPORTED_VLLM} with the torch that it pins {_BUT_ON_ASCEND}."
FILESYSTEM_ROOT = Path("/")

__getattr__ = moved.old_names(__name__)


@dataclass(frozen=True)
class Detection:
    backend: Backend | None  # None leaves vLLM as it is
    reason: str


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
    require_supported_vllm()

    if requested == envs.AUTO:
        detection = _detect_hardware(root)
    else:
        detection = Detection(Backend(requested), f"HWPLUGIN_BACKEND={requested}")
    if detection.backend and (probe := _probe_of(detection.backend)):
        probe.require_software(detection.reason)
    return detection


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
            if target in build_tag(distribution):
                return f"{distribution} {installed_version(distribution)} is a {target} build"
    if installed_version("vllm-tpu") or util.find_spec("libtpu"):
        return "this is a tpu installation of vLLM"
    return None


def require_supported_vllm() -> None:
    found = installed_version("vllm")
    if found.partition("+")[0] != SUPPORTED_VLLM:
        raise InstallationError(
            f"hwplugin needs vLLM {SUPPORTED_VLLM}, and found {found or 'none'}.",
            f"Run `pip install vllm=={SUPPORTED_VLLM}` {_BUT_ON_ASCEND}, "
            "or set HWPLUGIN_BACKEND=off.",
        )


def _probe_of(backend: Backend) -> Probe | None:
    path = RECORDS[backend].probe
    return cast(Probe, import_module(path)) if path else None


def _detect_hardware(root: Path) -> Detection:
    for backend in RECORDS:
        probe = _probe_of(backend)
        if probe and (reason := probe.find_devices(root)):
            return Detection(backend, reason)
    if rival := _active_rival_plugin():
        return Detection(None, f"the platform plugin {rival} claims this machine")
    return Detection(FALLBACK.name, "no NVIDIA GPU or Ascend NPU is present")


def rival_plugins() -> list[metadata.EntryPoint]:
    """The other platform plugins that vLLM would load."""
    allowed = envs.VLLM_PLUGINS.get()
    return [
        plugin
        for plugin in metadata.entry_points(group="vllm.platform_plugins")
        if plugin.module != __package__ and (not allowed or plugin.name in allowed.split(","))
    ]


def _active_rival_plugin() -> str | None:
    """vLLM allows one platform plugin, and another may know a device that we do not."""
    for plugin in rival_plugins():
        # vLLM calls it too, and logs whatever it raises.
        with contextlib.suppress(Exception):
            if plugin.load()():
                return plugin.name
    return None
