"""The parts of KV transfer that need no engine. tests/e2e/nightly/test_transfer.py has the rest."""

import json
import socket
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.config import KVTransferConfig

from hwplugin.common.transfer import agent, params, scheduler, settings
from hwplugin.common.transfer.blocks import BufferedLayer
from hwplugin.errors import BadInputError, CommunicationError, InstallationError
from hwplugin.hardware import ascend
from hwplugin.hardware.records import Backend
from hwplugin.topology import support
from hwplugin.topology.usage import Usage
from tests.ut.topology.configs import HYBRID, MLA, verdict

BLOCKS, HEADS, TOKENS, KEY, VALUE = 5, 2, 8, 4, 2
WIDTH = KEY + VALUE
VALUES = torch.arange(BLOCKS * HEADS * TOKENS * WIDTH).float().view(BLOCKS, HEADS, TOKENS, WIDTH)
IDS = torch.tensor([3, 1])
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
HANDED_OVER = {
    "do_remote_prefill": True,
    "do_remote_decode": False,
    "remote_block_ids": [[4, 7]],
    "remote_engine_id": "engine",
    "remote_request_id": "request",
    "remote_host": "127.0.0.1",
    "remote_port": 5600,
    "tp_size": 2,
    "remote_num_tokens": 200,
    "remote_lease_extension": None,
}


def by_token():
    cache = torch.zeros(BLOCKS, TOKENS, HEADS, WIDTH).transpose(1, 2)
    return BufferedLayer(object(), cache, BLOCKS), lambda: cache


def by_head_in_small_pages():
    pages = torch.zeros(2 * BLOCKS, HEADS, TOKENS // 2, WIDTH)
    layer = BufferedLayer(object(), pages, BLOCKS)
    return layer, lambda: torch.cat((pages[::2], pages[1::2]), dim=2)


def in_two_parts_with_moved_columns():
    parts = [torch.zeros(BLOCKS, TOKENS, HEADS, width) for width in (KEY, VALUE)]
    impl = SimpleNamespace(cache_parts=lambda _: parts, cache_columns=lambda: [0, 1, 2, 4, 5, 3])
    layer = BufferedLayer(SimpleNamespace(impl=impl), VALUES, BLOCKS)
    return layer, lambda: torch.cat(parts, -1)[..., [0, 1, 2, 5, 3, 4]].transpose(1, 2)


@pytest.mark.parametrize(
    "layout", [by_token, by_head_in_small_pages, in_two_parts_with_moved_columns]
)
def test_every_layout_takes_and_gives_the_same_bytes(layout):
    layer, read_cache = layout()
    expected = torch.zeros_like(VALUES)
    expected[IDS] = VALUES[IDS]
    assert layer.buffer.is_contiguous()
    layer.buffer.copy_(VALUES)
    layer.load(IDS, IDS)
    assert torch.equal(read_cache(), expected)
    layer.buffer.fill_(-1)
    layer.save(IDS, IDS)
    assert torch.equal(layer.buffer[IDS], VALUES[IDS])
    assert (layer.buffer[[0, 2, 4]] == -1).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"do_remote_prefill": False, "remote_port": "unused"}, None),
        ({"remote_block_ids": []}, "a bad remote_block_ids"),
        ({"remote_block_ids": [[]]}, "a bad remote_block_ids"),
        ({"remote_block_ids": [[1.5]]}, "a bad remote_block_ids"),
        ({"remote_request_id": 3}, "a bad remote_request_id"),
        ({"remote_port": 70000}, "a bad remote_port"),
        ({"tp_size": 10**9}, "a bad tp_size"),
        ({"remote_prefill_cached_tokens": -1}, "a bad remote_prefill_cached_tokens"),
        ({"remote_blocks_expiry_time": float("nan")}, "a bad remote_blocks_expiry_time"),
        ({"mrope_position_delta": -20}, None),
        ({"mrope_position_delta": 10**12}, "a bad mrope_position_delta"),
        ({"remote_num_tokens": 201}, "holds 201 tokens, and this prompt has 200"),
        ({"do_remote_decode": True, "do_remote_prefill": False}, "both to fetch"),
    ],
)
def test_a_requests_parameters(change, cause):
    found = params.objection(HANDED_OVER | change, prompt_tokens=200)
    assert cause in found if cause else found is None


