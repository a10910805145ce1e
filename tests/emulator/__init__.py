"""The real torch_npu on a stand-in for CANN, so that the Ascend backend runs with no card.

Device memory is host memory, and CANN's kernels do nothing. Each operator first goes through
torch_npu, which checks it, allocates its outputs and makes its host syncs; a CPU reference then
supplies the values. Work is done as it is issued, so a race between streams cannot show.

Importing this package imports no torch.
"""

import os
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def environment(devices=4, soc="Ascend910B3", memory_gib=2, nnal=None):
    """The variables under which a new process gets the emulator when it imports torch_npu.

    Other chips are named as CANN names them: Ascend910_9391 (A3), Ascend310P3, Ascend950PR_9599,
    Ascend910B (the first generation). `nnal` says whether Huawei's NNAL package, with its ATB
    library, is installed. By default only a 310P has it, as no other chip should need it.
    """
    from tests.emulator import install

    wheel = install.wheel()
    toolkit = install.toolkit(wheel)
    has_nnal = soc.startswith("Ascend310P") if nnal is None else nnal
    libraries = [
        toolkit / "lib64",
        has_nnal and toolkit / "nnal",
        os.environ.get("LD_LIBRARY_PATH"),
    ]
    return {
        "PYTHONPATH": _search_path([_HERE / "site", wheel, _HERE.parent.parent]),
        "LD_LIBRARY_PATH": _search_path(libraries),
        "ASCEND_HOME_PATH": str(toolkit),
        "ASCEND_TOOLKIT_HOME": str(toolkit),
        "ASCEND_AICPU_PATH": str(toolkit),
        "ASCEND_OPP_PATH": str(toolkit / "opp"),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "TORCH_NPU_FALLBACK_CPU_DISABLE": "1",
        # With the queue on, another thread launches the kernels, after their references have run.
        "TASK_QUEUE_ENABLE": "0",
        "NPU_EMULATOR_DEVICES": str(devices),
        "NPU_EMULATOR_SOC": soc,
        "NPU_EMULATOR_MEMORY": str(int(memory_gib * 2**30)),
    }


def _search_path(entries):
    return os.pathsep.join(str(entry) for entry in entries if entry)
