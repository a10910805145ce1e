"""All that hwplugin installs: what the backends share, and what each one's record names.

A backend's patches build on the shared ones, so those modules import this one inside functions.
"""

from importlib import import_module

from hwplugin.hardware.catalogue import RECORDS
from hwplugin.patch import platform, sparse, worker
from hwplugin.patch.registry import Installs, Phase

_INSTALLS: tuple[Installs, ...] = (
    Installs(
        patches=(
            *platform.PATCHES,
            *platform.COMMAND_PATCHES,
            *platform.RAY_PATCHES,
            *worker.SHARED_PATCHES,
            *sparse.PATCHES,
        ),
        attention_backends=platform.SHARED_ATTENTION_BACKENDS,
        layers=worker.portable.LAYERS,
    ),
    *(import_module(record.patches).INSTALLS for record in RECORDS.values()),
)

PATCHES = tuple(patch for one in _INSTALLS for patch in one.patches)
WORKER_PATCHES = tuple(patch for patch in PATCHES if patch.phase is Phase.WORKER)
ATTENTION_BACKENDS = tuple(entry for one in _INSTALLS for entry in one.attention_backends)
LAYERS = tuple(entry for one in _INSTALLS for entry in one.layers)
LINEAR_KERNELS = tuple(entry for one in _INSTALLS for entry in one.linear_kernels)
