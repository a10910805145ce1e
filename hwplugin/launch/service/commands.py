"""The `vllm` that the launcher runs, and what it adds to the plan's commands in order to drain."""

import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from hwplugin import envs
from hwplugin.launch.processes import Process
from hwplugin.launch.service import gate
from hwplugin.topology.serving.arguments import option_value

LONGEST_SHEBANG = 256
_POLLED_PATHS = "/health,/metrics,/get_load"


@dataclass(frozen=True)
class Vllm:
    path: str | None
    has_gate: bool

    def command(self, process: Process, head: str, stop_seconds: float) -> list[str]:
        """The user's own values are kept."""
        defaults = {"--shutdown-timeout": str(int(stop_seconds))}
        command = process.command(head)
        if process.is_head and self.has_gate:
            defaults["--disable-access-log-for-endpoints"] = _POLLED_PATHS
            command += ["--middleware", f"{gate.__name__}.{gate.Middleware.__name__}"]
        for flag, value in defaults.items():
            if option_value(process.plan.serve_arguments, flag) is None:
                command += [flag, value]
        return command


def find_vllm() -> Vllm:
    """The one on the PATH, or else the one installed beside hwplugin."""
    beside = shutil.which("vllm", path=sysconfig.get_path("scripts"))
    path = shutil.which("vllm") or beside
    has_hwplugin = path is None or path == beside or _imports_the_gate(Path(path))
    return Vllm(path, has_hwplugin and not envs.VLLM_USE_RUST_FRONTEND.get())


def _imports_the_gate(program: Path) -> bool:
    """It may belong to an environment without hwplugin, or be a wrapper around a container."""
    try:
        with program.open("rb") as file:
            first_line = file.readline(LONGEST_SHEBANG)
        if not (first_line.startswith(b"#!") and b"python" in first_line):
            return False
        command = [*first_line[2:].split(), b"-P", b"-c", f"import {gate.__name__}".encode()]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    except OSError:
        return False
