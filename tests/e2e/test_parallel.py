"""The core of the parallel layouts. nightly/test_layouts.py and test_nodes.py have the rest."""

import json

import pytest

from tests.e2e import layouts
from tests.e2e.layouts import FLAGS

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
