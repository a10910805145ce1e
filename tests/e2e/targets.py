"""What the engine tests can run on, as named by `--backend`."""

import math
import os
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from pathlib import Path
from types import MappingProxyType

from tests import emulator
from tests.environment import child_environment

SIZE_FLAGS = ("-tp", "-pp", "-dp")
EMULATED_CHIPS = MappingProxyType(
    {"A2": "Ascend910B3", "A3": "Ascend910_9391", "310P": "Ascend310P3", "950": "Ascend950PR_9599"}
)
TOOLS = Path(emulator.__file__).with_name("tools")


@dataclass(frozen=True)
class Target:
    backend: str
    classes: tuple[str, str]  # the worker and the model runner
    block_size: int
    finest_dtype: str
    # Of a dense model's log-probabilities in that type, against transformers' in float32.
    tolerance: float
    mla_dtype: str = "bfloat16"  # several of vLLM's CUDA kernels take no other
    is_emulated: bool = False
    chip: str = "A2"  # of the emulator

    @property
    def is_hardware(self):
        return self.backend != "host" and not self.is_emulated

    def settings(self, **emulated_device):
        settings = {"HWPLUGIN_BACKEND": self.backend}
        if self.backend == "cuda":
            return settings | {"NCCL_SOCKET_IFNAME": "lo"}
        if not self.is_emulated:
            return settings
        soc = emulated_device.setdefault("soc", EMULATED_CHIPS[self.chip])
        settings |= emulator.environment(**emulated_device)
        if soc != EMULATED_CHIPS["A2"]:  # which the front end assumes where there is no npu-smi
            settings["PATH"] = f"{TOOLS}{os.pathsep}{os.environ['PATH']}"
        return settings

    def on_chip(self, chip):
        if chip == "310P":
            return replace(self, chip=chip, classes=(self.classes[0], "Atlas310PModelRunner"))
        return replace(self, chip=chip)

    def lack_of_devices(self, count):
        """The reason to skip a test that needs this many, if there is one."""
        if not self.is_hardware:
            return None
        import pynvml  # the kernel tests run without it

        try:
            found = _count_gpus() if self.backend == "cuda" else _count_npus()
        except pynvml.NVMLError as error:
            return f"needs an NVIDIA driver: {error}"
        return None if count <= found else f"needs {count} {self.backend} device(s), found {found}"


def devices_for(flags):
    return math.prod(int(size) for flag, size in pairwise(flags) if flag in SIZE_FLAGS)


def _count_visible(variable, present):
    """As both runtimes do, this stops at the first entry that names no device."""
    visible = child_environment().get(variable)
    if visible is None:
        return present

    def names_one(entry):
        return int(entry) < present if entry.isdigit() else entry.startswith(("GPU-", "MIG-"))

    return len(set(takewhile(names_one, map(str.strip, visible.split(",")))))


def _count_gpus():
    import pynvml

    pynvml.nvmlInit()
    try:
        return _count_visible("CUDA_VISIBLE_DEVICES", pynvml.nvmlDeviceGetCount())
    finally:
        pynvml.nvmlShutdown()


def _count_npus():
    present = len(list(Path("/dev").glob("davinci[0-9]*")))
    return _count_visible("ASCEND_RT_VISIBLE_DEVICES", present)


_NPU = ("ascend", ("AscendWorker", "NPUModelRunner"), 128, "float16", 0.1, "float16")
TARGETS = MappingProxyType(
    {
        "host": Target("host", ("HostWorker", "HostModelRunner"), 64, "float32", 1e-3),
        "ascend-emulated": Target(*_NPU, is_emulated=True),
        "ascend": Target(*_NPU),
        # vLLM's attention kernels take no float32, and FlashMLA no other block size.
        "cuda": Target("cuda", ("CudaWorker", "CudaModelRunner"), 64, "float16", 0.1),
    }
)
