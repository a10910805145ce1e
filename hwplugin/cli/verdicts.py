"""The planner's verdicts as JSON, and as text for people."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from hwplugin.topology.case import Problem
from hwplugin.topology.estimates.memory import Memory
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.machines.devices import GIB
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.placement import Placement

BAR_LEGEND = "# weights  + overhead  = cache  . unused"
GROUPS_SHOWN = 16


def gib(size: float) -> float:
    return round(size / GIB, 3)


def layout_json(layout: Layout) -> dict[str, Any]:
    return {key: getattr(layout, key) for key in ("tp", "pp", "dp", "dcp", "ep")}


def _problem_json(problem: Problem) -> dict[str, Any]:
    return {"rule": problem.rule, "message": problem.message}


def verdict_json(verdict: Verdict, nearest: Sequence[Layout] = ()) -> dict[str, Any]:
    memory, speed, others = verdict.memory, verdict.speed, [layout_json(one) for one in nearest]
    report = {
        **layout_json(verdict.layout),
        "replicas": verdict.placement.replicas,
        "nodes_per_replica": verdict.placement.nodes_per_replica,
        "valid": verdict.is_valid,
        "fits": verdict.works,
        "problems": [_problem_json(one) | {"nearest": others} for one in verdict.problems],
        "warnings": [_problem_json(one) for one in verdict.warnings],
    }
    if memory:
        report |= {
            "weights_gib": gib(memory.weights),
            "offloaded_gib": gib(memory.offloaded),
            "overhead_gib": [gib(bound) for bound in memory.overhead_range],
            "kv_cache_gib": gib(memory.cache),
            "kv_bytes_per_token": memory.token_bytes,
            "kv_cache_tokens": memory.tokens,
            "longest_context": memory.longest_context,
            "max_model_len": memory.context,
            "max_concurrency": round(memory.requests, 2),
            "cpu_offload_gb_needed": verdict.offload_gb,
        }
    if speed:
        report["estimated_tokens_per_s"] = {
            "one_request": round(speed.one_request, 1),
            "cluster": round(speed.cluster),
        }
    return report


def notes(judge: Judge) -> list[str]:
    estimates = [
        f"{doubt}, so these figures are estimates. `hwplugin check --verify` asks vLLM itself."
        for doubt in (*judge.model.doubts, *judge.options.doubts())
    ]
    return [*estimates, *judge.cluster.fabric.warnings]


def memory_bar(memory: Memory, width: int) -> str:
    parts = (memory.weights - memory.offloaded, memory.overhead, memory.cache)
    ends = [round(width * end / memory.total) for end in itertools.accumulate(parts)]
    return "".join("#+=."[sum(cell >= end for end in ends)] for cell in range(width))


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
    layout, lines = placement.layout, _tp_groups(placement)
    print(f"Ranks of {layout} on the nodes:", *itertools.islice(lines, GROUPS_SHOWN), sep="\n")
    if next(lines, None):
        print(f"  and so on, for {placement.replicas} replica(s)")
    if idle := placement.nodes * len(placement.device_order) - placement.replicas * layout.devices:
        print(f"  {idle} device(s) stay idle")
