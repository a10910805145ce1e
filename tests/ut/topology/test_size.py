"""`hwplugin size` and `hwplugin models`."""

import json

import pytest

from hwplugin import check, models, plan, size
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import load_plan
from hwplugin.topology.sizing import MOST_USE
from tests.ut.topology.configs import DENSE, MLA

MODEL = DENSE | {"hidden_size": 5120, "intermediate_size": 24_576, "num_hidden_layers": 60}
LENGTHS = {"input_len": 2000, "output_len": 500}
DEMAND = LENGTHS | {"request_rate": 50, "ttft_ms": 2000, "tpot_ms": 50}
DEVICES = ["h200", "ascend-910b"]
PRICES = {"h200": 3.5, "ascend-910b": 1.5}
FLAGS = [
    *("--device", "h200", "--device", "ascend-910b"),
    *(word for key, value in DEMAND.items() for word in (f"--{key.replace('_', '-')}", value)),
]


@pytest.fixture
def model(save):
    return save(MODEL)


def test_the_options_meet_the_targets_as_check_sees_them(model):
    options = size(model, DEVICES, **DEMAND, price=PRICES).options
    assert {option.device for option in options} == set(DEVICES)
    costs = [option.cost_per_hour for option in options]
    assert costs == sorted(costs) == [one.nodes * 8 * PRICES[one.device] for one in options]
    for option in options:
        layout = {key: getattr(option, key) for key in ("tp", "pp", "dp", "dcp", "ep", "nodes")}
        rate = 50 / option.replicas
        checked = check(model, option.device, **layout, **LENGTHS, request_rate=rate)
        assert (checked.replicas, checked.load) == (option.replicas, option.load)
        assert option.load.keeps_up
        assert option.load.ttft_ms <= 2000
        assert option.load.tpot_ms <= 50


@pytest.mark.parametrize("tpot_ms", [12, 25, 500])
def test_no_layout_does_it_on_a_node_less(model, tpot_ms):
    def serving(nodes):
        for one in plan(model, "h200", nodes=nodes).layouts:
            given = {"tp": one.tp, "pp": one.pp, "dcp": one.dcp, "nodes": nodes, **LENGTHS}
            rate = 50 / one.replicas
            load = check(model, "h200", **given, request_rate=rate).load
            more = check(model, "h200", **given, request_rate=rate / MOST_USE).load
            if more.keeps_up and load.tpot_ms <= tpot_ms and load.ttft_ms <= 2000:
                yield one.name

    best = size(model, "h200", **DEMAND | {"tpot_ms": tpot_ms}).options[0]
    assert best.name in serving(best.nodes)
    assert not list(serving(best.nodes - 1))


def test_prices_decide_between_devices(model):
    def cheapest(price):
        return size(model, DEVICES, **DEMAND, price=price).options[0]

    assert cheapest(PRICES).device == "h200"
    assert cheapest(PRICES | {"H200": 1000}).device == "ascend-910b"
    assert cheapest({"ascend-910b": 1000}).device == "ascend-910b"
    assert cheapest(None).to_dict()["cost_per_hour"] is None


@pytest.mark.parametrize(
    ("changes", "target", "words"),
    [
        ({"tpot_ms": 1}, "tpot_ms", "% over --tpot-ms 1."),
        ({"ttft_ms": 5}, "ttft_ms", "% over --ttft-ms 5."),
        ({"request_rate": 1e5}, "request_rate", "% under --request-rate 100000."),
    ],
)
def test_a_miss_names_its_target_and_the_distance(model, changes, target, words):
    found = size(model, "h200", **DEMAND | changes, nodes=16)
    [miss] = found.misses
    [missed] = miss.targets
    assert found.options == ()
    assert (missed.target, missed.wanted) == (target, changes[target])
    assert miss.message.endswith(words)
    if target != "request_rate":
        assert missed.reached == pytest.approx(getattr(miss.nearest.load, target), abs=0.1)


def test_a_device_that_cannot_serve_the_model_says_why(save):
    found = size(save(MLA), ["h200", "ascend-310p"], **DEMAND)
    [miss] = found.misses
    assert {option.device for option in found.options} == {"h200"}
    assert (miss.device, miss.nearest) == ("ascend-310p", None)
    assert "No layout works on 128 node(s)" in miss.message
    assert "310P" in miss.message


def test_a_request_beyond_the_context_is_shown_on_the_smallest_layout(model):
    [miss] = size(model, "h200", **DEMAND | {"input_len": 100_000}).misses
    assert "With TP1: A request of 100,000 + 500 tokens is longer" in miss.message


def test_the_command_gives_what_the_function_gives(hwplugin, model):
    prices = ("--price", "h200=3.5", "--price", "ascend-910b=1.5")
    status, printed, _ = hwplugin("size", model, *FLAGS, *prices, "--json")
    found = size(model, DEVICES, **DEMAND, price=PRICES)
    assert (status, json.loads(printed)) == (0, found.to_dict())
    assert {"device", "nodes", "tp", "load", "cost_per_hour"} <= set(found.options[0].to_dict())
    assert found._repr_html_().count("<tr>") == 1 + len(found.options) + len(found.split.table())


