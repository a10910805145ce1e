"""Plans for the tests, and stand-ins for the programs that they start."""

import json
import sys
from pathlib import Path

from hwplugin.launch.plan import make_plan
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.placement import Placement
from tests.environment import child_environment

HWPLUGIN = Path(sys.executable).with_name("hwplugin")
NODE_VARIABLES = ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
STAND_IN = Path(__file__).with_name("stand_in.py")
SERVING_STAND_IN = STAND_IN.with_name("serving_stand_in.py")


def plan_for(
    *arguments, model="org/model", backend="cuda", nodes=1, order=(0,), span=1, port=8000, **layout
):
    """With as many replicas as fit, unless `replicas` is given."""
    replicas = layout.pop("replicas", None)
    geometry = (Layout(**layout), nodes, tuple(order), span)
    placement = Placement(*geometry, replicas or Placement(*geometry, 1).most_replicas)
    return make_plan(str(model), "a-device", backend, placement, [*map(str, arguments)], port)


def without_node_settings(environment):
    return {name: text for name, text in environment.items() if name not in NODE_VARIABLES}


class StandIns:
    """`vllm` and `ray` commands that record how they were called."""

    def __init__(self, folder, serves=False):
        """One that `serves` answers requests, behind the launcher's real gate."""
        self.folder = folder
        for name in ("vllm", "ray"):
            (folder / name).write_text(f"#!{sys.executable} -IS\n{STAND_IN.read_text()}")
            (folder / name).chmod(0o755)
        if serves:
            (folder / "vllm").write_text(f"#!{sys.executable}\n{SERVING_STAND_IN.read_text()}")

    def environment(self, **settings):
        environment = without_node_settings(child_environment())
        return environment | {"PATH": f"{self.folder}:{environment['PATH']}"} | settings

    def calls(self, program="vllm"):
        calls = (json.loads(path.read_text()) for path in self.folder.glob(f"{program}-*.json"))
        return sorted(calls, key=lambda call: call["arguments"])
