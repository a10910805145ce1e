"""Latency under a load: the laws that it must keep, and how the commands take and show it."""

import itertools
import json
import math
import random

import pytest

from hwplugin import check, plan
from hwplugin.errors import BadInputError
from hwplugin.topology.estimates.load import Load
from hwplugin.topology.serving.layout import Layout
from tests.ut.topology.configs import (
    AWQ,
    BLOCK_FP8,
    DENSE,
    INVENTED,
    MLA,
    MOE,
    make_judge,
    quantised,
)
from tests.ut.topology.test_ascend import V3

MTP = "--spec-method mtp --spec-tokens 1"
LENGTHS = ("--input-len", 2000, "--output-len", 500)


def replica(config, load, device="h100-80gb", flags="", **layout):
    judge = make_judge(config, device, flags, replicas=1)
    verdict = judge.judge(Layout(**layout))
    assert verdict.works, verdict.problems
    return judge.roofline(verdict).under(load)


def latency(*arguments, **layout):
    return replica(*arguments, **layout).latency()


def rises(values):
    return all(after > before for before, after in itertools.pairwise(values))


def test_more_clients_trade_latency_for_throughput():
    found = [latency(DENSE, Load(max_concurrency=clients)) for clients in (1, 4, 16, 64, 256)]
    assert rises(one.tpot_seconds for one in found)
    assert rises(one.ttft_seconds for one in found)
    assert rises(one.output_tokens_per_s for one in found)


def test_clients_beyond_max_num_seqs_only_wait():
    full, beyond = (
        latency(DENSE, Load(max_concurrency=clients), flags="--max-num-seqs 8")
        for clients in (8, 24)
    )
    assert (beyond.running, beyond.tpot_seconds) == (8, full.tpot_seconds)
    assert beyond.output_tokens_per_s == full.output_tokens_per_s
    waited = beyond.ttft_seconds - full.ttft_seconds
    assert waited == pytest.approx(2 * full.request_seconds, rel=0.15)


def test_the_cache_limits_the_requests_that_run():
    load = Load(20_000, 4000, max_concurrency=100)
    found = latency(DENSE, load, flags="--kv-cache-memory-bytes 8G")
    token_bytes = 10 * 2 * 8 * 128 * 2
    assert found.running == pytest.approx((8 << 30) / token_bytes / 22_000, rel=0.02)


def test_a_prompts_time_grows_faster_than_its_length():
    short, long = (latency(DENSE, Load(tokens, 10)).ttft_seconds for tokens in (8000, 32_000))
    assert long > 6 * short


def test_a_rate_is_served_up_to_the_capacity():
    most = replica(DENSE, Load()).most_requests_per_s()
    found = [latency(DENSE, Load(request_rate=most * use)) for use in (0.1, 0.5, 0.9, 1.5)]
    assert [one.keeps_up for one in found] == [True, True, True, False]
    assert rises(one.ttft_seconds for one in found)
    assert found[1].output_tokens_per_s == pytest.approx(most * 0.5 * 128)
    assert found[3].output_tokens_per_s == pytest.approx(most * 128, rel=0.05)


def test_the_running_requests_follow_littles_law():
    found = latency(DENSE, Load(1000, 1000, request_rate=5))
    assert found.running == pytest.approx(5 * found.request_seconds, rel=0.02)


def test_few_clients_hold_a_rate_back():
    alone = latency(DENSE, Load(max_concurrency=2))
    limited = latency(DENSE, Load(max_concurrency=2, request_rate=1000))
    assert (limited.output_tokens_per_s, limited.keeps_up) == (alone.output_tokens_per_s, False)
    slow = latency(DENSE, Load(max_concurrency=2, request_rate=0.5))
    assert (slow.output_tokens_per_s, slow.keeps_up) == (64, True)


@pytest.mark.parametrize(
    ("device", "settings", "is_faster"),
    [("h100-80gb", BLOCK_FP8, True), ("a100-80gb", BLOCK_FP8, False), ("h100-80gb", AWQ, False)],
)
def test_only_formats_that_the_card_multiplies_speed_up_prompts(device, settings, is_faster):
    wide = DENSE | {"hidden_size": 8192, "intermediate_size": 28_672}
    plain, small = (
        latency(config, Load(4000, 100), device) for config in (wide, quantised(wide, settings))
    )
    assert small.tpot_seconds < 0.8 * plain.tpot_seconds
    assert (small.ttft_seconds < 0.7 * plain.ttft_seconds) == is_faster


def test_mtp_lowers_tpot_at_low_load():
    fp8 = quantised(V3, BLOCK_FP8)
    plain, drafted = (latency(fp8, Load(), "h200", flags, tp=8) for flags in ("", MTP))
    print(f"{plain.tpot_seconds * 1000:.2f} ms, with MTP {drafted.tpot_seconds * 1000:.2f}")
    assert 0.5 < drafted.tpot_seconds / plain.tpot_seconds < 0.8


