"""Each benchmark's `--plot`. An SVG file shows its labels as text."""

import json
import subprocess

import pytest

from hwplugin.cli.bench_mla import plot_timings
from tests.e2e.deployments import HWPLUGIN
from tests.e2e.saved_runs import ratios_of
from tests.environment import child_environment
from tests.ut.bench.kernel import test_timing as test_mla_timing

pytestmark = pytest.mark.host_only

ONE_KERNEL = "--no-vllm --family dense --target sm89 --kv-dtype fp8 --heads 16 --query-len 1"


@pytest.mark.parametrize(
    ("command", "labels"),
    [
        ("dcp --rounds 1 --tokens 2", ("batch of 2", "ag_rs")),
        (f"mla --compile-only {ONE_KERNEL}", ("sm89", "fp8")),
        ("plan --rounds 1 {model}", ("10,000 devices", "h200")),
    ],
    ids=["dcp", "mla", "plan"],
)
def test_a_plot_leaves_the_json_alone(tiny_model, tmp_path, command, labels):
    arguments = command.format(model=tiny_model("deepseek_v3")).split()
    output = subprocess.check_output(
        [HWPLUGIN, "bench", *arguments, "--json", "--plot", tmp_path / "plot.svg"],
        env=child_environment(HWPLUGIN_BACKEND="host"),
    )
    assert json.loads(output)
    assert all(label in (tmp_path / "plot.svg").read_text() for label in labels)


def test_kernel_timings_are_plotted_and_compared(kernel_device, tmp_path):
    rivals = {"TRITON_MLA": test_mla_timing.reference}
    report = test_mla_timing.run(kernel_device, rivals, [2, 3, 1]) | {"device": "a card"}
    plot_timings(tmp_path / "plot.svg", report)
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(label in drawn for label in ("a card", "dense fp16 16 2 2 40", "TRITON_MLA", "copy"))
    assert list(ratios_of("mla", report).values()) == [1.5, 0.5]