def test_the_cheapest_is_saved_as_a_plan(hwplugin, model):
    path = model / "plan.json"
    status, printed, _ = hwplugin("size", model, *FLAGS, "--output", path, "--max-num-seqs", 200)
    best = size(model, DEVICES, **DEMAND, arguments=["--max-num-seqs", "200"]).options[0]
    assert status == 0
    assert f"Saved {best.name} on {best.nodes} node(s) of h200" in printed
    placement = load_plan(path).placement()
    assert (placement.nodes, placement.replicas) == (best.nodes, best.replicas)
    assert "--max-num-seqs" in path.read_text()


def test_a_miss_saves_nothing(hwplugin, model):
    path = model / "plan.json"
    status, printed, _ = hwplugin("size", model, *FLAGS, "--tpot-ms", 1, "--output", path)
    assert (status, path.exists()) == (1, False)
    assert printed.startswith("Nothing serves 50 request(s) a second")


def test_the_plot_shows_more_speed_for_more_nodes(hwplugin, model):
    path = model / "cost.svg"
    frontier = json.loads(hwplugin("size", model, *FLAGS, "--plot", path, "--json")[1])["frontier"]
    for device in DEVICES:
        points = [(x["nodes"], -x["load"]["tpot_ms"]) for x in frontier if x["device"] == device]
        assert len(points) > 2
        assert all(list(values) == sorted(set(values)) for values in zip(*points, strict=True))
        assert device in path.read_text()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (("--price", "3.5"), "such as h200=3.5"),
        (("--price", "h200=$3"), "such as h200=3.5"),
        (("--price", "h200=-1"), "The price of h200 is -1"),
        (("--price", "h200=nan"), "The price of h200 is nan"),
        (("--price", "b200=5"), "not one of the devices"),
        (("--price", "h200=1", "--price", "h200=2"), "two prices"),
        (("--request-rate", "inf"), "request_rate is inf"),
        (("--ttft-ms", "0"), "ttft_ms is 0"),
        (("--replicas", "2"), "Leave out --replicas"),
        (("--device", "h2000"), "h2000"),
    ],
    ids=str,
)
def test_bad_input_is_named(hwplugin, model, words, complaint):
    status, _, error = hwplugin("size", model, *FLAGS, *words)
    assert status == 2
    assert complaint in " ".join(error.split())


def test_the_function_needs_a_device(model):
    with pytest.raises(BadInputError, match="0 devices are named"):
        size(model, [], **DEMAND)


def test_models_on_four_4090s(hwplugin, monkeypatch):
    monkeypatch.setattr("socket.socket", None)
    words = ("models", "--device", "rtx-4090", "--devices-per-node", 4)
    status, printed, _ = hwplugin(*words, "--json")
    found = models("rtx-4090", devices_per_node=4)
    assert (status, json.loads(printed)) == (0, found.to_dict())
    layouts = {(fit.model, fit.precision): fit for fit in found.models}
    assert layouts["Qwen3-32B", "bf16"].replicas == 1
    assert layouts["Qwen3-32B", "bf16"].is_published
    assert not layouts["Llama-3.1-70B", "int4"].is_published
    assert ("Llama-3.1-70B", "bf16") not in layouts
    reasons = {one.model: one.reason for one in found.rejected}
    assert "GiB short, in int4" in reasons["DeepSeek-V3.2"]
    assert "DeepSeek-V3.2: Each device" in hwplugin(*words)[1]


def test_models_follow_the_chip_and_the_context():
    fitting = models("ascend-310p", nodes=4)
    assert "Qwen3-8B" in {fit.model for fit in fitting.models}
    assert "310P" in next(one.reason for one in fitting.rejected if one.model == "GLM-5")
    long = models("h200", devices_per_node=1, max_model_len="128K")
    assert long.models
    assert all(fit.longest_context >= 131_072 for fit in long.models)
    assert "Qwen3-8B" in {one.model for one in long.rejected}


def test_a_lines_visible_devices_do_not_limit_the_nodes(hwplugin, model):
    line = f"CUDA_VISIBLE_DEVICES=0,1 vllm serve {model} -tp 2"
    expected = size(model, DEVICES, **DEMAND, tp=2)
    assert expected.options[0].nodes > 1
    assert size(line, DEVICES, **DEMAND) == expected
    assert json.loads(hwplugin("size", line, *FLAGS, "--json")[1]) == expected.to_dict()


def test_a_slower_run_asks_for_more_nodes(hwplugin, model, save):
    usual = check(model, "h200", tp=2, **LENGTHS, max_concurrency=8).load
    run = {
        "completed": 100,
        "total_input_tokens": 200_000,
        "total_output_tokens": 50_000,
        "max_concurrency": 8,
        "mean_ttft_ms": 2 * usual.ttft_ms,
        "mean_tpot_ms": 2 * usual.tpot_ms,
        "tp": 2,
    }
    path = save(run, "run.json") / "run.json"
    calibrated = size(model, "h200", **DEMAND, calibrate=path)
    assert calibrated.options[0].nodes > size(model, "h200", **DEMAND).options[0].nodes
    assert any(note.startswith("Calibrated") for note in calibrated.notes)
    status, _, error = hwplugin("size", model, *FLAGS, "--calibrate", path)
    assert status == 2
    assert "one kind of device" in error
