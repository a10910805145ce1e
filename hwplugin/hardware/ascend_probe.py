"""Looks for Ascend NPUs, and for the software that they need."""

import ctypes
import re
import runpy
import sys
from importlib import metadata
from pathlib import Path

from hwplugin import envs
from hwplugin.errors import InstallationError
from hwplugin.hardware.ascend import SIGNS
from hwplugin.hardware.software import USE_THE_CPU, installed_version

CANN_LIBRARY = "libascendcl.so"


def find_devices(root: Path) -> str | None:
    sign = SIGNS.find(root)
    return sign and f"an Ascend NPU is present ({sign})"


def require_software(reason: str) -> None:
    """All before torch_npu is imported, which would fail obscurely or abort the process."""
    if fault := _find_ascend_fault():
        cause, remedy = fault
        raise InstallationError(
            f"The Ascend backend was chosen ({reason}), but {cause}.", f"{remedy} {USE_THE_CPU}"
        )


def _find_ascend_fault() -> tuple[str, str] | None:
    allowed = envs.VLLM_PLUGINS.get()
    if installed_version("vllm-ascend") and (not allowed or "ascend" in allowed.split(",")):
        return (
            "vllm-ascend is installed too, and both would claim the NPUs",
            "Run `pip uninstall vllm-ascend`, or set VLLM_PLUGINS=hwplugin.",
        )
    if not installed_version("torch-npu"):
        return "torch-npu is not installed", "Follow the recipe in hwplugin's docs/install.md."
    if cuda := _torch_cuda_version():
        return (
            f"torch was built for CUDA {cuda}, beside which torch_npu aborts the process",
            "Install the CPU build of the same torch.",
        )
    if fault := find_cann_fault():
        return fault
    visible = envs.ASCEND_RT_VISIBLE_DEVICES.get()
    if visible and not _are_ascending_ids(visible):
        return (
            f"CANN would silently drop devices from ASCEND_RT_VISIBLE_DEVICES={visible!r}",
            "Give ascending ids with commas between them, and no spaces.",
        )
    return None


def find_cann_fault() -> tuple[str, str] | None:
    source = "Run `source set_env.sh` from the CANN toolkit's folder, under /usr/local/Ascend."
    if not envs.ASCEND_HOME_PATH.get():
        return "CANN's environment is missing (ASCEND_HOME_PATH is unset)", source
    try:
        ctypes.CDLL(CANN_LIBRARY)
    except OSError as error:
        return f"CANN does not load: {error}", source
    return None


def _are_ascending_ids(text: str) -> bool:
    if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", text):
        return False
    ids = [int(number) for number in text.split(",")]
    return ids == sorted(set(ids))


def _torch_cuda_version() -> str | None:
    """PyPI's CUDA build has no tag in its version, so this reads what torch says of itself."""
    if loaded := sys.modules.get("torch.version"):
        return loaded.cuda
    path = metadata.distribution("torch").locate_file("torch/version.py")
    return runpy.run_path(str(path))["cuda"]
