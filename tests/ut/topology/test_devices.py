import json

import psutil
import pytest
from typer.testing import CliRunner

from hwplugin.cli import build_app
from hwplugin.errors import BadInputError
from hwplugin.topology.machines.devices import ALIASES, GIB, catalogue, find_device

OWN = {
    "backend": "cuda",
    "capability": 86,
    "memory_gib": 23.5,
    "memory_gb_per_s": 936,
    "tflops": 71,
}


def from_file(folder, text):
    (folder / "my card.json").write_bytes(text.encode())
    return find_device(str(folder / "my card.json"))


@pytest.mark.parametrize("device", catalogue(), ids=lambda device: device.name)
def test_an_entry_is_consistent_and_has_sources(device):
    assert find_device(device.name.upper()) == device
    assert device.sources
    assert device.devices_per_node % device.island_size == 0
    assert (device.island_gb_per_s > device.pcie_gb_per_s) == (device.island_size > 1)


def test_memory_is_what_published_logs_show(shared_planner):
    logs = json.loads((shared_planner / "reported_memory.json").read_text())
    h100 = {log["device_total_gib"] for log in logs if "device_total_gib" in log}
    npu = {round(log["device_total_bytes"] / GIB, 2) for log in logs if "device_total_bytes" in log}
    assert h100 == {find_device("h100-80gb").memory_gib}
    assert npu == {find_device("ascend-910b").memory_gib}


def test_host_has_this_machines_memory():
    total = psutil.virtual_memory().total / GIB
    assert find_device("host").memory_gib == pytest.approx(total, abs=0.01)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("h100", "mean h100-80gb"),
        ("a100", "mean a100-40gb or a100-80gb"),
        ("rtx4090", "mean rtx-4090"),
        ("910b", "mean ascend-910b"),
        ("ascend-910prob", "not supported"),
        ("Ascend-310B4", "not supported"),
        ("910A", "not supported"),
        ("", "Name one of"),
        ("x" * 5000, "Name one of"),
        ("absent.json", "Cannot read"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unknown_name_gets_a_hint(name, hint):
    with pytest.raises(BadInputError, match=hint):
        find_device(name)


@pytest.mark.parametrize("alias", ALIASES)
def test_another_name_leads_to_its_device(alias):
    assert find_device(alias).name == ALIASES[alias]


def test_a_users_file_needs_few_figures_and_may_come_from_windows(tmp_path):
    text = json.dumps(OWN | {"island_size": None, "pcie_gb_per_s": 16}, indent=1)
    device = from_file(tmp_path, "\ufeff" + text.replace("\n", "\r\n"))
    assert (device.name, device.island_size, device.island_gb_per_s) == ("my card", 1, 16)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"memory_gb": 24}, "memory_gb: Extra"),
        ({"memory_gib": 0}, "memory_gib"),
        ({"memory_gib": 24 * GIB}, "memory_gib"),
        ({"tflops": float("nan")}, "tflops"),
        ({"tflops": True}, "tflops"),
        ({"capability": 8.6}, "capability"),
        ({"capability": None}, "needs a capability"),
        ({"backend": "ascend"}, "and no other"),
        ({"island_size": 2}, "needs island_gb_per_s"),
    ],
)
def test_a_bad_figure_is_named(tmp_path, change, cause):
    with pytest.raises(BadInputError, match=cause):
        from_file(tmp_path, json.dumps(OWN | change))


def test_every_listed_device_serves_as_a_device_file(tmp_path):
    listed = json.loads(CliRunner().invoke(build_app(), ["devices", "--json"]).stdout)["devices"]
    assert tuple(from_file(tmp_path, json.dumps(entry)) for entry in listed) == catalogue()
    assert "ascend-910c" in CliRunner().invoke(build_app(), ["devices"]).stdout
