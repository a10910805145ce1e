"""The planner against layouts that vLLM built, and against figures that people published."""

import json
import re
import statistics

import pytest

from hwplugin import check
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.topology import planner
from hwplugin.topology.estimates.pace import fit_of
from hwplugin.topology.machines.devices import GIB
from hwplugin.topology.models.config import find_model
from hwplugin.topology.shapes import shapes
from scripts import fit_speeds
from tests.ut.topology.configs import make_judge, rules, verdict

DEVICES = {"RTX PRO": "rtx-pro-6000", "H100": "h100-80gb", "H200": "h200", "B200": "b200"}
OLD_DEFAULT_UTILIZATION = 0.9


@pytest.fixture(scope="module")
def configs(shared_planner):
    folders = (shared_planner / "models").iterdir()
    return {folder.name: find_model(str(folder)).read() for folder in folders}


def rows(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def device_of(row):
    return next((ours for name, ours in DEVICES.items() if name in (row["device"] or "")), None)


def layout_of(row):
    return {key: row[key] for key in ("tp", "pp", "dp", "dcp", "ep") if row.get(key)}


def test_every_layout_that_vllm_constructed(shared_planner, configs):
    errors = []
    for row in rows(shared_planner, "constructed"):
        ours = verdict(configs[row["model"]], flags="--language-model-only", **layout_of(row))
        assert ours.is_valid == row["valid"], row
        if row["valid"]:
            errors.append((abs(ours.memory.weights / GIB / row["weights_gib"] - 1), str(row)))
        if "kv_bytes_per_token" in row:
            assert ours.memory.token_bytes == row["kv_bytes_per_token"], row
    print(f"{len(errors)} rows, median {statistics.median(e for e, _ in errors):.3%}", max(errors))
    assert max(errors)[0] <= 0.02


def test_cache_tokens_against_published_logs(shared_planner, configs):
    errors = {}
    for row in rows(shared_planner, "reported_memory"):
        if row["config"] and row["kv_cache_tokens"] and device_of(row):
            # No logged checkpoint declares an FP8 cache, though a config that stands in may.
            cache = row["kv_cache_dtype"].replace("auto", "bfloat16")
            flags = (
                f"--kv-cache-dtype {cache} --max-model-len "
                f"{row['max_model_len'] or 'auto'} --gpu-memory-utilization "
                f"{row['gpu_memory_utilization'] or OLD_DEFAULT_UTILIZATION}"
            )
            ours = verdict(configs[row["config"]], device_of(row), flags, **layout_of(row))
            errors[row["id"]] = ours.memory.tokens / row["kv_cache_tokens"] - 1
    median = statistics.median(map(abs, errors.values()))
    print(f"median {median:.1%}", {name: f"{error:+.1%}" for name, error in errors.items()})
    assert len(errors) >= 16
    assert median <= 0.05


def test_cases_from_public_reports(shared_planner, hwplugin, monkeypatch):
    folder = shared_planner / "reports"
    cases = [case for case in rows(folder, "cases") if "argv" in case]
    assert len(cases) >= 30
    errors = {}
    for case in cases:
        command, *words = (word.replace("{dir}", str(folder)) for word in case["argv"])
        with monkeypatch.context() as patch:
            for name, value in case.get("env", {}).items():
                patch.setenv(name, value)
            status, out, error = hwplugin(command, "--json", *words)
        expected, report = case["expect"], json.loads(out or "{}")
        assert status in expected["exit"], case["id"]
        assert re.search(expected.get("says", ""), out + error), case["id"]
        assert expected.get("equals", {}).items() <= report.items(), case["id"]
        for key, (value, tolerance) in expected.get("near", {}).items():
            errors[case["id"]] = f"{report[key] / value - 1:+.1%}"
            assert report[key] == pytest.approx(value, rel=tolerance), case["id"]
    print(errors)


def test_every_line_of_vllms_recipes_gets_a_verdict(shared_planner):
    model = shared_planner / "models/Qwen--Qwen3-0.6B"
    for row in rows(shared_planner, "serve_lines"):
        result = check("", "h200", arguments=["vllm", "serve", model, *row["args"]], nodes=1)
        assert result.fits or result.problems, row["source"]


def test_a_hybrid_pool_holds_what_its_log_says(shared_planner, configs):
    (row,) = (r for r in rows(shared_planner, "reported_memory") if r["id"] == "q36-35b-nvfp4")
    flags = (
        f"--kv-cache-dtype fp8 --max-model-len {row['max_model_len']} "
        f"--kv-cache-memory-bytes {int(row['available_kv_gib'] * GIB)}"
    )
    tokens = verdict(configs["Qwen--Qwen3.5-35B-A3B"], "h200", flags).memory.tokens
    assert tokens == pytest.approx(row["kv_cache_tokens"], rel=0.02)


def test_reported_outcomes(shared_planner, configs):
    judged = 0
    for row in rows(shared_planner, "reported_layouts"):
        is_kernel_choice = "--moe-backend" in (row["other_flags"] or "")
        is_requantised = row["config_match"] != "exact" and row["expected_in_0_35"] == "fail"
        if row["config"] and row["expected_in_0_35"] != "unknown" and not is_kernel_choice:
            if is_requantised and row["category"] != "heads":
                continue
            ours = verdict(configs[row["config"]], device_of(row) or "h200", **layout_of(row))
            assert ours.is_valid == (row["expected_in_0_35"] == "ok"), row["id"]
            judged += 1
    assert judged > 25


@pytest.mark.parametrize("objective", planner.Objective)
def test_minimax_on_eight_workstation_cards(configs, objective):
    judge = make_judge(configs["MiniMaxAI--MiniMax-M2.5"], "rtx-pro-6000", nodes=1)
    surveyed = planner.survey(judge, planner.Wishes())
    by_name = {str(one.layout): one for one in surveyed}
    order = [str(one.layout) for one in planner.rank(surveyed, objective)]
    assert "TP4" in order
    assert order.index("TP8+EP") < order.index("TP8")
    assert "the 8 KV heads" in by_name["TP6"].problems[0].message
    assert "192 wide, which splits the 128 block" in by_name["TP8"].warnings[0].message


def test_kimi_k3_on_sixteen_h100_needs_offload(configs):
    config = configs["moonshotai--Kimi-K3"]
    plain = verdict(config, tp=16, ep=True)
    assert rules(plain.problems) == {"memory"}
    assert 22 < plain.offload_gb <= 40
    assert verdict(config, flags="--cpu-offload-gb 40", tp=16, ep=True).works


@pytest.mark.parametrize("device", ["h200", "rtx-pro-6000"])
def test_dcp_multiplies_glms_cache_and_slows_one_request(configs, device):
    one, two, four = (
        verdict(configs["nvidia--GLM-5.2-NVFP4"], device, tp=8, dcp=dcp) for dcp in (1, 2, 4)
    )
    print([(each.memory.tokens, each.speed.one_request) for each in (one, two, four)])
    assert two.memory.tokens / one.memory.tokens == pytest.approx(2, rel=0.05)
    assert four.memory.tokens / one.memory.tokens == pytest.approx(4, rel=0.05)
    assert one.speed.one_request > max(two.speed.one_request, four.speed.one_request)


@pytest.mark.parametrize("shape", shapes(), ids=lambda shape: shape.name)
def test_a_recorded_shape_plans_as_its_publishers_config(configs, shape):
    recorded = shape.config(shape.published, RECORDS["cuda"])
    published = configs[shape.hub_id.replace("/", "--")]
    ours, theirs = (verdict(config, "b200", tp=8) for config in (recorded, published))
    assert ours.memory.weights == pytest.approx(theirs.memory.weights, rel=0.01)
    assert ours.memory.token_bytes == theirs.memory.token_bytes
    assert ours.memory.context == theirs.memory.context


@pytest.mark.parametrize(("backend", "median"), [("cuda", 8), ("ascend", 6)])
def test_the_fitted_speeds_against_published_runs(shared_planner, backend, median):
    """The nightly tests hold each pair of model and device out of the fit."""
    runs = fit_speeds.read_rows(shared_planner)
    runs = [run for run in runs if run.roofline.case.backend == backend]
    errors = fit_speeds.errors_of(fit_speeds.ratios(runs, fit_of(backend).pace))
    print(errors)
    assert errors.tpot_median <= median
