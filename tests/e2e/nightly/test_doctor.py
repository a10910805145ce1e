"""`doctor` on a changed vLLM and on faulty devices, where it must import all of vLLM."""

import shutil
from importlib import metadata, util
from pathlib import Path

import pytest

from tests import emulator, stub_driver
from tests.e2e.test_doctor import doctor, failures, install
from tests.environment import HAS_NVIDIA_GPU

pytestmark = pytest.mark.host_only


def test_a_moved_patch_target(tmp_path):
    """In a vLLM whose files are links to the real one's, but for one that was edited."""
    real = Path(util.find_spec("vllm").origin).parent
    shutil.copytree(
        real,
        tmp_path / "vllm",
        copy_function=lambda source, link: Path(link).symlink_to(source),
    )
    edited = tmp_path / "vllm/_custom_ops.py"
    source = edited.read_text().replace("def concat_and_cache_mla(", "def write_mla_cache(")
    edited.unlink()
    edited.write_text(source)
    faults, _ = doctor(PYTHONPATH=str(tmp_path), HWPLUGIN_BACKEND="host")
    assert failures(faults) == {"patches"}
    assert "'mla-cache-write' has moved" in faults["patches"]


def test_an_npu_id_that_does_not_exist(tmp_path):
    # The emulator runs on the CUDA build of torch, which doctor would rightly object to.
    install(tmp_path, "torch", metadata.version("torch"))
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("cuda = None")
    settings = emulator.environment(devices=2) | {"ASCEND_RT_VISIBLE_DEVICES": "1,5"}
    settings["PYTHONPATH"] += f":{tmp_path}"
    faults, output = doctor(HWPLUGIN_BACKEND="ascend", **settings)
    assert failures(faults) == {"visible devices"}
    assert "names device '5'" in faults["visible devices"]
    assert "Ascend910B3" in output


@pytest.mark.skipif(HAS_NVIDIA_GPU, reason="the stub driver stands in for an absent one")
def test_an_old_driver_and_a_failing_gpu(tmp_path):
    stub = {"STUB_GPU_COUNT": "2", "STUB_DRIVER_CUDA": "12040", "STUB_ECC_ERRORS": "3"}
    faults, _ = doctor(
        LD_LIBRARY_PATH=stub_driver.build(tmp_path), CUDA_VISIBLE_DEVICES="1,2", **stub
    )
    assert "has CUDA 12, and torch needs" in faults["driver"]
    assert "3 uncorrected memory error(s)" in faults["health"]
    assert "names device '2', which does not exist: there are 2 GPU(s)" in faults["visible devices"]
