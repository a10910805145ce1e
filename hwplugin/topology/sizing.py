"""The fewest nodes on which a layout carries a rate of requests within targets of latency."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

from hwplugin.topology.estimates.load import LEAST_RATE, Latency, Load, require_amount
from hwplugin.topology.estimates.queueing import Replica
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.planner import demotion

MOST_USE = 0.8  # of the rate that a replica can serve. Waits grow quickly and unsurely above it
OPTIONS_KEPT = 3  # for each device
FRONTIER_FACTORS = (1, 2, 3, 4, 8, 16)  # of the fewest nodes that carry the rate
LEAST_GAIN = 1.05  # in speed, for more nodes to be worth showing


class Target(StrEnum):
    RATE = "request_rate"
    TTFT = "ttft_ms"
    TPOT = "tpot_ms"


@dataclass(frozen=True)
class Demand:
    """On all replicas together. The targets are for the means."""

    request_rate: float
    input_len: int
    output_len: int
    ttft_ms: float | None = None
    tpot_ms: float | None = None

    def __post_init__(self) -> None:
        require_amount(Target.RATE, self.request_rate)
        for target in (Target.TTFT, Target.TPOT):
            if (value := getattr(self, target)) is not None:
                require_amount(target, value)
        Load(self.input_len, self.output_len)

    def on_each_of(self, replicas: int) -> Load:
        rate = max(LEAST_RATE, self.request_rate / replicas)
        return Load(self.input_len, self.output_len, request_rate=rate)

    def __str__(self) -> str:
        targets = (("TTFT", self.ttft_ms), ("TPOT", self.tpot_ms))
        limits = " and ".join(f"a {name} of {limit:,g} ms" for name, limit in targets if limit)
        return f"{self.on_each_of(1)}, within {limits}" if limits else str(self.on_each_of(1))


@dataclass(frozen=True)
class Outcome:
    target: Target
    wanted: float
    reached: float

    @property
    def strain(self) -> float:
        """Above 1, the target is missed by that factor."""
        is_a_floor = self.target is Target.RATE
        return self.wanted / self.reached if is_a_floor else self.reached / self.wanted


@dataclass(frozen=True)
class Deployment:
    """Whole nodes, with as many replicas as they hold."""

    verdict: Verdict
    outcomes: tuple[Outcome, ...]

    @property
    def nodes(self) -> int:
        return self.verdict.placement.nodes

    @property
    def strain(self) -> float:
        return max(outcome.strain for outcome in self.outcomes)

    @property
    def tpot_seconds(self) -> float:
        assert self.verdict.latency
        return self.verdict.latency.tpot_seconds

    @property
    def misses(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.strain > 1]

    @property
    def order(self) -> tuple[int, int, float]:
        """Of equal cost, that with the most to spare is best."""
        return self.nodes, demotion(self.verdict), self.strain


class _Candidate:
    """One layout, on any number of groups of nodes."""

    def __init__(self, judge: Judge, verdict: Verdict, demand: Demand) -> None:
        self.verdict = verdict
        self.demand = demand
        placement = verdict.placement
        self.replica: Replica = judge.roofline(verdict).under(demand.on_each_of(1))
        self.group_rate = self.replica.most_requests_per_s() * MOST_USE * placement.side_by_side
        self.fewest_groups = math.ceil(demand.request_rate / self.group_rate)
        self.span = placement.nodes_per_replica

    def on(self, groups: int) -> Deployment:
        replicas = groups * self.verdict.placement.side_by_side
        placement = replace(self.verdict.placement, nodes=groups * self.span, replicas=replicas)
        latency = replace(self.replica, load=self.demand.on_each_of(replicas)).latency()
        verdict = replace(self.verdict, placement=placement, latency=latency)
        return Deployment(verdict, self._outcomes(latency, groups))

    def fewest(self, most_nodes: int) -> Deployment | None:
        counts = range(self.fewest_groups, most_nodes // self.span + 1)
        if not counts or self.least_strain() > 1 or self.on(counts[-1]).misses:
            return None
        first = bisect.bisect_left(counts, True, key=lambda groups: not self.on(groups).misses)
        return self.on(counts[first])

    def least_strain(self) -> float:
        """Of the latencies, with one request alone. It is much quicker to work out than `on`."""
        alone = replace(self.replica, load=Load(self.demand.input_len, self.demand.output_len))
        _, *latencies = self._outcomes(alone.latency(), 1)
        return max((outcome.strain for outcome in latencies), default=0)

    def _outcomes(self, latency: Latency, groups: int) -> tuple[Outcome, ...]:
        figures = (
            (Target.RATE, self.demand.request_rate, groups * self.group_rate),
            (Target.TTFT, self.demand.ttft_ms, latency.ttft_seconds * 1000),
            (Target.TPOT, self.demand.tpot_ms, latency.tpot_seconds * 1000),
        )
        return tuple(Outcome(name, wanted, got) for name, wanted, got in figures if wanted)


class Sizer:
    """For the layouts that work on one kind of device, on at most the judge's nodes."""

    def __init__(self, judge: Judge, working: Iterable[Verdict], demand: Demand) -> None:
        self._most_nodes = judge.cluster.nodes
        candidates = (_Candidate(judge, verdict, demand) for verdict in working)
        self._candidates = sorted(candidates, key=lambda one: one.fewest_groups * one.span)

    def cheapest(self) -> list[Deployment]:
        """Those that meet the demand, or else the one that is nearest."""
        best: list[Deployment] = []
        for candidate in self._candidates:
            limit = best[-1].nodes if len(best) == OPTIONS_KEPT else self._most_nodes
            if found := candidate.fewest(limit):
                best = sorted([*best, found], key=lambda one: one.order)[:OPTIONS_KEPT]
        if best or not self._candidates:
            return best
        return [self._nearest()]

    def _nearest(self) -> Deployment:
        first, *others = self._candidates
        nearest = first.on(self._most_nodes // first.span)
        for candidate in others:
            groups = self._most_nodes // candidate.span
            of_rate = candidate.demand.request_rate / (groups * candidate.group_rate)
            if of_rate < nearest.strain and candidate.least_strain() < nearest.strain:
                nearest = min(nearest, candidate.on(groups), key=lambda one: one.strain)
        return nearest

    def frontier(self) -> list[Deployment]:
        """Ever more nodes, each time for a shorter TPOT. The other targets hold in all."""
        deployments = (
            candidate.on(groups)
            for candidate in self._candidates
            for groups in (candidate.fewest_groups * factor for factor in FRONTIER_FACTORS)
            if groups * candidate.span <= self._most_nodes
        )
        usable = (one for one in deployments if all(m.target is Target.TPOT for m in one.misses))
        frontier: list[Deployment] = []
        for one in sorted(usable, key=lambda one: (one.nodes, one.tpot_seconds)):
            if not frontier or one.tpot_seconds * LEAST_GAIN < frontier[-1].tpot_seconds:
                frontier.append(one)
        return frontier
