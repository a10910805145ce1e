"""`hwplugin plan`: the layouts that work on a cluster, best first."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from hwplugin.api.answers import Ranking, notes, rank_layouts
from hwplugin.cli import verdicts
from hwplugin.cli.output import EXIT_FAILED, JsonFlag, print_json
from hwplugin.cli.question import Question, asks_a_question
from hwplugin.launch.plan import DEFAULT_PORT, MAX_PORT
from hwplugin.topology import planner
from hwplugin.topology.judge import Verdict
from hwplugin.topology.planner import Objective
from hwplugin.topology.serving.layout import Layout

LAYOUTS_SHOWN, REJECTIONS_SHOWN = 10, 4
BAR_WIDTH = 16


@asks_a_question
def plan(
    question: Question,
    objective: Annotated[Objective, typer.Option(help="What to rank by.")] = Objective.THROUGHPUT,
    output: Annotated[Path | None, typer.Option(help="Save the best layout here.")] = None,
    port: Annotated[
        int, typer.Option(min=1, max=MAX_PORT, help="Of the first replica's API on a node.")
    ] = DEFAULT_PORT,
    as_json: JsonFlag = False,
) -> None:
    """Rank the layouts that work. -tp or --nodes-per-replica choose one; other flags narrow."""
    answer = rank_layouts(question, objective, output, port)
    if as_json:
        print_json(answer.result().to_dict())
    else:
        _print(answer, output)
    if not answer.ranked:
        raise typer.Exit(EXIT_FAILED)


def _print(answer: Ranking, output: Path | None) -> None:
    cluster = answer.judge.cluster
    ranked = answer.ranked
    where = f"{cluster.nodes} x {cluster.devices_per_node} {cluster.device.name}"
    if ranked:
        print(f"{len(ranked)} layout(s) work on {where}. By estimated {answer.objective}:\n")
        _print_ranking(ranked[:LAYOUTS_SHOWN])
    else:
        print(f"No such layout works on {where}.")
    _print_rejections(answer.rejected, answer.working)
    verdicts.print_smallest(answer.smallest)
    for note in notes(answer.judge, *ranked[:1]):
        print(note)
    if ranked and output:
        print(f"Saved {ranked[0].layout} to {output}.")


def _print_ranking(ranked: list[Verdict]) -> None:
    rows = [("layout", "replicas", "memory", "cache tokens", "context", "tok/s one", "tok/s all")]
    for verdict in ranked:
        memory, speed = verdict.memory, verdict.speed
        assert memory
        assert speed
        rows.append(
            (
                f"{verdict.layout}{' !' if verdict.warnings else ''}",
                str(verdict.placement.replicas),
                verdicts.memory_bar(memory, BAR_WIDTH),
                f"{memory.tokens:,}",
                f"{memory.longest_context:,}",
                f"{speed.one_request:,.0f}",
                f"{speed.cluster:,.0f}",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        print(name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), sep="  ")
    print(f"\nMemory: {verdicts.BAR_LEGEND}. Speeds are estimates.")
    warned: dict[str, list[str]] = {}
    for verdict in ranked:
        for warning in verdict.warnings:
            warned.setdefault(warning.message, []).append(str(verdict.layout))
    for message, layouts in warned.items():
        print(f"! {'All' if len(layouts) == len(ranked) > 1 else ', '.join(layouts)}: {message}")
    print()
    verdicts.print_rank_map(ranked[0].placement)


def _print_rejections(rejected: list[Verdict], working: list[Layout]) -> None:
    """The one that lacks least memory, and an invalid one for each TP."""
    too_large = [(one.memory.shortfall, n) for n, one in enumerate(rejected) if one.memory]
    invalid = {one.layout.tp: one for one in reversed(rejected) if not one.is_valid}
    closest = [rejected[n] for _, n in sorted(too_large)[:1]]
    closest += sorted(invalid.values(), key=lambda one: (len(one.problems), one.layout.tp))
    if closest:
        print(f"\n{len(rejected)} layout(s) were rejected, such as:")
    for verdict in closest[:REJECTIONS_SHOWN]:
        others = ", ".join(map(str, planner.nearest(verdict.layout, working)))
        print(f"{verdict.layout}{f' (nearest: {others})' if others else ''}")
        verdicts.print_problems(replace(verdict, warnings=()))
