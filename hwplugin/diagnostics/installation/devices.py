"""What `doctor` makes of the drivers' answers about their devices."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hwplugin import envs
from hwplugin.diagnostics.finding import Finding, Status
from hwplugin.hardware.records import Backend
from hwplugin.topology.machines.smi_tables import read_npus

BUSY_BELOW_FREE_SHARE = 0.9
CUDA_VERSION_MAJOR = 1000  # NVML gives 13.0 as 13000
LEAST_NPU_DRIVER_FOR_GRAPHS = (25, 5, 1)
_NPU_DRIVER = re.compile(r"Version:\s*([\w.]+)")


def check_nvidia_driver(driver: dict[str, Any], torch_cuda: str | None) -> Iterator[Finding]:
    if not driver:
        return
    major = (driver["cuda"] or 0) // CUDA_VERSION_MAJOR
    if major and torch_cuda and major < int(torch_cuda.partition(".")[0]):
        detail = f"Driver {driver['version']} has CUDA {major}, and torch needs {torch_cuda}."
        yield Finding("driver", Status.FAILED, detail, "Upgrade it, or install cuda-compat.")
    else:
        yield Finding("driver", Status.OK, f"NVIDIA {driver['version']}, for CUDA {major}")
    named = _named(envs.CUDA_VISIBLE_DEVICES)
    for index, (uuid, errors) in enumerate(zip(driver["uuids"], driver["ecc_errors"], strict=True)):
        if errors:
            is_used = not named or any(_names_gpu(word, index, uuid) for word in named)
            detail = f"GPU {index} has had {errors} uncorrected memory error(s)."
            yield _unhealthy(detail, is_used, "Reset it, or leave it out.")


def check_npu_driver(npu_smi_info: str) -> Iterator[Finding]:
    try:
        npus = read_npus(npu_smi_info.splitlines())
    except ValueError as error:
        detail = f"`npu-smi info` cannot be read: {error}."
        yield Finding("health", Status.WARNING, detail, "Run it, and look at each NPU's health.")
        return
    if not npus:
        remedy = "Put it on the PATH; a container must mount it."
        yield Finding("health", Status.WARNING, "`npu-smi info` lists no NPU.", remedy)
        return
    version = next(iter(_NPU_DRIVER.findall(npu_smi_info)), "of unknown version")
    healthy = sum(npu.health == "OK" for npu in npus)
    detail = f"Ascend {version}, with {healthy} of {len(npus)} NPU(s) healthy"
    numbers = tuple(map(int, re.findall(r"\d+", version.lower().partition("rc")[0])))
    if numbers and numbers < LEAST_NPU_DRIVER_FOR_GRAPHS:
        least = ".".join(map(str, LEAST_NPU_DRIVER_FOR_GRAPHS))
        detail += f". Before {least}, it may run short of streams while graphs are captured."
        yield Finding("driver", Status.WARNING, detail, "Upgrade it, or lower --max-num-seqs.")
    else:
        yield Finding("driver", Status.OK, detail)
    named = _named(envs.ASCEND_RT_VISIBLE_DEVICES)
    for runtime_id, npu in enumerate(npus):
        if npu.health != "OK":
            remedy = f"See `npu-smi info -t health -i {npu.card}`, or leave it out."
            is_used = not named or str(runtime_id) in named
            yield _unhealthy(f"NPU {npu.device} reports {npu.health}.", is_used, remedy)


def check_visible_ids(
    uuids: list[str | None], opened: list[Any] | None, backend: str | None
) -> Iterator[Finding]:
    """Both runtimes drop a wrong id, and all that follow it, without a word."""
    named = [] if backend == Backend.ASCEND else _named(envs.CUDA_VISIBLE_DEVICES)
    for word in [] if named == ["-1"] else named:
        exists = any(_names_gpu(word, *gpu) for gpu in enumerate(uuids))
        if not (exists or word.startswith("MIG-")):
            yield _no_such_device(envs.CUDA_VISIBLE_DEVICES.name, word, f"{len(uuids)} GPU(s)")
    named = [] if backend == Backend.CUDA else _named(envs.ASCEND_RT_VISIBLE_DEVICES)
    if backend == Backend.ASCEND and opened is not None:
        found, missing = len(opened), named[len(opened) :]
    else:
        found = len(list(Path("/dev").glob("davinci[0-9]*")))
        missing = [word for word in named if not word.isdecimal() or int(word) >= found]
    for word in missing[:1]:
        yield _no_such_device(envs.ASCEND_RT_VISIBLE_DEVICES.name, word, f"{found} usable NPU(s)")


def check_devices(devices: list[dict[str, Any]], backend: str | None) -> Iterator[Finding]:
    if backend in (Backend.CUDA, Backend.ASCEND) and not devices:
        remedy = "Check the driver, and the variable that makes devices visible."
        yield Finding("devices", Status.FAILED, "torch sees no device.", remedy)
    for index, device in enumerate(devices):
        name = f"device {index}"
        if "fault" in device:
            remedy = "Stop what uses it, reset it, or leave it out."
            if backend == Backend.ASCEND:
                remedy += " If every NPU fails, install the chip's operator package."
            yield Finding(name, Status.FAILED, device["fault"], remedy)
            continue
        detail = f"{device['name']}, with {device['free']:.1f} of {device['total']:.1f} GiB free."
        if device["free"] < BUSY_BELOW_FREE_SHARE * device["total"]:
            remedy = "Stop what uses it, or lower --gpu-memory-utilization."
            yield Finding(name, Status.WARNING, detail, remedy)
        else:
            yield Finding(name, Status.OK, detail)


def _named(variable: envs.EnvVariable[str]) -> list[str]:
    return [word.strip() for word in variable.get().split(",") if variable.get()]


def _names_gpu(word: str, index: int, uuid: str | None) -> bool:
    if word.isdecimal():
        return int(word) == index
    return word.startswith("GPU-") and (uuid or "").startswith(word)


def _unhealthy(detail: str, is_used: bool, remedy: str) -> Finding:
    if is_used:
        return Finding("health", Status.FAILED, detail, remedy)
    return Finding("health", Status.WARNING, detail, "It is not visible here. Keep it so.")


def _no_such_device(variable: str, word: str, present: str) -> Finding:
    detail = f"{variable} names device {word!r}, which does not exist: there are {present}."
    return Finding(
        "visible devices", Status.FAILED, detail, "Correct it, or unset it. Ids start at 0."
    )
