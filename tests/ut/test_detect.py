"""Detection in fresh processes, against stub drivers, device files and package metadata."""

import subprocess
import sys

import pytest

from tests import stub_driver
from tests.environment import HAS_NVIDIA_GPU, child_environment

DETECT = """
import pathlib, sys
from hwplugin.detect import detect
from hwplugin.errors import HwpluginError
try:
    detection = detect(pathlib.Path(sys.argv[1]))
    print(f"{detection.backend}: {detection.reason}")
except HwpluginError as error:
    print(f"refused: {error}")
assert not {"torch", "vllm"} & set(sys.modules)
"""
NVML_DRIVER_NOT_LOADED = "9"
NVML_VERSION_MISMATCH = "18"

needs_no_driver = pytest.mark.skipif(HAS_NVIDIA_GPU, reason="a real NVIDIA driver is installed")


class Machine:
    def __init__(self, root):
        self.root = root
        self.write("lib/.keep")

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def add_pci_device(self, vendor, pci_class):
        self.write("sys/bus/pci/devices/0000:3b:00.0/vendor", f"{vendor}\n")
        self.write("sys/bus/pci/devices/0000:3b:00.0/class", f"{pci_class}\n")

    def install(self, name, version):
        folder = f"site/{name.replace('-', '_')}-{version}.dist-info"
        self.write(f"{folder}/METADATA", f"Name: {name}\nVersion: {version}\n")

    def install_driver(self, *arguments):
        stub_driver.build(self.root / "lib", *arguments)

    def install_ascend_stack(self, cuda=None):
        """Returns what CANN's set_env.sh would set."""
        self.write("dev/davinci0")
        self.install("torch-npu", "2.14.0")
        self.install("torch", "2.14.0")
        self.write("site/torch/version.py", f"cuda = {cuda!r}")
        library = self.root / "lib/libascendcl.so"
        subprocess.run(["gcc", "-shared", "-x", "c", "/dev/null", "-o", library], check=True)
        return {"ASCEND_HOME_PATH": str(self.root), "STUB_GPU_COUNT": "0"}

    def detect(self, **settings):
        paths = {"LD_LIBRARY_PATH": f"{self.root}/lib", "PYTHONPATH": f"{self.root}/site"}
        command = [sys.executable, "-c", DETECT, self.root]
        return subprocess.check_output(
            command, env=child_environment(**paths, **settings), text=True
        )


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@needs_no_driver
def test_no_accelerator_means_host(machine):
    machine.add_pci_device("0x10de", "0x020000")  # an NVIDIA network card
    assert machine.detect().startswith("host: no NVIDIA GPU")


@pytest.mark.parametrize(
    "stub", [{"STUB_GPU_COUNT": "0"}, {"STUB_NVML_STATUS": NVML_DRIVER_NOT_LOADED}]
)
def test_driver_libraries_without_a_device_mean_host(machine, stub):
    machine.install_driver()
    assert machine.detect(**stub).startswith("host:")


def test_cuda_comes_before_ascend_and_ascend_before_host(machine):
    machine.install_driver()
    cann = machine.install_ascend_stack()
    assert machine.detect(STUB_GPU_COUNT="8").startswith("cuda: the NVIDIA driver reports 8")
    assert machine.detect(**cann).startswith("ascend: an Ascend NPU is present")
    assert machine.detect(HWPLUGIN_BACKEND="host").startswith("host: HWPLUGIN_BACKEND=host")


@needs_no_driver
def test_each_fault_of_an_ascend_stack_is_named(machine):
    machine.add_pci_device("0x19e5", "0x120000")
    assert "torch-npu is not installed" in machine.detect()
    cann = machine.install_ascend_stack(cuda="13.0")
    assert "built for CUDA 13.0, beside which torch_npu aborts" in machine.detect(**cann)
    machine.install_ascend_stack()
    assert "ASCEND_HOME_PATH is unset). Run `source set_env.sh`" in machine.detect(
        ASCEND_HOME_PATH=""
    )
    assert machine.detect(**cann, ASCEND_RT_VISIBLE_DEVICES="0,2,10").startswith("ascend:")
    for ids in ("1,0", "0, 1", "0,0", "all"):
        assert "silently drop devices" in machine.detect(**cann, ASCEND_RT_VISIBLE_DEVICES=ids)
    machine.install("vllm-ascend", "0.35.0")
    assert "vllm-ascend is installed too" in machine.detect(**cann)
    assert machine.detect(**cann, VLLM_PLUGINS="hwplugin").startswith("ascend:")
    (machine.root / "lib/libascendcl.so").unlink()
    assert "CANN does not load" in machine.detect(**cann, VLLM_PLUGINS="hwplugin")


