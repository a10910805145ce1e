"""What the engine tests can run on, as named by `--backend`."""

import os
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from tests import emulator


@dataclass(frozen=True)
class Target:
    backend: str
    classes: tuple[str, str]  # the worker and the model runner
    block_size: int  # by default
    finest_dtype: str
    # Of a dense model's log-probabilities in that type, against transformers' in float32.
    tolerance: float
    is_emulated: bool = False

    def settings(self, **emulated_device):
        if not self.is_emulated:
            return {"HWPLUGIN_BACKEND": self.backend}
        return {"HWPLUGIN_BACKEND": self.backend, **emulator.environment(**emulated_device)}

    def has_devices(self, count):
        if self.backend == "host" or self.is_emulated:
            return True
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        return count <= len(
            visible.split(",") if visible else list(Path("/dev").glob("davinci[0-9]*"))
        )


_NPU = ("ascend", ("AscendWorker", "NPUModelRunner"), 128, "float16", 0.1)
TARGETS = MappingProxyType(
    {
        "host": Target("host", ("HostWorker", "HostModelRunner"), 64, "float32", 1e-3),
        "ascend-emulated": Target(*_NPU, is_emulated=True),
        "ascend": Target(*_NPU),
    }
)
