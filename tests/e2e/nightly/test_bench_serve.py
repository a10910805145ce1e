"""The serving benchmark's method, on a workload too small to say anything about speed."""

import pytest

from hwplugin.bench import serve
from hwplugin.cli.bench_serve import print_report
from hwplugin.errors import HwpluginError
from hwplugin.harness.server import running_server
from tests.e2e.engine import MAIN_BRANCH, SMOLLM2
from tests.environment import child_environment

pytestmark = pytest.mark.host_only


def test_both_sides_generate_what_was_asked_for(monkeypatch, capsys):
    monkeypatch.setenv("HWPLUGIN_BACKEND", "host")
    workload = serve.Workload("small", 3, (2, 9), (2, 5), target_ratio=None)
    report = serve.compare_with_transformers(SMOLLM2, "bfloat16", 1, print, [workload], MAIN_BRANCH)
    [row] = report["workloads"]
    speeds = row["hwplugin_tokens_per_s"], row["transformers_tokens_per_s"]
    assert min(speeds) > 0
    assert row["ratio"] == pytest.approx(speeds[0] / speeds[1])
    print_report(report, "transformers")
    assert f"{speeds[1]:.1f}" in capsys.readouterr().out


def test_a_server_that_does_not_start_is_reported_with_its_cause(tmp_path):
    environment = child_environment(HWPLUGIN_HOST_THREADS="many")
    with (
        pytest.raises(HwpluginError, match="HWPLUGIN_HOST_THREADS='many' is not valid"),
        running_server(SMOLLM2, [], tmp_path / "log", environment),
    ):
        pass
