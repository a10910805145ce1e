"""What `doctor` asks in processes of their own, since each loads code that may abort or hang."""

import contextlib
import os
import pkgutil
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import pynvml

from hwplugin.detect import detect
from hwplugin.errors import HwpluginError
from hwplugin.hardware.catalogue import record_of
from hwplugin.patch.registry import Phase
from hwplugin.topology.machines.devices import GIB


def backend() -> tuple[str | None, str]:
    detection = detect()
    return detection.backend, detection.reason


def torch_devices(backend: str | None) -> dict[str, Any]:
    """Imports what the backend does, and adds on each visible device."""
    import torch

    devices = []
    if backend and not (record := record_of(backend)).is_cpu:
        if record.torch_extension:
            import_module(record.torch_extension)
        count = torch.get_device_module(record.device_type).device_count()
        devices = [_try_device(f"{record.device_type}:{index}") for index in range(count)]
    return {"cuda": torch.version.cuda, "devices": devices}


def _try_device(name: str) -> dict[str, Any]:
    import torch

    device = torch.device(name)
    module = torch.get_device_module(device)
    try:
        if (total := torch.ones(2, device=device).sum().item()) != 2:
            return {"fault": f"It adds 1 and 1 to {total}."}
        free, size = module.mem_get_info(device.index)
    except RuntimeError as error:
        return {"fault": f"It cannot be used: {str(error).strip().partition(os.linesep)[0]}"}
    return {"name": module.get_device_name(device.index), "free": free / GIB, "total": size / GIB}


def nvidia_driver() -> dict[str, Any]:
    """Empty where there is none. `backend` reports one that is broken."""
    try:
        pynvml.nvmlInit()
        handles = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
    except pynvml.NVMLError:
        return {}

    def ask(question: Any, *arguments: Any) -> Any:
        with contextlib.suppress(pynvml.NVMLError):  # not every card answers every question
            return question(*arguments)

    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    return {
        "version": ask(pynvml.nvmlSystemGetDriverVersion),
        "cuda": ask(pynvml.nvmlSystemGetCudaDriverVersion),
        "uuids": [ask(pynvml.nvmlDeviceGetUUID, gpu) for gpu in handles],
        "ecc_errors": [ask(pynvml.nvmlDeviceGetTotalEccErrors, g, *uncorrected) for g in handles],
    }


def claims_this_machine(name: str) -> bool:
    (plugin, *_) = metadata.entry_points(group="vllm.platform_plugins", name=name)
    return bool(plugin.load()())


def moved_targets(backend: str) -> list[str]:
    """Loads the platform as vLLM does, and then looks at all that a worker would replace."""
    from vllm.platforms import current_platform

    from hwplugin.patch import catalogue, worker

    if getattr(type(current_platform), "hwplugin_backend", None) != backend:
        raise HwpluginError(
            f"vLLM loads {type(current_platform).__name__}, and not hwplugin's platform.",
            "Add hwplugin to VLLM_PLUGINS or unset that, or else reinstall hwplugin.",
        )
    faults = []
    for patch in catalogue.PATCHES:
        try:
            if backend in patch.backends and (patch.phase is not Phase.RAY or find_spec("ray")):
                patch.check()
        except HwpluginError as error:
            faults.append(error.cause)
    for table in worker.KERNEL_TABLES:
        for kernel in pkgutil.resolve_name(table.path) if backend in table.backends else ():
            try:
                pkgutil.resolve_name(kernel)
            except (ImportError, AttributeError):
                faults.append(f"The kernel {kernel} has moved.")
    return faults
