"""scripts/serve.sh in a copy of the checkout, with stand-ins for what would install or serve."""

import shutil
import subprocess

import pytest

from tests.environment import REPOSITORY, child_environment

# It goes on only once the script has shown that it is alive, or else after five seconds.
SLOW_INSTALLER = """
case "$*" in *--quiet*) ;; *) echo Downloading torch >&2 ;; esac
for i in $(seq 100); do grep -q "still working" stderr && break; /bin/sleep 0.05; done
"""


@pytest.fixture
def serve(tmp_path):
    shutil.copytree(REPOSITORY / "scripts", tmp_path / "scripts")
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)

    def run(installer):
        stand_ins = {"uv": installer, "vllm": 'echo "vllm $*"', "sleep": "exec /bin/sleep 0.05"}
        for name, script in stand_ins.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        with (tmp_path / "stderr").open("w") as stderr:
            result = subprocess.run(
                ["bash", tmp_path / "scripts/serve.sh", "a-model"],
                env=child_environment(),
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                timeout=60,
            )
        return result.returncode, result.stdout, (tmp_path / "stderr").read_text()

    return run


def test_a_slow_installation_shows_progress_on_stderr(serve):
    status, stdout, stderr = serve(SLOW_INSTALLER)
    assert (status, stdout) == (0, "vllm serve a-model\n")
    assert stderr.startswith("hwplugin: installing hwplugin and vLLM")
    assert "Downloading torch" in stderr
    assert "hwplugin: still working after" in stderr


def test_a_failed_installation_stops_the_script(serve):
    status, stdout, stderr = serve("echo no such wheel >&2; exit 7")
    assert (status, stdout) == (7, "")
    assert "no such wheel" in stderr
