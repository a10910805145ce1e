"""Prefill and decode apart: the saved plans, the estimates, and the weighing against replicas."""

import json
import math

import pytest

import hwplugin as api
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import load_plan
from tests.ut.topology.configs import DENSE, MLA, SLIDING

# The shapes of Qwen3-32B.
LARGE = DENSE | {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
}
LENGTHS = {"input_len": 4096, "output_len": 500}
ONE_EACH = {"tp": 1, "prefill_replicas": 1, "decode_replicas": 1}
NPU = "ascend-910b"


@pytest.fixture
def model(save):
    return save(LARGE)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "plan.json"


def saved_format(output):
    return json.loads(output.read_text())["format_version"]


def test_a_role_of_one_replica_each_shares_a_node(hwplugin, model, output):
    status, out, _ = hwplugin(
        *("plan", model, "--device", "h200", "--output", output, "--max-num-seqs", 32),
        *("--prefill-replicas", 1, "--prefill-args", "-tp 2 --max-num-seqs 4"),
        *("--decode-replicas", 1, "--decode-args", "-tp 4"),
    )
    assert status == 0
    assert "No measurement backs" in out
    prefill, decode = load_plan(output).roles
    devices = [[share.devices for share in one.placement().shares()] for one in (prefill, decode)]
    assert devices == [[(0, 1)], [(4, 5, 6, 7)]]
    assert (prefill.first_node, decode.first_node, prefill.port, decode.port) == (0, 0, 8000, 8001)

    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    read = [
        parser.parse_args(
            ["serve", one.model, *one.placement().layout.flags(), *one.serve_arguments]
        )
        for one in (prefill, decode)
    ]
    assert [
        (one.kv_transfer_config.kv_role, one.tensor_parallel_size, one.max_num_seqs) for one in read
    ] == [("kv_producer", 2, 4), ("kv_consumer", 4, 32)]


def test_each_role_can_have_its_own_nodes_and_port(model, output):
    api.plan(
        *(model, "h200"),
        **{"nodes": 5, "prefill_nodes": 2, "decode_device": "h20", "output": output},
        decode_args=["--port", "9000"],
    )
    assert [
        (one.device, one.first_node, one.nodes, one.port) for one in load_plan(output).roles
    ] == [("h200", 0, 2, 8000), ("h20", 2, 3, 9000)]


def test_only_a_split_that_was_asked_for_is_saved(model, output):
    """With these targets, prompts between the steps of decoding cost plain replicas dearly."""
    demand = {"request_rate": 100, **LENGTHS, "output": output}
    plain = api.size(model, "h200", **demand, tpot_ms=12, split="never")
    before = output.read_text()
    compared = api.size(model, "h200", **demand, tpot_ms=12)
    assert (plain.split, compared.split.is_better, compared.split.chosen) == (None, True, False)
    assert (compared.options, output.read_text()) == (plain.options, before)
    assert saved_format(output) == 1

    assert api.size(model, "h200", **demand, tpot_ms=12, split="auto").split.chosen
    assert load_plan(output).nodes == compared.split.apart.nodes < plain.options[0].nodes

    demand["request_rate"] = 1  # one node either way
    assert not api.size(model, "h200", **demand, split="auto").split.chosen
    assert saved_format(output) == 1
    api.size(model, "h200", **demand, split="always")
    assert saved_format(output) == 2


def test_plan_compares_only_under_a_load_and_still_saves_plain_replicas(model, output):
    assert api.plan(model, "h200").split is None
    assert api.plan(model, "h200", replicas=2, **LENGTHS).split is None
    asked = {"tp": 1, **LENGTHS, "max_concurrency": 16, "output": output}
    result = api.plan(model, "h200", **asked)
    assert saved_format(output) == 1
    split, best = result.split, result.layouts[0]
    assert split.apart.load.max_concurrency == 16 * best.replicas
    assert (split.plain.load.ttft_ms, split.plain.load.tpot_ms) == (
        best.load.ttft_ms,
        best.load.tpot_ms,
    )