@pytest.mark.parametrize("flags", ["", "--all2all-backend deepep_high_throughput"])
def test_wide_ep_beats_replicas_at_high_load_and_not_at_low(flags):
    def on_32_h200(clients):
        fp8 = quantised(V3, BLOCK_FP8)
        wide = latency(fp8, Load(2000, 1000, clients), "h200", flags, dp=32, ep=True)
        each = latency(fp8, Load(2000, 1000, clients // 4), "h200", tp=8)
        print(f"{wide.output_tokens_per_s:,.0f} against {4 * each.output_tokens_per_s:,.0f}")
        return wide.output_tokens_per_s / (4 * each.output_tokens_per_s)

    assert on_32_h200(8192) > 1.3
    assert on_32_h200(32) < 1


def test_ascend_is_slower_without_graphs():
    graphs, eager = (latency(MOE, Load(), "ascend-910b", one) for one in ("", "--enforce-eager"))
    assert eager.tpot_seconds > 3 * graphs.tpot_seconds
    assert eager.ttft_seconds == graphs.ttft_seconds


def test_any_load_gives_finite_figures():
    draw = random.Random(0)
    layouts = ({}, {"tp": 2}, {"pp": 2}, {"tp": 2, "pp": 2})
    for _ in range(150):
        config = draw.choice([DENSE, MOE, MLA, INVENTED["hybrid"], INVENTED["sparse"]])
        layout = draw.choice(layouts) | ({"dp": 2, "ep": True} if config is MOE else {})
        load = Load(
            draw.choice([1, 7, 3000, 30_000]),
            draw.choice([1, 2, 2000]),
            draw.choice([None, 1, 3, 1_000_000]),
            draw.choice([None, 1e-6, 2, 1e8, math.inf]),
        )
        found = latency(config, load, "h200", **layout)
        figures = (found.ttft_seconds, found.tpot_seconds, found.output_tokens_per_s)
        assert all(0 < figure < math.inf for figure in figures), (config, layout, load)


def test_the_load_is_on_one_replica_and_only_there_when_asked(hwplugin, save):
    words = ("check", save(DENSE), "--device", "h200", "--json")
    assert "load" not in json.loads(hwplugin(*words)[1])
    one, many = (
        json.loads(hwplugin(*words, *LENGTHS, "--max-concurrency", 16, "--nodes", nodes)[1])
        for nodes in (1, 4)
    )
    assert (one["replicas"], many["replicas"]) == (8, 32)
    assert one["load"] == many["load"]
    figures = one["load"]
    seconds = (figures["ttft_ms"] + 499 * figures["tpot_ms"]) / 1000
    assert figures["output_tokens_per_s"] == pytest.approx(16 * 500 / seconds, rel=0.05)
    same = check(save(DENSE), "h200", input_len=2000, output_len=500, max_concurrency=16)
    assert same.to_dict() == one


def test_each_speed_says_what_it_is_for(hwplugin, save):
    words = ("check", save(DENSE), "--device", "h200")
    speed = check(save(DENSE), "h200").estimated_tokens_per_s
    assert speed.cluster == pytest.approx(8 * speed.replica, abs=8)
    printed = hwplugin(*words)[1]
    assert f"{speed.replica:,} for one replica when it is full" in printed
    assert f"{speed.cluster:,} for the 8 replicas" in printed
    assert "the median error is" in printed
    printed = hwplugin(*words, *LENGTHS, "--request-rate", 3)[1]
    assert "one replica, with 3 request(s) a second, of 2,000 tokens in and 500 out" in printed


def test_an_overload_is_named_and_ranks_last(hwplugin, save):
    words = (save(DENSE), "--device", "h200", *LENGTHS, "--request-rate", 5000)
    status, printed, _ = hwplugin("check", *words)
    assert status == 0
    assert "A replica does not keep up" in printed
    assert "growing" in hwplugin("plan", *words)[1]
    one_card = replica(DENSE, Load(2000, 500), "h200").most_requests_per_s()
    ranked = plan(save(DENSE), "h200", input_len=2000, output_len=500, request_rate=1.5 * one_card)
    keep_up = [layout.load.keeps_up for layout in ranked.layouts]
    assert keep_up == sorted(keep_up, reverse=True)
    assert set(keep_up) == {True, False}


@pytest.mark.parametrize(
    ("device", "arguments", "words"),
    [
        ("rtx-4090", [], "None ran on rtx-4090"),
        ("ascend-910b", [], "Some figures of ascend-910b are uncertain"),
        ("host", [], "are assumed, and may be off by several times"),
        ("h200", ["--enable-lora"], "and LoRA adapters"),
        ("h200", ["-pp", "2"], "have nothing on PP"),
    ],
)
def test_what_is_uncertain_or_left_out_has_a_note(save, device, arguments, words):
    small = DENSE | {"num_hidden_layers": 2}
    notes = check(save(small), device, arguments=arguments, max_concurrency=4).notes
    assert words in " ".join(notes)


def test_a_request_beyond_the_context_is_a_problem(save):
    found = check(save(DENSE), "h200", max_model_len=2048, input_len=2000, output_len=500)
    [problem] = found.problems
    assert (problem.rule, found.load) == ("load", None)
    assert "longer than the 2,048 that --max-model-len allows" in problem.message


@pytest.mark.parametrize(
    "load",
    [
        {"input_len": 0},
        {"output_len": -1},
        {"input_len": 1.5},
        {"max_concurrency": True},
        {"max_concurrency": 10**7},
        {"request_rate": 0},
        {"request_rate": math.nan},
        {"request_rate": "5"},
    ],
    ids=str,
)
def test_a_bad_load_is_named(save, load):
    with pytest.raises(BadInputError, match=next(iter(load))):
        check(save(DENSE), "h200", **load)


@pytest.mark.parametrize(
    ("device", "flags", "has_graphs"),
    [
        ("h200", "-cc.cudagraph_mode NONE", False),
        ("h200", "-O0", False),
        ("h200", "-O0 -cc.cudagraph_mode FULL", True),
        ("h200", "--compilation-config $UNSET", True),
        ("ascend-910b", """--compilation-config '{"cudagraph_mode": "none"}'""", False),
        ("ascend-910b", "-O0", True),
    ],
)
def test_every_way_to_turn_graphs_off_counts(save, device, flags, has_graphs):
    def load(words):
        return check(f"vllm serve {save(DENSE)} {words}", device, max_concurrency=1).load

    assert load("") != load("--enforce-eager")
    assert load(flags) == load("" if has_graphs else "--enforce-eager")