def refusals(device, config, *flags, model=MLA):
    words = ("--kv-transfer-config", json.dumps(config, separators=(",", ":")), *flags)
    problems = verdict(model, device, " ".join(words)).problems
    return " ".join(problem.message for problem in problems if problem.rule == "backend")


def with_extra(**extra):
    return NIXL | {"kv_connector_extra_config": extra}


@pytest.mark.parametrize("device", ["host", "ascend-910b"])
@pytest.mark.parametrize(
    "config",
    [
        NIXL | {"kv_connector": "MooncakeConnector"},
        NIXL | {"kv_connector": "NixlPushConnector"},
        NIXL | {"kv_connector_module_path": "another.module"},
        with_extra(connectors=[NIXL]) | {"kv_connector": "MultiConnector"},
        with_extra(transfer_mode="push"),
        with_extra(bidirectional_kv_xfer=True),
        with_extra(hwplugin_block_format=2),
    ],
)
def test_only_cuda_has_vllms_other_connectors(device, config):
    assert support.KV_TRANSFER.name in refusals(device, config)
    assert refusals(device, NIXL) == refusals("h200", config) == ""


@pytest.mark.parametrize(
    ("model", "flags"), [(MLA, ("--kv-cache-dtype", "fp8")), (HYBRID, ())], ids=["fp8", "hybrid"]
)
def test_what_the_block_format_lacks_is_refused_wherever_it_is_used(model, flags):
    feature = support.OTHER_BLOCK_TRANSFER.name
    assert feature in refusals("host", NIXL, *flags, model=model)
    assert feature in refusals("h200", with_extra(hwplugin_block_format=1), *flags, model=model)
    assert refusals("h200", NIXL, *flags, model=model) == ""


def test_offloading_is_refused_beside_nixl_too():
    assert support.KV_TRANSFER.name in refusals("host", NIXL, "--kv-offloading-size", "1")


def test_a_310p_transfers_nothing():
    usage = Usage(transfers_cache=True, transfers_blocks=True)
    assert support.refused(usage, ascend.ATLAS_310P) == [support.BLOCK_TRANSFER]


def test_a_missing_package_is_named_with_its_remedy(monkeypatch):
    monkeypatch.delitem(sys.modules, "nixl", raising=False)
    monkeypatch.setattr(sys, "path", [])
    config = SimpleNamespace(kv_transfer_config=KVTransferConfig(**NIXL, kv_buffer_device="cpu"))
    with pytest.raises(InstallationError, match="pip install nixl"):
        settings.adopt_connector(config, Backend.HOST)


def test_a_side_channel_that_another_engine_has_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        pytest.raises(CommunicationError, match="its own VLLM_NIXL_SIDE_CHANNEL_PORT"),
    ):
        scheduler._refuse_busy_port(*other.getsockname())


def test_ucx_gets_the_nodes_interface_and_rdma_ports_unless_the_user_chose(tmp_path, monkeypatch):
    for name in ("UCX_NET_DEVICES", "UCX_TLS", "VLLM_HOST_IP"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.2")
    assert agent.ucx_settings(tmp_path) == {"UCX_NET_DEVICES": "lo,mlx5_0:1", "UCX_TLS": "^sm"}
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "no..name")
    with pytest.raises(BadInputError, match="or set UCX_NET_DEVICES"):
        agent.ucx_settings(tmp_path)
    monkeypatch.setenv("UCX_NET_DEVICES", "ib0")
    monkeypatch.setenv("UCX_TLS", "rc")
    assert agent.ucx_settings(tmp_path) == {"UCX_NET_DEVICES": "ib0", "UCX_TLS": "rc"}
