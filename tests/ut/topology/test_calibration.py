"""`--calibrate`, on results that a machine of a known pace would give."""

import codecs
import json
import math

import pytest

from hwplugin import check, plan
from hwplugin.errors import BadInputError
from hwplugin.topology.estimates.load import Load
from hwplugin.topology.serving.layout import Layout
from tests.ut.topology.configs import DENSE, make_judge

PROMPTS = 200


def on_a_slower_machine(load, tp=1):
    judge = make_judge(DENSE, "h200", replicas=1)
    roofline = judge.roofline(judge.judge(Layout(tp=tp)))
    return roofline.at(judge.pace.slowed(2, 3)).under(load).latency()


def result(load, tp=1, /, **changes):
    """With the keys that `vllm bench serve --save-result` gives them."""
    measured = on_a_slower_machine(load, tp)
    return {
        "model_id": "some/model",
        "request_rate": load.request_rate or "inf",
        "max_concurrency": load.max_concurrency,
        "completed": PROMPTS,
        "failed": 0,
        "total_input_tokens": PROMPTS * load.input_len,
        "total_output_tokens": PROMPTS * load.output_len,
        "mean_ttft_ms": measured.ttft_seconds * 1000,
        "median_itl_ms": measured.median_step_seconds * 1000,
        "mean_tpot_ms": measured.tpot_seconds * 1000,
    } | changes


STEADY = Load(2000, 300, request_rate=4)


@pytest.fixture
def calibrated(save):
    def ask(run, function=check, **options):
        path = save(run, "run.json") / "run.json"
        return function(save(DENSE), "h200", calibrate=path, **options)

    return ask


@pytest.mark.parametrize("load", [STEADY, Load(2000, 300, 1), Load(2000, 300, 32)], ids=str)
def test_the_runs_own_load_is_given_back(calibrated, load):
    run = result(load)
    found = calibrated(run)
    assert (found.load.input_len, found.load.output_len) == (2000, 300)
    assert found.load.tpot_ms == pytest.approx(run["mean_tpot_ms"], rel=0.01)
    assert found.load.ttft_ms == pytest.approx(run["mean_ttft_ms"], rel=0.02)
    assert found.notes[0].startswith("Calibrated with a run of 'some/model', taken to be of TP1")


@pytest.mark.parametrize("rate", [0.5, 9])
def test_other_rates_are_predicted(calibrated, save, rate):
    truth = on_a_slower_machine(Load(2000, 300, request_rate=rate))
    found = calibrated(result(STEADY), request_rate=rate).load
    assert found.tpot_ms == pytest.approx(truth.tpot_seconds * 1000, rel=0.03)
    assert found.ttft_ms == pytest.approx(truth.ttft_seconds * 1000, rel=0.03)
    plain = check(save(DENSE), "h200", input_len=2000, output_len=300, request_rate=rate).load
    assert plain.tpot_ms < 0.6 * found.tpot_ms


def test_longer_waits_do_not_make_a_busy_runs_steps_look_slower(calibrated):
    """With prompts so long that the device, and not the CPU, sets their time."""
    run = result(Load(6000, 300, request_rate=4))
    run["mean_ttft_ms"] *= 1.3
    assert calibrated(run).load.ttft_ms == pytest.approx(run["mean_ttft_ms"], rel=0.02)
    truth = on_a_slower_machine(Load(6000, 300, request_rate=1)).tpot_seconds * 1000
    assert calibrated(run, request_rate=1).load.tpot_ms == pytest.approx(truth, rel=0.05)


@pytest.mark.parametrize("factor", [1, 10])
def test_a_run_far_from_the_estimate_is_doubted(calibrated, factor):
    run = result(Load(2000, 300, 1))
    run["mean_tpot_ms"] *= factor
    assert ("make sure that the run is of this model" in calibrated(run).notes[0]) == (factor > 1)


def test_a_burst_keeps_the_runs_number_of_requests(calibrated):
    run = result(Load(2000, 300, request_rate=math.inf, prompts=PROMPTS), request_rate="inf")
    found = calibrated(run, request_rate=math.inf).load
    assert found.ttft_ms == pytest.approx(run["mean_ttft_ms"], rel=0.02)


def test_the_runs_metadata_names_its_layout(calibrated):
    ranked = calibrated(result(STEADY, 4, tp="4"), plan)
    alone = next(layout for layout in ranked.layouts if layout.name == "TP1")
    truth = on_a_slower_machine(STEADY).tpot_seconds * 1000
    assert alone.load.tpot_ms == pytest.approx(truth, rel=0.03)


def test_a_file_that_windows_saved_gives_the_same(calibrated):
    text = json.dumps(result(STEADY), indent=2).replace("\n", "\r\n")
    assert calibrated(codecs.BOM_UTF8 + text.encode()) == calibrated(result(STEADY))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"completed": 0}, "No request of the run"),
        ({"failed": 50}, "50 requests of the run"),
        ({"mean_tpot_ms": 0}, "one token each"),
        ({"mean_tpot_ms": None}, "mean_tpot_ms"),
        ({"mean_ttft_ms": math.nan}, "mean_ttft_ms"),
        ({"mean_tpot_ms": 1e9, "max_concurrency": 1}, "too far apart"),
        ({"mean_ttft_ms": 30_000}, "reached no steady state"),
        ({"ramp_up_strategy": "linear"}, "The rate changes"),
        ({"tp": 5}, "cannot have served it"),
        ({"total_input_tokens": 10**8}, "cannot have served it"),
    ],
    ids=str,
)
def test_a_run_that_cannot_calibrate_is_refused(calibrated, changes, words):
    with pytest.raises(BadInputError, match=words):
        calibrated(result(STEADY, **changes))


def test_another_file_is_refused(hwplugin, save):
    model = save(DENSE)
    for path in (model / "config.json", model / "absent.json"):
        status, _, error = hwplugin("check", model, "--device", "h200", "--calibrate", path)
        assert status == 2
        assert "vllm bench serve --save-result" in " ".join(error.split())
