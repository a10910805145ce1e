"""`bench mla`: everything but the GPU's clock runs on the CPU too."""

import importlib.util
import json
from dataclasses import replace

import pytest
import torch

from hwplugin.bench.kernel import timing as mla_timing
from hwplugin.bench.kernel.grid import Grid, choose_grid
from hwplugin.bench.kernel.problem import Problem
from hwplugin.bench.kernel.timing import TARGETS, judge, time_grid, timing_report
from hwplugin.errors import BadInputError, HwpluginError
from hwplugin.kernels.mla.reference import mla_decode_reference
from tests.environment import HAS_NVIDIA_GPU
from tests.ut.bench.kernel.test_compile import run_python

TINY = Grid(
    ("fp16",),
    page_size=16,
    heads=(16,),
    query_lens=(2,),
    batches=(2,),
    contexts=(40,),
    families=("dense",),
)


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def reference(case, context, card):
    return lambda: mla_decode_reference(**case.arguments())[0]


def wrong(case, context, card):
    return lambda: reference(case, context, card)() * 1.1


def greedy(*_):
    raise torch.OutOfMemoryError("Tried to allocate 68 GiB")


def run(device, rivals, seconds, grid=TINY):
    """With a clock that reads out `seconds` in turn."""
    readings = iter(seconds)

    def timer(launch):
        launch()
        return next(readings)

    return time_grid(grid, torch.device(device), rivals, timer, lambda _: None)


@pytest.mark.parametrize(("kv_dtype", "key_bytes"), [("fp16", 1152), ("fp8", 576)])
def test_figures_follow_from_the_times(kernel_device, kv_dtype, key_bytes):
    grid = replace(TINY, kv_dtypes=(kv_dtype,))
    report = run(kernel_device, {"TRITON_MLA": reference}, [2e-6, 3e-6, 1e-6], grid)
    (row,) = report["results"]
    assert row["speedup"] == pytest.approx({"TRITON_MLA": 1.5, "copy": 0.5})
    assert row["gb_per_s"]["hwplugin"] == pytest.approx(2 * 40 * key_bytes / 2e-6 / 1e9)
    assert row["tflops"]["hwplugin"] == pytest.approx(2 * 16 * 79 * 2 * 1088 / 2e-6 / 1e12)
    assert [target["met"] for target in report["targets"]] == [True, None, False, None]


def test_a_rival_that_fails_or_is_wrong_is_not_timed(kernel_device):
    (row,) = run(kernel_device, {"wrong": wrong, "greedy": greedy}, [1, 1])["results"]
    assert set(row["speedup"]) == {"copy"}
    assert "off the reference" in row["failures"]["wrong"]
    assert row["failures"]["greedy"] == "OutOfMemoryError: Tried to allocate 68 GiB"


def test_our_kernel_being_wrong_stops_the_run(kernel_device, monkeypatch):
    monkeypatch.setattr(mla_timing, "_ours", wrong)
    with pytest.raises(HwpluginError, match="hwplugin is off the reference"):
        run(kernel_device, {}, [1, 1])


def test_a_shape_that_does_not_fit_is_skipped(kernel_device, monkeypatch):
    allocate = Problem.allocate
    monkeypatch.setattr(
        Problem,
        "allocate",
        lambda self, device: (greedy if self.batch > 2 else allocate)(self, device),
    )
    report = run(kernel_device, {}, [1, 1], replace(TINY, batches=(256, 2)))
    assert [row["batch"] for row in report["results"]] == [2]
    assert [(row["batch"], row["reason"]) for row in report["skipped"]] == [
        (256, "does not fit in device memory")
    ]


def test_one_slow_shape_misses_a_target():
    rows = [{"heads": h, "speedup": {"TRITON_MLA": r}} for h, r in [(128, 2), (128, 1.4), (16, 1)]]
    verdicts = [judge(target, rows) for target in TARGETS[:2]]
    assert [(v["met"], v["shapes_met"], v["shapes"], v["worst"]) for v in verdicts] == [
        (True, 3, 3, 1),
        (False, 1, 2, 1.4),
    ]


STOCK_PROBE = """
import json, torch
from hwplugin.bench.kernel import rivals as mla_rivals, timing as mla_timing
from tests.ut.bench.kernel.test_timing import TINY
rivals, notes = mla_rivals.find_rivals()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
stock = {"TRITON_MLA": rivals["TRITON_MLA"]}
print(json.dumps(mla_timing.time_grid(TINY, device, stock, lambda _: 1, lambda _: None)))
"""


@needs("vllm")
def test_stocks_kernel_is_driven_to_the_right_answer():
    process = run_python("-c", STOCK_PROBE, TRITON_INTERPRET="0" if HAS_NVIDIA_GPU else "1")
    assert process.returncode == 0, process.stderr
    (row,) = json.loads(process.stdout)["results"]
    assert (row["failures"], set(row["speedup"])) == ({}, {"TRITON_MLA", "copy"})


@pytest.mark.skipif(not HAS_NVIDIA_GPU, reason="timing needs a GPU")
def test_a_real_timing():
    (row,) = timing_report(replace(TINY, contexts=(4096,)), False, print)["results"]
    assert all(1 < time < 1e4 for time in row["microseconds"].values())


def test_without_a_gpu_the_error_points_at_compile_only():
    process = run_python("-m", "hwplugin.bench.mla", CUDA_VISIBLE_DEVICES="")
    assert (process.returncode, process.stdout) == (1, "")
    assert "Use --compile-only" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize(
    ("compile_only", "flags", "message"),
    [
        (True, {"targets": ["sm75"]}, "Choose from sm80"),
        (True, {"batches": [4]}, "do not change what is compiled"),
        (False, {"targets": ["sm80"]}, "add --compile-only"),
        (False, {"kv_dtypes": ["int4"]}, "Choose from bf16"),
        (False, {"families": ["thin"]}, "Choose from dense"),
        (False, {"families": ["dense"], "kv_dtypes": ["fp8_ds_mla"]}, "for the sparse kernels"),
        (False, {"heads": [16, 0]}, "--heads is 0"),
        (False, {"contexts": [2]}, "less than --query-len 4"),
        (False, {"page_size": 0}, "multiple of 16"),
    ],
)
def test_bad_flags_are_named(compile_only, flags, message):
    with pytest.raises(BadInputError, match=message):
        choose_grid(compile_only, **flags)


@needs("typer")
def test_the_command_prints_timings(kernel_device, monkeypatch, capsys):
    from hwplugin.bench import mla
    from hwplugin.cli import bench_mla

    def fake_gpu(grid, with_rivals, progress):
        progress("working")
        report = run(kernel_device, {"TRITON_MLA": reference, "greedy": greedy}, [2, 3, 1], grid)
        return {"device": "Card", "notes": ["FLASHMLA is left out"], **report}

    monkeypatch.setattr(mla, "timing_report", fake_gpu)
    monkeypatch.setenv("COLUMNS", "160")
    flags = {
        "heads": [16],
        "query_lens": [1],
        "batches": [1],
        "contexts": [20],
        "families": ["dense"],
    }
    bench_mla.mla(**flags)
    printed = capsys.readouterr()
    for text in (
        "MLA decode on Card",
        "bf16 16 1 1 20",
        "1.50",
        "68 GiB",
        "missed",
        "not measured",
    ):
        assert text in printed.out
    assert "note: FLASHMLA is left out" in printed.err
    bench_mla.mla(**flags, as_json=True)
    assert json.loads(capsys.readouterr().out)["device"] == "Card"
