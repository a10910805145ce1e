"""Whole runs of `hwplugin selftest`, sound and with faults planted."""

import pytest

from hwplugin.diagnostics.selftest import ascend, atlas_310p
from hwplugin.diagnostics.selftest.runner import operators_of
from tests.e2e import selftest
from tests.ut.diagnostics.test_selftest import operators_named

# Python runs this in every process. It spoils one rank's sum and the scale of MLA decode, and
# kills a rank in a broadcast.
HOST_FAULTS = """
import os
import torch.distributed as distributed
from hwplugin.kernels import paged_attention

def all_reduce(tensor, *args, sound=distributed.all_reduce, **kwargs):
    work = sound(tensor, *args, **kwargs)
    if distributed.get_rank() == 1 and tensor.shape[-1:] == (7168,):
        tensor[-1, -1] += 1
    return work

def broadcast(tensor, *args, sound=distributed.broadcast, **kwargs):
    if tensor.shape[-1:] == (7168,):
        os.write(2, b"the link is down\\n")
        os._exit(1)
    return sound(tensor, *args, **kwargs)

def decode(query, rows, tiles, scale, *rest, sound=paged_attention.paged_mla_decode):
    return sound(query, rows, tiles, 0.98 * scale, *rest)

distributed.all_reduce, distributed.broadcast = all_reduce, broadcast
paged_attention.paged_mla_decode = decode
"""
NPU_FAULTS = "npu_rms_norm=wrong,npu_add_rms_norm=crash,npu_rotary_mul=hang"
OPERATORS = ("npu_rms_norm", "npu_add_rms_norm", "npu_swiglu", "npu_rotary_mul")
HANGING_COLLECTIVES = """
import time
import torch.distributed as distributed

def hanging(sound):
    def collective(tensor, *args, **kwargs):
        time.sleep(99 * (tensor.shape[-1:] == (7168,)))
        return sound(tensor, *args, **kwargs)
    return collective

distributed.all_reduce = hanging(distributed.all_reduce)
distributed.broadcast = hanging(distributed.broadcast)
"""


def assert_passes(target, devices, **settings):
    if reason := target.lack_of_devices(devices):
        pytest.skip(reason)
    found = selftest.items("--devices", devices, **target.settings(), **settings)
    assert not selftest.having("failed", found), found
    assert found["engine"]["status"] == "ok"
    return selftest.having("skipped", found)


def test_it_passes_on_one_device(target):
    assert "all_reduce" in assert_passes(target, 1)


def test_it_passes_on_two_devices(target):
    skipped = assert_passes(target, 2)
    assert target.backend != "host" or not skipped


def test_it_passes_on_three_npus(npu):
    assert assert_passes(npu, 3) == {"dcp_merge:peer"}


@pytest.mark.parametrize("chip", ["310P", "950"])
def test_it_passes_on_other_chips(emulated_npu, chip):
    skipped = assert_passes(emulated_npu.on_chip(chip), 2, HWPLUGIN_ASCEND_950="1")
    assert skipped == {"dcp_merge:peer"}


@pytest.mark.parametrize(("chip", "items"), [("A2", ascend.CHECKS), ("310P", atlas_310p.CHECKS)])
def test_a_fault_in_each_operator_fails_its_items_alone(emulated_npu, chip, items):
    # Operators that share an item take turns, so that neither's fault stands in for the other's.
    sharing = [{"npu_dynamic_quant", "_npu_reshape_and_cache"}, {"npu_format_cast"}]
    for faulty in (*sharing, operators_named(items).difference(*sharing)):
        found = selftest.items(
            only=items,
            NPU_EMULATOR_FAULTS=",".join(f"{name}=wrong" for name in faulty),
            **emulated_npu.on_chip(chip).settings(),
        )
        expected = {name for name in items if operators_of(name) & faulty}
        assert selftest.having("failed", found) == expected
        assert all(found[name]["error"] > found[name]["tolerance"] for name in expected), found


def test_the_engine_fails_with_a_faulty_operator(emulated_npu):
    faults = {"NPU_EMULATOR_FAULTS": "npu_add_rms_norm=wrong"}
    [engine] = selftest.items(only=["engine"], **faults, **emulated_npu.settings()).values()
    assert engine["error"] > engine["tolerance"]


@pytest.mark.host_only
def test_faults_on_host_are_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOST_FAULTS)
    only = ["torch_mla", "all_reduce", "broadcast", "send", "engine"]
    found = selftest.items("--devices=2", only=only, HWPLUGIN_BACKEND="host", PYTHONPATH=tmp_path)
    assert selftest.having("ok", found) == {"torch_mla:prefill", "send+recv"}
    for name in ("torch_mla:decode", "all_reduce", "engine"):
        assert found[name]["error"] > found[name]["tolerance"]
    assert found["all_reduce"]["detail"].startswith("rank 1")
    assert "has died. The ranks said: the link is down" in found["broadcast"]["detail"]


def test_too_many_devices_is_bad_input(emulated_npu):
    result = selftest.run("--devices=3", **emulated_npu.settings(devices=2))
    assert result.returncode == 2
    assert "needs 3 device(s), but 2 are visible" in result.stderr


@pytest.mark.host_only
def test_a_failed_start_names_its_cause_and_no_secret(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('no driver at https://me:hunter22@10.1.2.3')")
    result = selftest.run(PYTHONPATH=tmp_path)
    assert result.returncode == 1
    assert "OSError: no driver at https://********@<address>" in result.stderr
    assert "hwplugin doctor" in result.stderr


@pytest.mark.host_only
def test_a_dead_link_does_not_hang_every_collective(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANGING_COLLECTIVES)
    only = ["all_reduce", "broadcast", "dcp_merge"]
    flags = ("--devices=2", "--timeout=5")
    found = selftest.items(*flags, only=only, HWPLUGIN_BACKEND="host", PYTHONPATH=tmp_path)
    assert selftest.having("failed", found) == {"all_reduce", "broadcast"}
    assert "2 collectives have hung" in found["dcp_merge:a2a"]["detail"]


def test_a_wrong_result_a_crash_and_a_hang_are_named_and_hide_nothing(emulated_npu):
    found = selftest.items(
        "--timeout=8",
        only=[*OPERATORS, "npu_moe_gating_top_k", "all_reduce"],
        NPU_EMULATOR_FAULTS=NPU_FAULTS,
        **emulated_npu.settings(),
    )
    assert selftest.having("ok", found) == {"npu_swiglu", "npu_moe_gating_top_k"}
    assert selftest.having("skipped", found) == {"all_reduce"}
    assert found["npu_rms_norm"]["error"] == pytest.approx(0.05, rel=0.1)
    assert found["npu_add_rms_norm"]["detail"] == "It was ended by SIGKILL: no output."
    assert "no answer in 8 seconds" in found["npu_rotary_mul"]["detail"]
