"""The comparison of two servers that `bench serve` makes on CUDA, between two host servers."""

import pytest

from hwplugin.bench import serve_stock
from hwplugin.bench.serve_stock import Workload, compare_with_stock
from hwplugin.cli.bench_serve import plot_report, print_report
from hwplugin.errors import HwpluginError
from hwplugin.harness.server import running_server
from tests.e2e.engine import MAIN_BRANCH, SMOLLM2
from tests.e2e.saved_runs import ratios_of

pytestmark = pytest.mark.host_only

SMALL, TOO_LONG = Workload(2, 16, 4), Workload(1, 254, 4)
SMOLLM2_VOCABULARY = 49_152
FLAGS = ("--max-model-len", "256", "--served-model-name", "other", "--tokenizer", SMOLLM2)
FLAGS += MAIN_BRANCH


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("HWPLUGIN_BACKEND", "host")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")


def test_each_server_gets_its_settings_and_the_flags(monkeypatch, capsys, tmp_path):
    logs, results, run_client = [], [], serve_stock._run_client

    def watched_client(server, *arguments):
        results.append(run_client(server, *arguments))
        logs.append(server.log.read_text())
        return results[-1]

    monkeypatch.setattr(serve_stock, "_run_client", watched_client)
    slower = {"HWPLUGIN_HOST_C_DECODE": "off"}
    report = compare_with_stock(SMOLLM2, "bfloat16", 1, print, [SMALL, TOO_LONG], FLAGS, slower)

    assert ["uses HWPLUGIN_HOST_ATTN" in log for log in logs] == [False, True]
    assert any("HWPLUGIN_HOST_ATTN" in choice for choice in report["choices"])
    stock, ours = results
    assert stock["total_input_tokens"] == ours["total_input_tokens"] == 4 * SMALL.prompt_tokens
    [row] = report["workloads"]
    assert row["ratio"] == ours["output_throughput"] / stock["output_throughput"]
    assert row["next_token_ratio"] == stock["median_tpot_ms"] / ours["median_tpot_ms"]
    print_report(report, "stock")
    assert f"Not timed: {TOO_LONG.name}" in capsys.readouterr().out
    plot_report(tmp_path / "plot.svg", report, "stock")
    assert SMALL.name in (tmp_path / "plot.svg").read_text()
    assert ratios_of("serve", report) == {SMALL.name: row["ratio"]}


def test_answers_that_the_context_cuts_short_give_no_figure(tmp_path):
    with (
        running_server(SMOLLM2, FLAGS, tmp_path / "log") as server,
        pytest.raises(HwpluginError, match=r"got 4 of 8 tokens .* The server says"),
    ):
        serve_stock._run_client(server, TOO_LONG, 0, FLAGS)


def test_on_ascend_the_rival_has_no_faster_path(monkeypatch, capsys, emulated_npu, tiny_model):
    logs, run_client = [], serve_stock._run_client

    def watched_client(server, *arguments):
        logs.append(server.log.read_text())
        return run_client(server, *arguments)

    monkeypatch.setattr(serve_stock, "_run_client", watched_client)
    for name, value in emulated_npu.settings().items():
        monkeypatch.setenv(name, str(value))
    model = str(tiny_model("qwen3", vocab_size=SMOLLM2_VOCABULARY))
    flags = (*FLAGS, "--max-num-seqs", "2", "--kv-cache-memory-bytes", "64M")
    report = serve_stock.compare_with_plain(model, "float16", 1, print, [SMALL], flags)
    assert ["hwplugin uses graphs" in log for log in logs] == [False, True]
    assert report["workloads"][0]["plain_tokens_per_s"] > 0
    print_report(report, "plain")
    assert SMALL.name in capsys.readouterr().out
