"""`hwplugin bench serve`: host's serving speed beside transformers'."""

import sys
from functools import partial
from typing import Annotated

import typer

from hwplugin.cli.output import Dtype, JsonFlag, print_json, print_table

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def serve(
    model: Annotated[str, typer.Argument(help="A hub id or a model folder.")] = DEFAULT_MODEL,
    dtype: Annotated[Dtype, typer.Option(help="The precision of both sides.")] = Dtype.BFLOAT16,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="Runs of each workload.")] = 3,
    as_json: JsonFlag = False,
) -> None:
    """Time `vllm serve` on the host backend against transformers' generate."""
    from hwplugin.bench.serve import compare_with_transformers  # imports torch

    report = compare_with_transformers(model, dtype.value, rounds, partial(print, file=sys.stderr))
    if as_json:
        print_json(report)
        return
    print_table(
        f"{model}, {dtype.value}, {report['threads']} threads, median of {rounds}",
        ("workload", "hwplugin tokens/s", "transformers tokens/s", "ratio (range)", "target"),
        (
            (
                row["name"],
                f"{row['hwplugin_tokens_per_s']:.1f}",
                f"{row['transformers_tokens_per_s']:.1f}",
                f"{row['ratio']:.2f} ({min(row['ratios']):.2f}-{max(row['ratios']):.2f})",
                row["target_ratio"] or "",
            )
            for row in report["workloads"]
        ),
    )
