"""How `doctor` reads what drivers and tools say. tests/e2e/test_doctor.py breaks real set-ups."""

import pytest

from hwplugin.diagnostics.finding import redact
from hwplugin.diagnostics.installation import devices, machine, probes
from tests.environment import HAS_NVIDIA_GPU

# In a container that was given NPUs 4 and 6, which its runtime calls 0 and 1.
NPU_SMI = """
| npu-smi 25.5.1      Version: 25.5.1   |
| NPU   Name   | Health | Power(W)      |
| 4     910B3  | OK           | 93.6                   |
| 0            | 0000:C1:00.0 | 0   0 / 0   34 / 65536 |
| 6     910B3  | Alarm        | 90.1                   |
| 0            | 0000:01:00.0 | 0   0 / 0   34 / 65536 |
"""


def said(findings):
    return [f"{one.status}: {one.detail}" for one in findings]


@pytest.mark.parametrize(("visible", "status"), [("", "failed"), ("1", "failed"), ("0", "warning")])
def test_a_sick_device_fails_only_if_it_is_visible(monkeypatch, visible, status):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert said(devices.check_npu_driver(NPU_SMI)) == [
        "ok: Ascend 25.5.1, with 1 of 2 NPU(s) healthy",
        f"{status}: NPU 6 reports Alarm.",
    ]
    driver = {"version": "580", "cuda": 13000, "uuids": ["GPU-a", "GPU-b"], "ecc_errors": [0, 2]}
    assert said(devices.check_nvidia_driver(driver, "13.0"))[1].startswith(f"{status}: GPU 1 ")


@pytest.mark.parametrize(
    ("version", "status"), [("25.5.0", "warning"), ("25.0.rc1.1", "warning"), ("26.0.rc1", "ok")]
)
def test_an_npu_driver_that_is_too_old_for_graphs(version, status):
    assert said(devices.check_npu_driver(NPU_SMI.replace("25.5.1", version)))[0].startswith(status)


def test_output_that_lists_no_npu_is_no_pass():
    assert said(devices.check_npu_driver("dcmi init failed"))[0].startswith("warning")
    cut = NPU_SMI.rpartition("| 0  ")[0]
    assert said(devices.check_npu_driver(cut))[0].startswith("warning: `npu-smi info` cannot be")


def test_the_other_vendors_variable_is_not_judged(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert said(devices.check_visible_ids([], [{}], "ascend")) == []
    assert len(said(devices.check_visible_ids([], [], "cuda"))) == 2


@pytest.mark.skipif(HAS_NVIDIA_GPU, reason="needs a device that cannot be opened")
def test_a_device_that_cannot_be_opened_fails_alone():
    sound = {"name": "H200", "free": 139, "total": 140}
    findings = list(devices.check_devices([sound, probes._try_device("cuda:1")], "cuda"))
    assert [(one.name, one.status) for one in findings] == [
        ("device 0", "ok"),
        ("device 1", "failed"),
    ]


@pytest.mark.parametrize(
    ("output", "status"),
    [("tools, release 13.0, V13.0.88", "ok"), ("release 12.4, V12", "warning"), ("", "warning")],
)
def test_nvcc_must_be_new_enough_for_deepgemm(output, status):
    assert machine.check_nvcc(output).status == status


def test_addresses_are_hidden_and_their_look_alikes_are_not(monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "gpu07.corp.example")
    private = "2001:DB8:0:1::7: [2001:db8::aa:bb:cc:dd]:80 addr:fe80::1 10.1.2.3 gpu07.corp.example"
    assert redact(private) == "<address>: [<address>]:80 addr:<address> <address> <host>"
    harmless = "20:05:13 c10::Error in at::add, on ::1 and 127.0.0.1, bus 0000:01:00.0"
    assert redact(harmless) == harmless
