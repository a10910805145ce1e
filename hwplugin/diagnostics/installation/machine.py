"""What `doctor` reads of the machine itself: compilers, limits, interfaces and settings."""

import re
import resource
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import psutil
from packaging.version import Version

from hwplugin import envs
from hwplugin.diagnostics.finding import Finding, Status
from hwplugin.errors import BadInputError
from hwplugin.hardware.catalogue import record_of
from hwplugin.launch.network import is_own
from hwplugin.topology.machines.devices import GIB

SHARED_MEMORY = Path("/dev/shm")
LEAST_SHARED_GIB = 1  # vLLM's queues and NCCL's buffers, for a few ranks
DEFAULT_NVCC = "/usr/local/cuda/bin/nvcc"
OLDEST_NVCC = Version("12.9")
LEAST_OPEN_FILES = 8192  # each request is a socket


def check_compilers(backend: str | None) -> Iterator[Finding]:
    missing = [name for name in ("gcc", "g++") if not shutil.which(name)]
    compiles_triton = backend is not None and record_of(backend).has_vllms_kernels
    if compiles_triton and not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python's headers")
    if not missing:
        yield Finding("compilers", Status.OK, "gcc and g++")
        return
    remedy = "Install them; on Debian, build-essential and python3-dev."
    needed_by_triton = compiles_triton and missing != ["g++"]
    effect = (
        "Triton cannot launch a kernel" if needed_by_triton else "our C kernels cannot be built"
    )
    status = Status.FAILED if needed_by_triton else Status.WARNING
    yield Finding("compilers", status, f"Without {' and '.join(missing)}, {effect}.", remedy)


def find_nvcc() -> str:
    """Where DeepGEMM and FlashInfer look. pip's nvcc, which comes with vLLM, is not there."""
    if home := envs.CUDA_HOME.get():
        return f"{home}/bin/nvcc"
    return shutil.which("nvcc") or DEFAULT_NVCC


def check_nvcc(its_version: str) -> Finding:
    release = re.search(r"release (\d+\.\d+)", its_version)
    if release and Version(release[1]) >= OLDEST_NVCC:
        return Finding("nvcc", Status.OK, release[1])
    detail = (
        f"vLLM needs {OLDEST_NVCC} or newer to build DeepGEMM's and FlashInfer's kernels, and "
        f"finds {release[1] if release else 'none'}. Its own sparse MLA cannot start without."
    )
    return Finding("nvcc", Status.WARNING, detail, "Install the CUDA toolkit, and set CUDA_HOME.")


def check_limits() -> Iterator[Finding]:
    free = shutil.disk_usage(SHARED_MEMORY).free / GIB if SHARED_MEMORY.is_dir() else 0
    remedy = f"Several ranks need {LEAST_SHARED_GIB} GiB. Give a container --shm-size 16g."
    yield _at_least("shared memory", free, LEAST_SHARED_GIB, f"{free:.2f} GiB is free.", remedy)
    # vLLM raises the soft limit itself.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    remedy = "Raise `ulimit -Hn`, or give a container --ulimit nofile=65535."
    yield _at_least("open files", files, LEAST_OPEN_FILES, f"The limit is {files}.", remedy)


def _at_least(name: str, found: float, least: float, detail: str, remedy: str) -> Finding:
    if found >= least:
        return Finding(name, Status.OK, detail)
    return Finding(name, Status.WARNING, detail, remedy)


def check_network() -> Iterator[Finding]:
    up = sorted(name for name, state in psutil.net_if_stats().items() if state.isup)
    yield Finding("network", Status.OK, f"These interfaces are up: {', '.join(up) or 'none'}.")
    remedy = "Name one that is up, or unset it."
    for name in filter(None, envs.GLOO_SOCKET_IFNAME.get().split(",")):
        if name not in up:
            yield Finding("network", Status.FAILED, f"GLOO_SOCKET_IFNAME names {name}.", remedy)
    for variable in (envs.NCCL_SOCKET_IFNAME, envs.HCCL_SOCKET_IFNAME):
        # These take prefixes. A leading ^ excludes them, and = asks for whole names.
        prefixes = tuple(variable.get().removeprefix("=").split(","))
        if not variable.get().startswith("^") and not any(n.startswith(prefixes) for n in up):
            yield Finding("network", Status.FAILED, f"{variable.name} is {variable.text}.", remedy)
    if (address := envs.VLLM_HOST_IP.get()) and not is_own(address):
        detail = f"VLLM_HOST_IP is {address}, which no interface here has."
        yield Finding("network", Status.WARNING, detail, "Set it to this node's own address.")


def check_settings() -> Iterator[Finding]:
    given = [variable for variable in envs.env_variables.values() if variable.text]
    shown = [f"{one.name}={envs.MASK if one.sensitive else one.text}" for one in given]
    yield Finding("settings", Status.OK, " ".join(shown) or "None is set.")
    for variable in given:
        try:
            variable.get()
        except BadInputError as error:
            yield Finding("settings", Status.FAILED, error.cause, error.remedy)
    for warning in envs.unknown_name_warnings():
        yield Finding("settings", Status.WARNING, warning, "Correct it, or unset it.")
