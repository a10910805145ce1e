"""Searches the layouts that a cluster allows, and ranks those that work."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from hwplugin.topology.case import Case
from hwplugin.topology.checks.rules import check_layout
from hwplugin.topology.checks.shard_rules import SLOW_KERNEL
from hwplugin.topology.estimates.memory import most_context
from hwplugin.topology.judge import TP_ACROSS_LINKS, TP_ACROSS_NODES, Judge, Verdict
from hwplugin.topology.serving.layout import Layout

# The bounds of the search, which keep its time the same on any cluster. Flags may exceed them.
MOST_REPLICA_DEVICES = 256
MOST_TP = 64
PIPELINE_DEPTHS = range(1, 17)
MOST_PP_WITH_DCP = 4
MOST_PP_WITH_DP = 2
NEAREST_SHOWN = 3
AMPLE_REQUESTS = 2  # of the full context, with which one surely fits
_DEMOTIONS = {SLOW_KERNEL: 1, TP_ACROSS_LINKS: 2, TP_ACROSS_NODES: 4}


class Objective(StrEnum):
    LATENCY = "latency"
    THROUGHPUT = "throughput"
    CAPACITY = "capacity"


@dataclass(frozen=True)
class Wishes:
    """The layout flags that were given."""

    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    dcp: int | None = None
    ep: bool | None = None
    eplb: bool = False
    redundant_experts: int = 0

    def layout(self, tp: int, nodes_per_replica: int | None, devices_per_node: int) -> Layout:
        """With vLLM's defaults for the rest, but for a pipeline stage on each of the nodes."""
        dp, span = self.dp or 1, nodes_per_replica or 1
        dp_takes_the_nodes = dp > 1 and tp * dp > devices_per_node
        pp = self.pp or (max(1, span // dp) if dp_takes_the_nodes else span)
        return Layout(tp, pp, dp, self.dcp or 1, bool(self.ep), self.eplb, self.redundant_experts)


def survey(judge: Judge, wishes: Wishes) -> list[Verdict]:
    """A verdict on each layout worth trying. -tp or a replica's number of nodes settle one."""
    per_node, span = judge.cluster.devices_per_node, judge.nodes_per_replica
    if wishes.tp:
        return [judge.judge(wishes.layout(wishes.tp, span, per_node))]
    if not span:
        return list(_search(judge, wishes))
    verdicts = []
    for tp in range(min(span * per_node, judge.model.heads), 0, -1):  # the widest that works
        verdict = judge.judge(wishes.layout(tp, span, per_node))
        if tp == 1 or not verdict.placement.objection():
            verdicts.append(verdict)
        if verdict.works:
            break
    return verdicts


def _search(judge: Judge, wishes: Wishes) -> Iterator[Verdict]:
    broken: set[tuple[int, bool, int, int]] = set()
    for layout in _candidates(judge, wishes):
        # Neither PP nor DCP mends a broken rule, so the simplest layout speaks for the rest.
        simpler = {
            (layout.tp, layout.ep, dp, dcp) for dp in (1, layout.dp) for dcp in (1, layout.dcp)
        }
        if layout.ep and layout.dp > 1 and judge.model.heads % layout.tp == 0:
            simpler = {key for key in simpler if key[2] > 1}  # DP copies the shared expert
        if simpler & broken:
            continue
        verdict = judge.judge(layout)
        if verdict.placement.objection() and layout.devices > _least_devices(wishes):
            continue
        if not verdict.is_valid and layout.pp == (wishes.pp or 1):
            broken.add((layout.tp, layout.ep, layout.dp, layout.dcp))
        is_plain = layout.dcp == (wishes.dcp or 1)
        if verdict.works or is_plain or (judge.model.is_mla and not verdict.is_valid):
            yield verdict


def _least_devices(wishes: Wishes) -> int:
    return (wishes.pp or 1) * (wishes.dp or 1)


def _candidates(judge: Judge, wishes: Wishes) -> list[Layout]:
    """The smallest first."""
    model, per_node = judge.model, judge.cluster.devices_per_node
    total = judge.cluster.nodes * per_node
    most = max(min(total, MOST_REPLICA_DEVICES), _least_devices(wishes))
    sizes = {size for size in range(1, most + 1) if _is_tidy(size, per_node) or size == total}
    tps = [tp for tp in range(1, min(most, MOST_TP) + 1) if tp <= per_node or model.heads % tp == 0]
    depths = {*PIPELINE_DEPTHS, *(n for n in (per_node, judge.cluster.nodes, total) if n <= most)}
    pps = [wishes.pp] if wishes.pp else sorted(pp for pp in depths if pp <= len(model.layers))
    layouts = []
    for tp, pp in itertools.product(tps, pps):
        eps = [bool(wishes.ep)] if wishes.ep is not None or not model.experts else [False, True]
        dps = [size // (tp * pp) for size in sizes if size % (tp * pp) == 0 and size > tp * pp]
        for ep in eps:
            # Without EP, replicas do all that DP does.
            has_dp = ep and model.experts and (wishes.pp or pp <= MOST_PP_WITH_DP)
            for dp in [wishes.dp] if wishes.dp else [1, *(dps if has_dp else ())]:
                if tp * pp * dp > most or (ep and tp * dp == 1 and wishes.ep is None):
                    continue
                has_dcp = dp == (wishes.dp or 1) and (wishes.pp or pp <= MOST_PP_WITH_DCP)
                dcps = [dcp for dcp in range(1, tp + 1 if has_dcp else 2) if tp % dcp == 0]
                layouts += [
                    Layout(tp, pp, dp, dcp, ep, wishes.eplb, wishes.redundant_experts)
                    for dcp in ([wishes.dcp] if wishes.dcp else dcps)
                ]
    return sorted(layouts, key=lambda one: (one.devices, one.pp, one.dp, one.dcp, one.ep))


def _is_tidy(devices: int, per_node: int) -> bool:
    """An equal part of a node, or a power of two of whole nodes."""
    nodes, rest = divmod(devices, per_node)
    return per_node % devices == 0 or (not rest and nodes & (nodes - 1) == 0)


def rank(verdicts: Iterable[Verdict], objective: Objective) -> list[Verdict]:
    """Those that work, best first. Slow links and kernels outweigh the estimate."""

    def key(verdict: Verdict) -> tuple[float, ...]:
        assert verdict.speed
        assert verdict.memory
        engines = verdict.placement.replicas * verdict.layout.dp
        scores = {
            Objective.THROUGHPUT: verdict.speed.cluster,
            Objective.LATENCY: verdict.speed.one_request,
            Objective.CAPACITY: verdict.memory.tokens * engines,
        }
        falls_behind = False
        if latency := verdict.latency:
            falls_behind = not latency.keeps_up
            scores[Objective.THROUGHPUT] = latency.output_tokens_per_s * verdict.placement.replicas
            scores[Objective.LATENCY] = 1 / latency.request_seconds
        others = (-score for score in scores.values())
        return (falls_behind, demotion(verdict), -scores[objective], *others)

    return sorted((verdict for verdict in verdicts if verdict.works), key=key)


def demotion(verdict: Verdict) -> int:
    return sum(_DEMOTIONS.get(rule, 0) for rule in {one.rule for one in verdict.warnings})


def nearest(layout: Layout, working: Iterable[Layout]) -> list[Layout]:
    def distance(other: Layout) -> float:
        changes = (other.pp != layout.pp, other.dp != layout.dp, other.dcp != layout.dcp)
        sizes = abs(math.log2(other.devices / layout.devices)) + abs(
            math.log2(other.tp / layout.tp)
        )
        return sizes + sum(changes) + (other.ep != layout.ep) / 2

    return heapq.nsmallest(NEAREST_SHOWN, (one for one in working if one != layout), key=distance)


def least_wrong(rejected: Iterable[Verdict]) -> Verdict:
    """The valid one that lacks least memory, or else the first."""
    return min(
        rejected,
        key=lambda one: (not one.memory, max(0, one.memory.shortfall) if one.memory else 0),
    )


def on_this_cluster(judge: Judge) -> Iterator[Verdict]:
    """The layouts that work, whatever was wished for, the smallest first."""
    free = replace(judge, nodes_per_replica=None, replicas=1, estimates_speed=False)
    return (verdict for verdict in _search(free, Wishes()) if verdict.works)


def on_any_number_of_nodes(judge: Judge) -> Iterator[Verdict]:
    cluster = replace(judge.cluster, nodes=MOST_REPLICA_DEVICES)
    return on_this_cluster(replace(judge, cluster=cluster))


def smallest(judge: Judge, known: Iterable[Verdict]) -> Verdict | None:
    """Of those that work on any number of nodes. Flags may have named one beyond the search."""
    found = itertools.chain(itertools.islice(on_any_number_of_nodes(judge), 1), known)
    return min(
        (one for one in found if one.works), key=lambda one: one.layout.devices, default=None
    )


def nearest_by_rules(case: Case) -> list[Layout]:
    """For the engine, which knows neither its cluster nor what would fit."""
    given = case.layout
    layouts = (
        Layout(tp, max(1, given.engine_devices // tp), given.dp, math.gcd(tp, given.dcp), ep)
        for tp in range(1, 2 * given.tp + 1)
        for ep in {given.ep, bool(case.model.experts)}
    )
    return nearest(
        given,
        (
            layout
            for layout in layouts
            if all(found.is_warning for found in check_layout(replace(case, layout=layout)))
        ),
    )


def context_arguments(judge: Judge, verdict: Verdict) -> list[str]:
    """vLLM refuses a context that does not fit, and our figure for the cache is an estimate."""
    most = most_context(judge.case(verdict.layout))
    assert verdict.memory
    if most < judge.model.context:  # the backend refuses more before it would shorten it
        return ["--max-model-len", str(verdict.memory.longest_context)]
    return ["--max-model-len", "auto"] if verdict.memory.requests < AMPLE_REQUESTS else []
