"""`tune` from end to end in Triton's interpreter, where only torch and Triton can be imported."""

import json
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

from hwplugin.bench.tune import workers
from hwplugin.bench.tune.subject import FEWEST_QUERIES
from hwplugin.kernels.mla import tune_file
from hwplugin.kernels.mla.candidates import WORKLOADS
from hwplugin.kernels.mla.tiling import INTERPRETER
from tests import stub_driver, tune_files
from tests.environment import REPOSITORY, child_environment
from tests.ut.bench.kernel.test_compile import run_python
from tests.ut.bench.tune.test_command import BLOCKED, bare_machine
from tests.ut.bench.tune.test_workers import answer, hang, run

TUNE = ("-m", "hwplugin.bench.tune", "--interpret")
FILE_NAME = tune_file.file_name(tune_files.NAME)


def test_a_whole_run_beside_a_rival_from_a_folder(tmp_path):
    rivals, settings = tmp_path / "rivals", bare_machine(tmp_path / "blocked")
    assert run_python("scripts/prepare_rivals.py", rivals).returncode == 0
    assert all(run_python("-c", f"import {name}", **settings).returncode for name in BLOCKED)

    flags = ("--out", tmp_path, "--rivals", rivals, "--seconds", "1800", "--json")
    process = run_python(*TUNE, *flags, **settings)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert report == json.loads((tmp_path / FILE_NAME).read_text())
    assert (report["finished"], report["failures"], report["skipped"]) == (True, [], [])
    assert all(f": {check}\n" in process.stderr for check in report["checks"])
    assert len(report["tuning"]) == sum(one.queries == FEWEST_QUERIES for one in WORKLOADS)
    dense, sparse = report["results"]
    assert dense["failures"] == sparse["failures"] == {}
    assert {"hwplugin", "TRITON_MLA"} <= dense["gb_per_s"].keys()
    assert {target["met"] for target in report["targets"]} == {None}
    tilings = tune_file.read_tilings(tmp_path / FILE_NAME, tune_files.NAME, INTERPRETER)
    assert len(tilings) == len(report["tilings"])


def test_a_short_run_lists_what_it_did_not_reach(tmp_path):
    process = run_python(*TUNE, "--out", tmp_path, "--seconds", "20")
    assert process.returncode == 0, process.stderr
    report = json.loads((tmp_path / FILE_NAME).read_text())
    assert (report["finished"], report["failures"]) == (True, [])
    assert f"{len(report['skipped'])} were not reached" in process.stdout
    assert report["skipped"]


def test_a_job_that_hangs_is_ended_and_the_next_one_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "HANG_SECONDS", 30)
    hung, after = run([partial(hang, tmp_path / "pid"), answer])
    assert hung.failure == "It gave no answer in 30 seconds."
    assert after.result
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()


def test_an_interrupted_run_keeps_what_it_found(tmp_path):
    with subprocess.Popen(
        [sys.executable, *TUNE, "--out", tmp_path],
        cwd=REPOSITORY,
        env=child_environment(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        next(line for line in process.stderr if "check 1/" in line)
        process.send_signal(signal.SIGTERM)
        process.stderr.read()
    assert process.returncode == 130
    report = json.loads((tmp_path / FILE_NAME).read_text())
    assert report["checks"]
    assert not report["finished"]


FLASHMLA_ON_HOPPER = """
import pathlib, sys, torch
from unittest import mock
from hwplugin.bench.kernel import rival_folder, rivals

hopper = {"is_available": lambda: True, "get_device_capability": lambda: (9, 0)}
with mock.patch.multiple(torch.cuda, **hopper):
    rival_folder.stand_in_for_vllm(pathlib.Path(sys.argv[1]))
    found, notes = rivals.find_rivals()
print("FLASHMLA" in found and torch.ops._flashmla_C.dense_decode_fwd, *notes)
"""


def test_flashmla_loads_from_the_folder_or_says_why_not(tmp_path):
    assert run_python("scripts/prepare_rivals.py", tmp_path).returncode == 0
    driver = {"LD_LIBRARY_PATH": stub_driver.build(tmp_path)}
    loaded = run_python("-c", FLASHMLA_ON_HOPPER, tmp_path, **driver)
    assert loaded.stdout.startswith("_flashmla_C.dense_decode_fwd"), loaded.stdout + loaded.stderr
    (tmp_path / "vllm/_flashmla_C.abi3.so").write_text("not a library")
    broken = run_python("-c", FLASHMLA_ON_HOPPER, tmp_path, **driver)
    assert broken.stdout.startswith("False FLASHMLA is left out: ImportError")
