"""The switches of Ascend's faster paths, and what it sets for torch_npu and HCCL."""

import os

import pytest

from hwplugin import envs
from hwplugin.backends.ascend import allocator
from hwplugin.hardware.dispatch import ON_A2, ON_A3, Buffer, Traffic

EXPANDABLE = "expandable_segments:True"


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


def deepseek(ranks, **changes):
    return Traffic(**{"ranks": ranks, "experts": 256, "choices": 8, "hidden": 7168} | changes)


def turned_on():
    return {switch for switch in envs.speedups() if switch.get()}


def test_one_setting_turns_off_what_is_not_asked_for_by_name():
    assert turned_on() == set(envs.speedups()) - {envs.ASCEND_SHARED_STREAM}
    envs.ASCEND_SPEEDUPS.set("0")
    assert turned_on() == set()
    envs.ASCEND_GRAPHS.set("1")
    assert turned_on() == {envs.ASCEND_GRAPHS}
    assert [switch for switch in envs.speedups() if switch.is_forced] == [envs.ASCEND_GRAPHS]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, EXPANDABLE),
        ("base_addr_aligned_kb:16,", f"base_addr_aligned_kb:16,{EXPANDABLE}"),
        ("expandable_segments:False", "expandable_segments:False"),
        ("max_split_size_mb:256", "max_split_size_mb:256"),
        ("garbage_collection_threshold:0.8", "garbage_collection_threshold:0.8"),
    ],
)
def test_the_allocators_default_yields_to_the_user(given, expected):
    if given:
        envs.PYTORCH_NPU_ALLOC_CONF.set(given)
    allocator.prefer_expandable_segments()
    allocator.prefer_expandable_segments()  # as the front end and then a worker do
    assert envs.PYTORCH_NPU_ALLOC_CONF.get() == expected


def test_torchs_own_allocator_variable_is_left_alone_even_if_empty():
    os.environ["PYTORCH_ALLOC_CONF"] = ""
    allocator.prefer_expandable_segments()
    assert not envs.PYTORCH_NPU_ALLOC_CONF.is_set


def test_the_buffer_follows_huaweis_formula():
    assert ON_A3.buffer_for(deepseek(32), 32) == Buffer(240, 32)
    assert ON_A3.buffer_for(deepseek(32), 1) == Buffer(200, 26)
    assert ON_A3.buffer_for(deepseek(32), 256) == Buffer(1024, 136)
    assert ON_A2.buffer_for(deepseek(16), 64) == Buffer(228, 64)
    envs.HCCL_BUFFSIZE.set("1919")
    assert ON_A3.buffer_for(deepseek(32), 1) == Buffer(1919, 256)
    envs.HCCL_BUFFSIZE.set("7")
    assert ON_A3.buffer_for(deepseek(32), 1) is None


@pytest.mark.parametrize(
    ("rules", "traffic"),
    [
        (ON_A3, deepseek(24)),
        (ON_A3, deepseek(32, hidden=512)),
        (ON_A3, deepseek(32, choices=17)),
        (ON_A3, deepseek(32, experts=2048)),
        (ON_A2, deepseek(48, experts=384)),
        (ON_A2, deepseek(16, hidden=8192)),
    ],
)
def test_what_the_operators_do_not_take_is_gathered(rules, traffic):
    envs.ASCEND_DISPATCH.set("1")
    assert rules.buffer_for(traffic, 8) is None


def test_a_few_a2s_dispatch_only_if_asked_to():
    assert ON_A2.buffer_for(deepseek(8), 8) is None
    envs.ASCEND_DISPATCH.set("1")
    assert ON_A2.buffer_for(deepseek(8), 8)
    envs.ASCEND_DISPATCH.set("0")
    assert ON_A2.buffer_for(deepseek(16), 8) is None
