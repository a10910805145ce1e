"""`hwplugin plan`: the layouts that work on a cluster, best first."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from hwplugin.api.answers import Ranking, rank_layouts
from hwplugin.api.results import LoadResult
from hwplugin.api.roles import NO_ROLES, Roles, When
from hwplugin.api.traffic import Traffic
from hwplugin.cli import traffic as load
from hwplugin.cli import verdicts
from hwplugin.cli.output import EXIT_FAILED, JsonFlag, print_json
from hwplugin.cli.question import Question, asks_a_question
from hwplugin.cli.roles import print_split, takes_roles
from hwplugin.launch.plan import DEFAULT_PORT, MAX_PORT
from hwplugin.topology import planner
from hwplugin.topology.judge import Verdict
from hwplugin.topology.planner import Objective
from hwplugin.topology.serving.layout import Layout

LAYOUTS_SHOWN, REJECTIONS_SHOWN = 10, 4
BAR_WIDTH = 16


@asks_a_question
@takes_roles
def plan(
    question: Question,
    objective: Annotated[Objective, typer.Option(help="What to rank by.")] = Objective.THROUGHPUT,
    output: Annotated[Path | None, typer.Option(help="Save the best layout here.")] = None,
    port: Annotated[
        int, typer.Option(min=1, max=MAX_PORT, help="Of the first replica's API on a node.")
    ] = DEFAULT_PORT,
    as_json: JsonFlag = False,
    *,
    input_len: load.InputLen = None,
    output_len: load.OutputLen = None,
    max_concurrency: load.MaxConcurrency = None,
    request_rate: load.RequestRate = None,
    calibrate: load.Calibrate = None,
    roles: Roles = NO_ROLES,
) -> None:
    """Rank the layouts that work. -tp or --nodes-per-replica choose one; other flags narrow."""
    traffic = Traffic(
        input_len=input_len,
        output_len=output_len,
        max_concurrency=max_concurrency,
        request_rate=request_rate,
        calibrate=calibrate,
    )
    answer = rank_layouts(question, objective, output, port, traffic, roles)
    weighing = answer.weighing
    replaces_plain = weighing is not None and weighing.replaces_plain
    if as_json:
        print_json(answer.result().to_dict())
    elif weighing and roles.when is When.ALWAYS:
        verdicts.print_notes(answer.judge)
        print_split(weighing.result(), roles, output)
    else:
        _print(answer, None if replaces_plain else output)
        if weighing:
            print()
            print_split(weighing.result(), roles, output)
    if not (weighing.is_chosen if weighing and replaces_plain else answer.ranked):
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
    verdicts.print_notes(answer.judge, *ranked[:1])
    if ranked and output:
        print(f"Saved {ranked[0].layout} to {output}.")


def _speeds(verdict: Verdict) -> list[str]:
    replicas = verdict.placement.replicas
    if latency := verdict.latency:
        return [*LoadResult.of(latency).cells(), f"{latency.output_tokens_per_s * replicas:,.0f}"]
    assert verdict.speed
    in_all = verdict.speed.cluster
    return [f"{speed:,.0f}" for speed in (verdict.speed.one_request, in_all / replicas, in_all)]


def _print_ranking(ranked: list[Verdict]) -> None:
    latency = ranked[0].latency
    speeds = ("TTFT", "TPOT") if latency else ("request",)
    rows = [
        ("layout", "replicas", "memory", "replica's cache", "context", *speeds, "replica", "all")
    ]
    for verdict in ranked:
        memory = verdict.memory
        assert memory
        rows.append(
            (
                f"{verdict.layout}{' !' if verdict.warnings else ''}",
                str(verdict.placement.replicas),
                verdicts.memory_bar(memory, BAR_WIDTH),
                f"{memory.tokens * verdict.layout.dp:,}",
                f"{memory.longest_context:,}",
                *_speeds(verdict),
            )
        )
    verdicts.print_columns(rows)
    print(f"\nMemory: {verdicts.BAR_LEGEND}. The cache and the context are in tokens.")
    if latency:
        print(f"Speeds are estimates, for each replica with {latency.load}:")
        print("ms to the first token and for each further one, then output tokens/s.")
    else:
        print(f"Speeds are estimated output tokens/s, with {verdicts.USUAL_LOAD}:")
        print("for one request alone, for one replica when it is full, and for all replicas.")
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