@pytest.mark.parametrize(("clients", "is_chosen"), [(1, False), (32, True)])
def test_plan_takes_the_split_where_it_is_quicker(model, output, clients, is_chosen):
    load = {**LENGTHS, "max_concurrency": clients}
    wishes = {"tp": 2, "nodes": 2, "objective": "latency", "split": "auto", "output": output}
    split = api.plan(model, "h200", **load, **wishes, decode_args="-tp 4" * is_chosen).split
    seconds = [one.load.ttft_ms + 499 * one.load.tpot_ms for one in (split.apart, split.plain)]
    assert split.chosen == (seconds[0] < seconds[1] / 1.05) == is_chosen
    assert saved_format(output) == 1 + is_chosen


@pytest.mark.parametrize(("input_len", "output_len"), [(8000, 50), (4096, 500), (200, 4000)])
@pytest.mark.parametrize("nodes", [1, 3])
def test_no_other_ratio_carries_more(model, input_len, output_len, nodes):
    asked = {"tp": 2, "nodes": nodes, "input_len": input_len, "output_len": output_len}
    asked["request_rate"] = 0.01
    best = api.plan(model, "h200", **asked, split="always").split
    others = (api.plan(model, "h200", **asked, prefill_replicas=n) for n in range(1, 4 * nodes))
    rates = [one.split.apart.most_requests_per_s for one in others if one.split.apart]
    assert best.apart.most_requests_per_s == max(rates) > min(rates)


def test_a_decode_replica_does_not_wait_for_prompts(model):
    """In a plain replica, a long prompt slows the others down far more than its cache does."""
    load = {"input_len": 8000, "output_len": 100}
    alone = api.check(model, "h200", **load).load
    mixed = api.check(model, "h200", **load, request_rate=0.6).load
    two_nodes = {"devices_per_node": 1, "nodes": 2}
    apart = api.plan(model, "h200", **load, request_rate=0.3, **ONE_EACH, **two_nodes).split.apart
    assert apart.load.request_rate == mixed.request_rate
    assert alone.tpot_ms < apart.load.tpot_ms < 1.1 * alone.tpot_ms < mixed.tpot_ms / 1.5


def over_a_network(save, tmp_path, config, gb_per_s, **asked):
    device = {"backend": "cuda", "capability": 90, "memory_gib": 140, "tflops": 900}
    device |= {"memory_gb_per_s": 4800, "devices_per_node": 1, "network_gb_per_s": gb_per_s}
    folder = save(config)
    save(device, "device.json")
    asked = {**LENGTHS, **ONE_EACH, "nodes": 2, "request_rate": 0.001} | asked
    return api.plan(folder, tmp_path / "device.json", **asked).split


@pytest.mark.parametrize(
    ("config", "size"),
    [(LARGE, 4096 * 64 * 8 * 256 * 2), (MLA | {"num_hidden_layers": 61}, 4096 * 61 * 576 * 2)],
)
def test_the_first_token_waits_for_the_transfer(save, tmp_path, config, size):
    fast, slow = (over_a_network(save, tmp_path, config, speed) for speed in (125, 12.5))
    assert slow.transfer.bytes == size
    assert 1 <= slow.transfer.link_ms / (size / 12.5e6) < 2.5
    later = slow.apart.load.ttft_ms - fast.apart.load.ttft_ms
    assert later == pytest.approx(0.9 * slow.transfer.link_ms, abs=0.3)
    assert (slow.transfer.host_copies_ms, slow.decode.host_buffer_gib) == (0, 0)


def test_a_slow_link_limits_the_rate(save, tmp_path):
    split = over_a_network(save, tmp_path, LARGE, 0.1, request_rate=1)
    assert split.apart.most_requests_per_s == pytest.approx(1000 / split.transfer.link_ms, rel=0.02)
    assert not split.apart.load.keeps_up


