"""The core of the parallel layouts. nightly/test_layouts.py and test_nodes.py have the rest."""

import json

import pytest

from tests.e2e import layouts
from tests.e2e.hosts import wait_until
from tests.e2e.layouts import FLAGS, across_nodes

pytestmark = pytest.mark.host_only

EPLB = {"window_size": 4, "step_interval": 6, "num_redundant_experts": 2}


def test_dcp_with_uneven_experts_and_a_killed_rank(start_engine, tiny_model, hosts):
    model = tiny_model("deepseek_v3", n_routed_experts=9, n_group=3)
    with start_engine(model, *FLAGS, "-tp", 2, "-dcp", 2, "-ep", host=hosts[0]) as engine:
        assert "hwplugin uses the peer DCP merge" in engine.log
        assert [len(layers[0]) for layers in engine.ask_workers("local_experts")] == [5, 4]
        layouts.assert_parity(engine, model)
        layouts.assert_matmuls_get_the_merged_heads_apart(engine)
        layouts.assert_multi_token_decode(engine, model)
        layouts.assert_a_fault_ends_everything(engine, hosts, hosts[0].workers()[-1].kill)


def test_data_parallel_experts_across_a_rebalance(start_engine, tiny_model, hosts):
    model = tiny_model("deepseek_v3")
    flags = ("-dp", 2, "-ep", "--api-server-count", 1, "--eplb-config", json.dumps(EPLB))
    with start_engine(model, *FLAGS, *flags, "--enable-eplb", host=hosts[0]) as engine:
        [before] = engine.ask_workers("local_experts")
        layouts.assert_parity(engine, model)
        [after] = engine.ask_workers("local_experts")
        assert any(set(new) - set(old) for old, new in zip(before, after, strict=True))
        assert min(engine.metric_by_engine("request_success_total").values()) > 0
        assert {address for address, _ in hosts[0].listeners()} <= {"127.0.0.1", hosts[0].address}


def test_two_hosts_and_a_killed_rank(start_engine, start_node, tiny_model, hosts):
    head, other = hosts
    model = tiny_model("deepseek_v3")
    flags = (*FLAGS, "-tp", 2, "-dcp", 2, "-ep")
    start_node(model, *flags, *across_nodes(head, 1), host=other)
    with start_engine(model, *flags, *across_nodes(head, 0), host=head) as engine:
        assert "spans nodes" in engine.log
        assert "hwplugin uses the a2a DCP merge" in engine.log
        assert [len(host.workers()) for host in hosts] == [1, 1]
        stores = {address for address, port in head.listeners() if port == layouts.MASTER_PORT}
        assert stores == {head.address}
        layouts.assert_parity(engine, model)
        layouts.assert_matmuls_get_the_merged_heads_apart(engine)
        layouts.assert_a_fault_ends_everything(engine, hosts, other.workers()[0].kill)


def test_nodes_that_disagree_say_on_what(start_node, tiny_model, hosts):
    head, other = hosts
    model = tiny_model("deepseek_v3")
    nodes = [
        start_node(model, *FLAGS, "-tp", 2, *across_nodes(head, 0), host=head),
        start_node(
            model, *FLAGS, "-pp", 2, *across_nodes(head, 1), host=other, HWPLUGIN_DCP_MERGE="a2a"
        ),
    ]
    assert wait_until(lambda: all(node.process.poll() for node in nodes), 180)
    for node in nodes:
        assert "HWPLUGIN_DCP_MERGE is auto on rank 0 but a2a on rank 1" in node.log
        assert "--tensor-parallel-size is 2 on rank 0 but 1 on rank 1" in node.log
        assert "Loading weights" not in node.log
