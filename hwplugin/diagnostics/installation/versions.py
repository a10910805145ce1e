"""Whether the installed packages, driver and toolkit go together. It imports none of them."""

import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from hwplugin import envs
from hwplugin.detect import require_supported_vllm
from hwplugin.diagnostics.finding import Finding, Status
from hwplugin.errors import InstallationError
from hwplugin.hardware.ascend_probe import find_cann_fault
from hwplugin.hardware.software import installed_version

OLDEST_CANN = Version("9.1.0")
# Where releases of the toolkit have kept their version.
CANN_VERSION_FILES = ("*/ascend_toolkit_install.info", "compiler/version.info", "opp/version.info")
_CANN_VERSION = re.compile(r"^version=(\d+\.\d+(?:\.\d+)?)", re.IGNORECASE | re.MULTILINE)


def check_versions() -> Iterator[Finding]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Finding("hwplugin", Status.OK, f"{installed_version('hwplugin')}, on {system}")
    try:
        require_supported_vllm()
        yield Finding("vllm", Status.OK, installed_version("vllm"))
    except InstallationError as error:
        yield Finding("vllm", Status.FAILED, error.cause, error.remedy)
    yield _as_required("torch", by="vllm")
    if installed_version("triton"):
        yield _as_required("triton", by="torch")
    if installed_version("torch-npu"):
        yield _torch_npu()
        yield _cann()


def _as_required(name: str, by: str) -> Finding:
    found = installed_version(name)
    for wanted in map(Requirement, (installed_version(by) and metadata.requires(by)) or ()):
        applies = wanted.name == name and (not wanted.marker or wanted.marker.evaluate())
        if applies and not (found and wanted.specifier.contains(found, prereleases=True)):
            detail = f"{by} needs {name}{wanted.specifier}, and found {found or 'none'}."
            return Finding(
                name, Status.FAILED, detail, f"Run `pip install '{name}{wanted.specifier}'`."
            )
    if not found:
        return Finding(name, Status.FAILED, "It is not installed.", "Reinstall vLLM.")
    return Finding(name, Status.OK, found)


def _torch_npu() -> Finding:
    npu, torch = installed_version("torch-npu"), installed_version("torch").partition("+")[0]
    if npu.split(".")[:2] == torch.split(".")[:2]:
        return Finding("torch-npu", Status.OK, npu)
    detail = f"torch-npu {npu} was not built for torch {torch}."
    return Finding("torch-npu", Status.FAILED, detail, f"Run `pip install torch-npu=={torch}`.")


def _cann() -> Finding:
    if fault := find_cann_fault():
        cause, remedy = fault
        detail = f"torch-npu is installed, but {cause}. Importing torch then fails."
        return Finding("CANN", Status.FAILED, detail, f"{remedy} With no NPU, uninstall torch-npu.")
    home = Path(envs.ASCEND_HOME_PATH.get())
    files = (file for pattern in CANN_VERSION_FILES for file in home.glob(pattern))
    matches = (_CANN_VERSION.search(file.read_text(errors="replace")) for file in files)
    version = next((match[1] for match in matches if match), None)
    remedy = f"Use CANN {OLDEST_CANN} or newer."
    if version is None:
        return Finding("CANN", Status.WARNING, "It loads, but its version is unknown.", remedy)
    if Version(version) < OLDEST_CANN:
        return Finding("CANN", Status.FAILED, f"{version} is too old.", remedy)
    return Finding("CANN", Status.OK, version)
