"""Keeps a worker on the CPUs next to its NPU, as launching operators is most of a decode step."""

import contextlib
import logging
import os
import subprocess
from pathlib import Path

import psutil

from hwplugin.topology.machines.smi_tables import read_npus

logger = logging.getLogger(f"vllm.{__name__}")

NPU_SMI_SECONDS = 30
PCI_DEVICES = Path("/sys/bus/pci/devices")


def nearby_cpus(npu_smi_info: str, device: int, pci_devices: Path) -> set[int]:
    """`device` is the runtime's id, which counts the NPUs that this machine or container has."""
    bus_id = read_npus(npu_smi_info.splitlines())[device].bus_id
    cpus: set[int] = set()
    for span in (pci_devices / bus_id / "local_cpulist").read_text().split(","):
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def bind_to_npu(device: int, pci_devices: Path = PCI_DEVICES) -> None:
    """It is only an optimisation, so whatever stops it is logged and not raised."""
    try:
        info = subprocess.run(
            ["npu-smi", "info"], check=True, capture_output=True, text=True, timeout=NPU_SMI_SECONDS
        )
        cpus = nearby_cpus(info.stdout, device, pci_devices) & os.sched_getaffinity(0)
    except (OSError, IndexError, ValueError, subprocess.SubprocessError) as error:
        logger.warning("hwplugin cannot tell which CPUs are next to NPU %d: %r.", device, error)
        return
    if not cpus:
        logger.warning("hwplugin may use none of the CPUs next to NPU %d.", device)
        return
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)
    logger.info("hwplugin bound this worker to the %d CPUs next to NPU %d.", len(cpus), device)
