import os
import subprocess
import sys

import pytest

from hwplugin.backends.ascend import affinity

NPU_SMI_INFO = """
| NPU   Name     | Health        | Power(W)    Temp(C)   Hugepages-Usage(page)|
| Chip           | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)|
| 0     910B3    | OK            | 93.1        41        0    / 0             |
| 0              | 0000:C1:00.0  | 0           0    / 0          3400 / 65536 |
| 1     910B3    | OK            | 90.4        40        0    / 0             |
| 0              | 0000:01:00.0  | 0           0    / 0          3400 / 65536 |
"""
BIND = """
import os, pathlib, sys
from hwplugin.backends.ascend import affinity
affinity.bind_to_npu(int(sys.argv[1]), pathlib.Path(sys.argv[2]))
print(sorted(os.sched_getaffinity(0)))
"""


def describe_devices(folder, first, second):
    for bus_id, cpus in (("0000:c1:00.0", first), ("0000:01:00.0", second)):
        (folder / bus_id).mkdir()
        (folder / bus_id / "local_cpulist").write_text(f"{cpus}\n")


def test_devices_are_found_by_their_order_not_their_address(tmp_path):
    describe_devices(tmp_path, "4-6,9", "0")
    assert affinity.nearby_cpus(NPU_SMI_INFO, 0, tmp_path) == {4, 5, 6, 9}
    assert affinity.nearby_cpus(NPU_SMI_INFO, 1, tmp_path) == {0}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_worker_is_bound_within_the_cpus_that_it_may_use(tmp_path):
    allowed = sorted(os.sched_getaffinity(0))
    describe_devices(tmp_path, f"{allowed[-1]},9000", "9000")
    program = tmp_path / "npu-smi"
    program.write_text(f"#!/bin/sh\necho '{NPU_SMI_INFO}'\n")
    program.chmod(0o755)

    def cpus_after_binding(device):
        command = [sys.executable, "-c", BIND, str(device), tmp_path]
        return subprocess.check_output(
            command, env={**os.environ, "PATH": str(tmp_path)}, text=True
        ).splitlines()[-1]

    assert cpus_after_binding(0) == str(allowed[-1:])
    assert cpus_after_binding(1) == cpus_after_binding(2) == str(allowed)
