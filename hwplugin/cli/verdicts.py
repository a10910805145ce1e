"""The planner's verdicts as JSON, and as text for people."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from hwplugin.api.answers import notes as notes
from hwplugin.api.results import JsonObject, LayoutResult, Sizes
from hwplugin.api.results import gib as gib
from hwplugin.topology.estimates.memory import USEFUL_CONTEXT, Memory
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.placement import Placement

BAR_LEGEND = "# weights  + overhead  = cache  . unused"
GROUPS_SHOWN = 16
USUAL_LOAD = f"requests of up to {USEFUL_CONTEXT:,} tokens, three quarters of them prompt"


def layout_json(layout: Layout) -> JsonObject:
    return asdict(Sizes.of(layout))


def verdict_json(verdict: Verdict, nearest: Sequence[Layout] = ()) -> JsonObject:
    return LayoutResult.of_verdict(verdict, nearest).to_dict()


def memory_bar(memory: Memory, width: int) -> str:
    parts = (memory.weights - memory.offloaded, memory.overhead, memory.cache)
    ends = [round(width * end / memory.total) for end in itertools.accumulate(parts)]
    return "".join("#+=."[sum(cell >= end for end in ends)] for cell in range(width))


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    """The first to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        print(name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), sep="  ")


def print_notes(judge: Judge, verdict: Verdict | None = None) -> None:
    """With a load, those on the speeds are among the JSON's already."""
    lines = notes(judge, verdict)
    if verdict and verdict.works and not verdict.latency:
        lines += judge.speed_notes(verdict)
    for line in lines:
        print(line)


def print_problems(verdict: Verdict) -> None:
    for kind, problems in (("problem", verdict.problems), ("warning", verdict.warnings)):
        for problem in problems:
            print(f"  {kind} [{problem.rule}]: {problem.message}")


def print_smallest(smallest: Verdict | None) -> None:
    if smallest:
        layout = smallest.layout
        print(f"The fewest devices that hold this model: {layout.devices}, as {layout}.")


def _tp_groups(placement: Placement) -> Iterator[str]:
    """A line for each TP group on each node."""
    layout = placement.layout
    for share in placement.shares():
        ranks = zip(share.ranks, share.devices, strict=True)
        for group, members in itertools.groupby(ranks, lambda pair: pair[0] // layout.tp):
            own, devices = zip(*members, strict=True)
            engine, stage = divmod(group, layout.pp)
            yield (
                f"  node {share.node}  replica {share.replica}  DP {engine}  stage {stage}  "
                f"TP {own[0] % layout.tp}-{own[-1] % layout.tp}  "
                f"devices {','.join(map(str, devices))}"
            )


def print_rank_map(placement: Placement) -> None:
    layout = placement.layout
    lines = _tp_groups(placement)
    print(f"Ranks of {layout} on the nodes:", *itertools.islice(lines, GROUPS_SHOWN), sep="\n")
    if next(lines, None):
        print(f"  and so on, for {placement.replicas} replica(s)")
    if idle := placement.nodes * len(placement.device_order) - placement.replicas * layout.devices:
        print(f"  {idle} device(s) stay idle")
