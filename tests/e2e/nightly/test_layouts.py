"""Parity of every parallel layout within one node."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e import layouts, parity
from tests.e2e.layouts import FLAGS, PROMPTS
from tests.environment import child_environment

pytestmark = pytest.mark.host_only

DCP2 = ("-tp", 2, "-dcp", 2)
BF16_MEAN_TOLERANCE = 0.04


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("deepseek_v3", ("-tp", 2)),
        ("deepseek_v3", ("-tp", 4)),
        ("deepseek_v3", ("-pp", 2)),
        ("deepseek_v3", ("-tp", 2, "-ep")),
        ("deepseek_v3", ("-tp", 4, "-dcp", 4)),
        ("deepseek_v3", ("-tp", 4, "-dcp", 2)),
        ("deepseek_v3", (*DCP2, "-pp", 2)),
        ("deepseek_v3", (*DCP2, "--dcp-q-replicate")),
        ("minimax_m2", ("-tp", 2, "-ep")),
    ],
    ids=str,
)
def test_layout(start_engine, tiny_model, name, flags):
    model = tiny_model(name)
    with start_engine(model, *FLAGS, *flags) as engine:
        layouts.assert_parity(engine, model)


@pytest.mark.parametrize("flags", [("-ep",), (), ("-ep", "-tp", 2)], ids=str)
def test_data_parallel_layout(start_engine, tiny_model, hosts, flags):
    model = tiny_model("deepseek_v3", n_routed_experts=9, n_group=3)
    flags = ("-dp", 2, "--api-server-count", 1, *flags)
    with start_engine(model, *FLAGS, *flags, host=hosts[0]) as engine:
        layouts.assert_parity(engine, model)
        assert min(engine.metric_by_engine("request_success_total").values()) > 0


@pytest.mark.parametrize(
    ("merge", "interleave"), [("a2a", 1), ("ag_rs", 1), ("peer", 1), ("peer", 4), ("a2a", 16)]
)
def test_each_dcp_merge(start_engine, tiny_model, merge, interleave):
    model = tiny_model("deepseek_v3")
    flags = (*DCP2, "--cp-kv-cache-interleave-size", interleave)
    with start_engine(model, *FLAGS, *flags, HWPLUGIN_DCP_MERGE=merge) as engine:
        assert f"hwplugin uses the {merge} DCP merge" in engine.log
        layouts.assert_parity(engine, model)
        layouts.assert_matmuls_get_the_merged_heads_apart(engine)
        layouts.assert_multi_token_decode(engine, model)


def test_vllms_merge_has_parity_and_shows_the_fault(start_engine, tiny_model):
    model = tiny_model("deepseek_v3")
    with start_engine(model, *FLAGS, *DCP2, HWPLUGIN_DCP_MERGE="vllm") as engine:
        layouts.assert_parity(engine, model)
        seen = layouts.watched_matmuls(engine)
    assert {matmul["side"] for matmul in seen if not matmul["apart"]} == {"query", "value"}


def test_the_route_around_combine(start_engine, tiny_model):
    model = tiny_model("deepseek_v3")
    with start_engine(model, *FLAGS, *DCP2, "--dcp-comm-backend", "a2a") as engine:
        layouts.assert_parity(engine, model)
        # From eight tokens a step, the projection comes before the merge.
        eight = parity.random_prompts([3] * 8, 512)
        parity.assert_parity(parity.load_reference(model), engine.greedy(eight, 30))
        seen = layouts.watched_matmuls(engine, eight, 30)
    assert max(matmul["tokens"] for matmul in seen) == 8
    assert all(matmul["apart"] for matmul in seen)


def test_dcp_on_the_triton_kernels(start_engine, tiny_model):
    model = tiny_model("deepseek_v3")
    settings = {"HWPLUGIN_MLA_BACKEND": "triton", "HWPLUGIN_DCP_MERGE": "a2a"}
    with start_engine(model, *FLAGS, *DCP2, **settings) as engine:
        layouts.assert_parity(engine, model, new_tokens=4)
        layouts.assert_multi_token_decode(engine, model)


def test_dcp_in_bfloat16(start_engine, tiny_model):
    model = tiny_model("deepseek_v3")
    with start_engine(model, *FLAGS, *DCP2, "--dtype", "bfloat16") as engine:
        reference = parity.load_reference(model)
        parity.assert_close_on_average(engine, reference, PROMPTS, 20, BF16_MEAN_TOLERANCE)


def test_a_rebalance_moves_experts_between_ranks(start_engine, tiny_model):
    model = tiny_model("deepseek_v3")
    eplb = ("--enable-eplb", "--eplb-config", json.dumps({"window_size": 4, "step_interval": 6}))
    with start_engine(model, *FLAGS, "-tp", 2, "-ep", *eplb) as engine:
        before = engine.ask_workers("local_experts")
        layouts.assert_parity(engine, model)
        after = engine.ask_workers("local_experts")
    for layer in range(2):
        assert sorted(before[0][layer] + before[1][layer]) == sorted(
            after[0][layer] + after[1][layer]
        )
    assert any(set(new) & set(old) for new, old in zip(after[0], before[1], strict=True))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.parametrize("merge", ["peer", "a2a"])
def test_killing_the_rank_that_answers(start_engine, tiny_model, hosts, merge, start_method):
    settings = {"HWPLUGIN_DCP_MERGE": merge, "VLLM_WORKER_MULTIPROC_METHOD": start_method}
    model = tiny_model("deepseek_v3")
    with start_engine(model, *FLAGS, *DCP2, host=hosts[0], **settings) as engine:
        layouts.assert_a_fault_ends_everything(engine, hosts, hosts[0].workers()[0].kill)


def test_bench_dcp_prints_json_alone():
    command = [Path(sys.executable).with_name("hwplugin"), "bench", "dcp", "--json", "--tokens=2"]
    environment = child_environment(HWPLUGIN_BACKEND="host")
    report = json.loads(subprocess.check_output([*command, "--rounds=1"], env=environment))
    assert [row["merge"] for row in report["results"]] == ["vllm", "a2a", "ag_rs", "peer"]