def test_hidden_gpus_are_still_cuda(machine):
    """Ray hides the GPUs from processes whose workers will use them."""
    machine.install_driver()
    assert machine.detect(CUDA_VISIBLE_DEVICES="").startswith("cuda:")


def test_a_driver_mismatch_is_an_error_not_host(machine):
    machine.install_driver()
    result = machine.detect(STUB_NVML_STATUS=NVML_VERSION_MISMATCH)
    assert result.startswith("refused:")
    assert "version mismatch" in result
    assert "HWPLUGIN_BACKEND=host" in result


@needs_no_driver
def test_a_gpu_without_a_driver_is_an_error(machine):
    machine.add_pci_device("0x10de", "0x030200")
    assert machine.detect().startswith(
        "refused: An NVIDIA GPU is present (PCI device 0000:3b:00.0)"
    )
    machine.write("dev/nvidia0")
    assert "(/dev/nvidia0), but cannot be used: NVML Shared Library Not Found" in machine.detect()
    assert machine.detect(HWPLUGIN_BACKEND="host").startswith("host:")


@needs_no_driver
def test_cuda_needs_its_driver_library(machine):
    assert "the driver does not load: libcuda.so.1" in machine.detect(HWPLUGIN_BACKEND="cuda")
    machine.install_driver(["libnvidia-ml.so.1"])
    assert "the driver does not load: libcuda.so.1" in machine.detect()


def test_a_gpu_with_a_cpu_build_of_torch_is_an_error(machine):
    machine.install_driver()
    machine.install("torch", "2.14.0+cpu")
    assert "2.14.0+cpu was built without CUDA" in machine.detect()


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("vllm", "0.35.0+cpu"),
        ("vllm", "0.34.0+rocm721"),
        ("vllm", "0.35.0+xpu"),
        ("vllm-tpu", "0.35.0"),
        ("torch", "2.14.0+rocm7.2"),
    ],
)
def test_it_steps_aside_for_vllms_other_builds(machine, name, version):
    machine.install(name, version)
    assert machine.detect().startswith("None:")
    assert machine.detect(HWPLUGIN_BACKEND="host").startswith("refused: HWPLUGIN_BACKEND=host")


def test_it_yields_a_machine_without_a_gpu_to_an_active_plugin(machine):
    machine.install_driver()
    machine.install("rival", "1")
    machine.write(
        "site/rival-1.dist-info/entry_points.txt", "[vllm.platform_plugins]\nrival = rival:claim"
    )
    machine.write(
        "site/rival.py", "import os\ndef claim(): return os.environ['RIVAL_PLATFORM'] or None"
    )
    claims = {"RIVAL_PLATFORM": "rival.Platform", "STUB_GPU_COUNT": "0"}
    assert machine.detect(**claims).startswith("None: the platform plugin rival")
    assert machine.detect(**claims, VLLM_PLUGINS="hwplugin").startswith("host:")
    assert machine.detect(STUB_GPU_COUNT="0", RIVAL_PLATFORM="").startswith("host:")
    assert machine.detect(STUB_GPU_COUNT="0").startswith("host:")  # it raises


def test_off_steps_aside_whatever_else_is_wrong(machine):
    machine.install("vllm", "0.34.1")
    machine.write("dev/nvidia0")
    assert machine.detect(HWPLUGIN_BACKEND="OFF", HWPLUGIN_HOST_THREADS="x").startswith("None:")


def test_only_the_supported_vllm_is_accepted(machine):
    machine.install("vllm", "0.35.1")
    assert "needs vLLM 0.35.0, and found 0.35.1" in machine.detect()


def test_a_cuda_variant_of_the_supported_vllm_is_accepted(machine):
    machine.install("vllm", "0.35.0+cu129")
    assert machine.detect(HWPLUGIN_BACKEND="host").startswith("host:")
