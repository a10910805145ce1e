"""`hwplugin bench serve`: serving speed beside that of the backend's rival."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from hwplugin.cli.bench_plot import PlotFlag, save_plot
from hwplugin.cli.output import Dtype, JsonFlag, print_json, print_table
from hwplugin.detect import detect
from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.hardware.catalogue import record_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The benchmark has to reach its server, and gives both sides one precision.
RESERVED_FLAGS = ("--host", "--port", "--uds", "--api-key", "--dtype")


def serve(
    model: Annotated[str, typer.Argument(help="A hub id or a model folder.")] = DEFAULT_MODEL,
    server_flags: Annotated[
        list[str] | None, typer.Argument(help="After --: more flags for `vllm serve`.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="The precision of both sides.")] = Dtype.BFLOAT16,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="Runs of each workload.")] = 3,
    plot: PlotFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Time `vllm serve` against a rival.

    That is stock vLLM on CUDA, transformers on host, and on Ascend the same server without its
    faster paths.
    """
    flags = server_flags or []
    if model.startswith("-"):  # no model stands before the --
        model, flags = DEFAULT_MODEL, [model, *flags]
    _check_server_flags(flags)
    arguments = (model, dtype.value, rounds, partial(print, file=sys.stderr))
    detection = detect()
    rival = detection.backend and record_of(detection.backend).serving_rival
    if rival == "stock":
        from hwplugin.bench.serve_stock import compare_with_stock  # imports psutil

        report = compare_with_stock(*arguments, server_flags=flags)
    elif rival == "plain":
        from hwplugin.bench.serve_stock import compare_with_plain  # imports psutil

        report = compare_with_plain(*arguments, server_flags=flags)
    elif rival == "transformers":
        from hwplugin.bench.serve import compare_with_transformers  # imports torch

        report = compare_with_transformers(*arguments, server_flags=flags)
    else:
        raise UnsupportedError(
            f"bench serve needs one of hwplugin's backends, and has none: {detection.reason}.",
            "Unset HWPLUGIN_BACKEND, or run `vllm bench serve` on your own server.",
        )
    if as_json:
        print_json(report)
    else:
        print_report(report, rival)
    if plot:
        plot_report(plot, report, rival)


def _check_server_flags(flags: Sequence[str]) -> None:
    if flags and not flags[0].startswith("-"):
        raise BadInputError(f"{flags[0]!r} is no flag.", "Name one model, then --, then flags.")
    for flag in flags:
        if (name := flag.partition("=")[0].replace("_", "-")) in RESERVED_FLAGS:
            remedy = "Give it before the --." if name == "--dtype" else "Leave it out."
            raise BadInputError(f"bench serve cannot pass {name} to its server.", remedy)


def plot_report(path: Path, report: dict[str, Any], rival: str) -> None:
    runs = ((row["name"], "a round", x) for row in report["workloads"] for x in row["ratios"])
    save_plot(path, f"{report['model']}, {report['dtype']}", f"speed over {rival}", runs, mark=1)


def print_report(report: dict[str, Any], rival: str) -> None:
    threads = f", {report['threads']} threads" if "threads" in report else ""
    further = {"first token": "first_token_ratio", "next tokens": "next_token_ratio"}
    if rival == "transformers":
        further = {"target": "target_ratio"}
    print_table(
        f"{report['model']}, {report['dtype']}{threads}, median of {report['rounds']}",
        ("workload", "hwplugin tokens/s", f"{rival} tokens/s", "ratio (range)", *further),
        (
            (
                row["name"],
                f"{row['hwplugin_tokens_per_s']:.1f}",
                f"{row[f'{rival}_tokens_per_s']:.1f}",
                f"{row['ratio']:.2f} ({min(row['ratios']):.2f}-{max(row['ratios']):.2f})",
                *(round(row[key], 2) if row[key] else "" for key in further.values()),
            )
            for row in report["workloads"]
        ),
    )
    for name in report.get("skipped", ()):
        print(f"Not timed: {name}, which exceeds the server's context.")
    for choice in report.get("choices", ()):
        print(choice)
