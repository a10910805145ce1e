"""`doctor` on installations that are really broken, each in a folder of its own."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.emulator import install as emulator_install
from tests.environment import child_environment

pytestmark = pytest.mark.host_only


def doctor(*flags, **settings):
    """The findings that are not ok, by name, and the whole output."""
    result = subprocess.run(
        [sys.executable, "-c", "from hwplugin.cli import main; main()", "doctor", "--json", *flags],
        env=child_environment(**settings),
        capture_output=True,
        text=True,
    )
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    faults = {one["name"]: one for one in report["checks"] if one["status"] != "ok"}
    assert all(fault["remedy"] for fault in faults.values())
    return {
        name: f"{one['status']}: {one['detail']}" for name, one in faults.items()
    }, result.stdout


def install(folder, name, version, entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


def failures(faults):
    return {name for name, text in faults.items() if text.startswith("failed")}


def test_a_sound_installation_passes_and_shows_no_secret(tmp_path):
    faults, output = doctor(
        *("--report", tmp_path / "report.md"),
        HWPLUGIN_BACKEND="host",
        HF_TOKEN="hf_very_secret",
        MY_API_KEY="hunter2hunter2",
        HWPLUGIN_CACHE_DIR=f"{Path.home()}/hunter2hunter2/https://me:pw@{socket.gethostname()}/",
        VLLM_HOST_IP="192.0.2.7",
        HWPLUGIN_BACKED="cuda",
    )
    assert failures(faults) == set()
    assert "Every target is where it should be" in output
    assert "Did you mean HWPLUGIN_BACKEND?" in faults["settings"]
    assert "VLLM_HOST_IP is <address>" in faults["network"]
    report = (tmp_path / "report.md").read_text()
    assert "\nHF_TOKEN=********\n" in report
    assert "Every target is where it should be" in report
    output += report
    for private in ("very_secret", "hunter2", "me:pw", "192.0.2.7", f"{Path.home()}/"):
        assert private not in output
    assert socket.gethostname() == "localhost" or f"@{socket.gethostname()}" not in output


def test_wrong_versions_a_rival_and_devices_that_do_not_exist(tmp_path):
    install(tmp_path, "vllm", "0.34.0")
    install(tmp_path, "triton", "3.1.0")
    install(tmp_path, "other", "1.0", "[vllm.platform_plugins]\nother = other:register\n")
    (tmp_path / "other.py").write_text("def register(): return 'other.Platform'")
    faults, _ = doctor(
        PYTHONPATH=str(tmp_path),
        CUDA_VISIBLE_DEVICES="99",
        HWPLUGIN_DCP_MERGE="fast",
        NCCL_SOCKET_IFNAME="nosuch",
    )
    assert faults["vllm"] == "failed: hwplugin needs vLLM 0.35.0, and found 0.34.0."
    assert "and found 3.1.0" in faults["triton"]
    assert "installed by other. It claims this machine" in faults["plugin other"]
    assert "names device '99', which does not exist" in faults["visible devices"]
    assert "HWPLUGIN_DCP_MERGE='fast' is not valid" in faults["settings"]
    assert faults["network"] == "failed: NCCL_SOCKET_IFNAME is nosuch."


def test_torch_npu_without_cann():
    faults, _ = doctor(PYTHONPATH=str(emulator_install.wheel()), ASCEND_HOME_PATH="")
    assert "torch-npu is installed, but CANN's environment is missing" in faults["CANN"]
    assert faults["import torch"].startswith("failed")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("import os; os.abort()", "ended by SIGABRT"),
        ("import time; time.sleep(99)", "in 3 seconds"),
    ],
)
def test_a_torch_that_aborts_or_hangs(tmp_path, body, cause):
    (tmp_path / "torch.py").write_text(body)
    faults, output = doctor("--timeout", "3", PYTHONPATH=str(tmp_path), HWPLUGIN_BACKEND="host")
    assert cause in faults["import torch"]
    assert "shared memory" in output