@pytest.mark.parametrize(
    "arrivals",
    [
        {"request_rate": math.inf},
        {"request_rate": 1e8},
        {"request_rate": 1e-6},
        {"max_concurrency": 1_000_000},
        {"max_concurrency": 3, "request_rate": 50},
        {"max_concurrency": 3, "input_len": 1, "output_len": 1},
    ],
)
def test_no_load_gives_more_than_a_split_carries(model, arrivals):
    split = api.plan(model, "h200", tp=2, **(LENGTHS | arrivals)).split
    load = split.apart.load
    assert load.output_tokens_per_s <= 1.001 * split.apart.most_requests_per_s * load.output_len
    assert split.transfer.link_ms < load.ttft_ms < math.inf


def test_size_meets_the_targets_with_no_node_to_spare(model):
    demand = {"request_rate": 100, **LENGTHS, "tpot_ms": 15, "ttft_ms": 400, "split": "always"}
    prices = {"h200": 3, "h20": 1}
    split = api.size(model, "h200", **demand, decode_device="h20", price=prices).split
    load = split.apart.load
    assert (load.tpot_ms <= 15, load.ttft_ms <= 400) == (True, True)
    assert split.apart.most_requests_per_s * 0.8 >= 100
    assert split.apart.cost_per_hour == 8 * (3 * split.prefill.nodes + split.decode.nodes)

    nodes = api.size(model, "h200", **demand).split.apart.nodes
    fewer = api.size(model, "h200", **demand, nodes=nodes - 1).split
    assert (fewer.apart, fewer.problems[0].rule) == (None, "load")


@pytest.mark.parametrize(
    ("words", "rule", "cause"),
    [
        (("--decode-args", "-tp 2 -pp 2"), "transfer_pipeline", "As decode, TP2+PP2"),
        (("--decode-args", "--kv-cache-dtype fp8"), "pair_cache", "--kv-cache-dtype"),
        (("--split", "always", "-tp", 8), "geometry", "1 node(s) do not hold"),
        (("--prefill-replicas", 9), "geometry", "9 prefill replica(s)"),
        (("--decode-device", "rtx-4090", "-tp", 1), "memory", "As decode"),
    ],
)
def test_a_split_that_cannot_work_saves_nothing(hwplugin, model, output, words, rule, cause):
    asked = ("plan", model, "--device", "h200", "--output", output, *words)
    status, out, _ = hwplugin(*asked, "--json")
    (problem,) = json.loads(out)["split"]["problems"]
    assert (status, problem["rule"], output.exists()) == (1, rule, False)
    assert cause in problem["message"]
    assert problem["message"] in hwplugin(*asked)[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": True}, "split is True"),
        ({"split": "never", "decode_nodes": 1}, "rules out"),
        ({"prefill_nodes": 0}, "prefill_nodes is 0"),
        ({"prefill_nodes": 2, "nodes": 2}, "they need 3"),
        ({"prefill_nodes": 1, "decode_nodes": 1, "nodes": 3}, "they need 2"),
        ({"decode_device": "h2000"}, "no device named"),
        ({"decode_args": "--dtype 'half"}, "--decode-args cannot be read"),
        ({"decode_args": 4}, "--decode-args is a"),
        ({"decode_args": "--max-num-sequences 4"}, "no flag"),
        ({"decode_args": "--api-key k", "output": "unwritten.json"}, "secret"),
        ({"decode_args": "--kv-transfer-config.kv_role kv_both"}, "itself"),
        ({"split": "auto", "replicas": 2}, "plain replicas"),
        ({"split": "auto", "node_ram_gib": -1}, "node_ram_gib"),
        ({"prefil_nodes": 1}, "Did you mean prefill_nodes"),
    ],
)
def test_bad_input_names_its_cause(model, options, cause):
    with pytest.raises(BadInputError, match=cause):
        api.plan(model, "h200", **options)


def test_size_takes_no_count_for_a_role(model):
    with pytest.raises(BadInputError, match="each role's nodes"):
        api.size(model, "h200", request_rate=1, **LENGTHS, decode_replicas=2)


