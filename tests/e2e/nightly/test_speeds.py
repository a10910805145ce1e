"""The planner's speeds against published runs, and its reading of a real benchmark's result."""

import re
import subprocess
import sys

import pytest

from hwplugin.topology.estimates.pace import fit_of
from scripts import check_calibration, fit_speeds
from tests.environment import child_environment
from tests.ut.topology.conftest import shared_planner  # noqa: F401

pytestmark = pytest.mark.host_only


def test_the_errors_with_each_pair_held_out(shared_planner):  # noqa: F811
    entries = fit_speeds.fit_backends(fit_speeds.read_rows(shared_planner))
    assert entries["cuda"]["errors"]["tpot_median"] <= 12
    assert entries["cuda"]["errors"]["tpot_nine_in_ten"] <= 35
    assert entries["ascend"]["errors"]["tpot_median"] <= 30
    for backend, entry in entries.items():
        shipped = fit_of(backend)
        assert entry["pace"] == pytest.approx(vars(shipped.pace), rel=0.05)
        assert entry["errors"] == pytest.approx(vars(shipped.errors), abs=2)


def test_a_result_of_vllm_bench_serve_calibrates():
    """On a run too short to say anything about other rates."""
    command = [sys.executable, check_calibration.__file__, "inf", "--prompts", "4"]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ratio = re.search(r"TPOT estimated .*? ratio ([\d.]+)", done.stdout)[1]
    assert float(ratio) == pytest.approx(1, abs=0.05)