def test_vllms_abbreviation_of_dcp_is_still_that(hwplugin, save):
    out = hwplugin("plan", save(MLA), "--device", "h200", "-tp", 4, "--decode", 2, "--json")[1]
    assert json.loads(out)["layouts"][0]["dcp"] == 2


def test_two_host_replicas_share_one_machine(hwplugin, save, output):
    small = save(DENSE | {"num_hidden_layers": 1, "vocab_size": 1024})
    device = {"backend": "host", "memory_gib": 8, "memory_gb_per_s": 50, "tflops": 1}
    save(device | {"devices_per_node": 1}, "cpu.json")
    asked = ("plan", small, "--device", small / "cpu.json", "--split", "always", "--output", output)
    assert hwplugin(*asked)[0] == 0
    plan = load_plan(output)
    assert plan.nodes == 1
    assert [(one.replicas, one.layout.tp, one.device_order, one.port) for one in plan.roles] == [
        (1, 1, (0,), 8000),
        (1, 1, (1,), 8001),
    ]
    # Each worker's half of the RAM holds this cache, but not its buffer too.
    status, out, _ = hwplugin(*asked, "--kv-cache-memory-bytes", "2G")
    assert (status, "4.0 GiB in all" in out) == (1, True)


def test_a_pair_of_two_vendors_counts_its_host_buffers(model, output):
    asked = {"tp": 4, **LENGTHS, "request_rate": 0.001, "output": output}
    direct = api.plan(model, "h200", **asked, prefill_nodes=1).split
    split = api.plan(model, "h200", **asked, decode_device=NPU).split
    for role in (split.prefill, split.decode):
        assert role.host_buffer_gib == pytest.approx(8 * role.kv_cache_gib, abs=0.01)
    assert split.transfer.host_copies_ms > 0 == direct.transfer.host_copies_ms
    prefill, decode = load_plan(output).roles
    assert (prefill.backend, decode.backend, decode.first_node) == ("cuda", "ascend", 1)
    assert "--block-size" in prefill.serve_arguments

    asked |= {"decode_device": NPU, "node_ram_gib": split.prefill.host_buffer_gib - 1}
    assert api.plan(model, "h200", **asked).split.problems[0].rule == "host_buffer"
    smaller = "--kv-cache-memory-bytes 20G"
    assert (
        api.plan(model, "h200", **asked, prefill_args=smaller).split.prefill.host_buffer_gib == 160
    )


def test_the_first_token_waits_for_the_host_copies(save, tmp_path):
    device = {"backend": "ascend", "memory_gib": 128, "memory_gb_per_s": 1600, "tflops": 300}
    splits = []
    for pcie in (32, 4):
        save(device | {"pcie_gb_per_s": pcie}, "npu.json")
        asked = {**LENGTHS, "tp": 1, "request_rate": 1e-5, "prefill_nodes": 1}
        splits.append(api.plan(save(LARGE), tmp_path / "npu.json", **asked).split)
    fast, slow = splits
    assert slow.transfer.host_copies_ms > 2 * slow.transfer.bytes / 4e6
    later = slow.apart.load.ttft_ms - fast.apart.load.ttft_ms
    assert later == pytest.approx(slow.transfer.host_copies_ms * 7 / 8, rel=0.01)


def test_a_window_frees_no_blocks_in_our_block_format(save):
    model = save(SLIDING)
    direct, buffered = (
        api.plan(model, "h200", tp=1, prefill_nodes=1, decode_device=device).split.prefill
        for device in ("h200", NPU)
    )
    assert buffered.kv_cache_tokens < 0.8 * direct.kv_cache_tokens


def test_the_search_pairs_no_pipeline_with_dcp(save):
    asked = {"nodes": 2, "prefill_args": "-tp 1 -pp 2", "decode_args": "-tp 8 -dcp 8"}
    assert api.plan(save(MLA), "h200", **asked).split.problems[0].rule == "pair_pipeline"
