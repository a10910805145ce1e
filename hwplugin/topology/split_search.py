"""Searches the splits: the best on given nodes, or the cheapest that meets a demand."""

import bisect
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from hwplugin.topology import planner
from hwplugin.topology.case import Problem
from hwplugin.topology.estimates.load import LEAST_RATE, Latency, Load
from hwplugin.topology.estimates.queueing import Replica
from hwplugin.topology.estimates.split import DecodeReplica, PrefillReplica
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.models.quantisation import ceil_div
from hwplugin.topology.planner import Objective, Wishes
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.roles import Role
from hwplugin.topology.serving.transfer import uses_host_buffer
from hwplugin.topology.sizing import MOST_USE, Demand
from hwplugin.topology.splits import AnySide, RoleReplica, Side, Split, pair_up

SHORTLIST = 6  # of those that carry most, and as many of the quickest, are put under the load
LEAST_GAIN = 1.05  # for a split to count as better than plain replicas, which are simpler


@dataclass(frozen=True)
class RoleWishes:
    """The judge has the role's device and flags, and the most nodes that it could take."""

    judge: Judge
    wishes: Wishes
    nodes: int | None = None
    replicas: int | None = None


@dataclass(frozen=True)
class Plain:
    """Plain replicas, with what a split is compared by. Loads are those of all together."""

    verdict: Verdict
    replica: Replica
    device: str

    @classmethod
    def of(cls, judge: Judge, verdict: Verdict, lengths: Load) -> "Plain":
        return cls(verdict, judge.roofline(verdict).under(lengths), judge.cluster.device.name)

    def devices_paid_for(self) -> dict[str, int]:
        return {self.device: self.nodes * len(self.verdict.placement.device_order)}

    @property
    def nodes(self) -> int:
        return self.verdict.placement.nodes

    @property
    def demotion(self) -> int:
        return planner.demotion(self.verdict)

    @cached_property
    def most_requests_per_s(self) -> float:
        return self.replica.most_requests_per_s() * self.verdict.placement.replicas

    def latency(self, load: Load) -> Latency:
        clients = load.max_concurrency or (None if load.request_rate else 1)
        replicas = self.verdict.placement.replicas
        own = replace(
            load,
            max_concurrency=clients and ceil_div(clients, replicas),
            request_rate=load.request_rate and max(LEAST_RATE, load.request_rate / replicas),
            prompts=ceil_div(load.prompts, replicas),
        )
        one = replace(self.replica, load=own).latency()
        output = one.output_tokens_per_s * replicas
        if clients:  # there may be too few to go round
            output = min(output, clients * load.output_len / one.request_seconds)
        return replace(one, load=load, output_tokens_per_s=output)


Rival = TypeVar("Rival", Split, Plain)


def merit(rival: Split | Plain, load: Load | None, objective: Objective) -> tuple[bool, int, float]:
    """More is better. With no load, it is what the deployment carries when it is full."""
    latency = rival.latency(load) if load else None
    if latency and objective is Objective.LATENCY:
        score = 1 / latency.request_seconds
    elif latency and latency.load.request_rate is None:
        score = latency.output_tokens_per_s
    else:  # all that keep up with a rate have the same output
        score = rival.most_requests_per_s
    return latency is None or latency.keeps_up, -rival.demotion, score


def is_better(split: Split, plain: Plain, load: Load | None, objective: Objective) -> bool:
    keeps_up, promotion, score = merit(plain, load, objective)
    return merit(split, load, objective) > (keeps_up, promotion, score * LEAST_GAIN)


def best_of(rivals: Sequence[Rival], load: Load | None, objective: Objective) -> Rival | None:
    def ample(rival: Rival) -> tuple[int, float]:
        return rival.demotion, -rival.most_requests_per_s

    def quick(rival: Rival) -> tuple[bool, int, float]:
        falls_behind = bool(load and (load.request_rate or 0) >= rival.most_requests_per_s)
        return falls_behind, rival.demotion, _seconds_alone(rival)

    shortlist = heapq.nsmallest(SHORTLIST, rivals, key=ample)
    shortlist += heapq.nsmallest(SHORTLIST, rivals, key=quick) if load else []
    return max(shortlist, key=lambda rival: merit(rival, load, objective), default=None)


def _seconds_alone(rival: Split | Plain) -> float:
    if isinstance(rival, Plain):
        return rival.replica.latency().request_seconds
    return rival.prefill.seconds_alone + rival.decode.seconds_alone


class SplitSearch:
    """`problems` says why, where a search has found nothing."""

    def __init__(
        self, prefill: RoleWishes, decode: RoleWishes, lengths: Load, ram_gib: float | None
    ) -> None:
        self.problems: list[Problem] = []
        self._roles = (prefill, decode)
        self._lengths = lengths
        self._ram_gib = ram_gib
        # Unless they are asked for: DCP does nothing for a prompt, and NIXL refuses decode's PP.
        prefills = self._sides(Role.PREFILL, PrefillReplica, prefill, dcp=prefill.wishes.dcp or 1)
        decodes = self._sides(Role.DECODE, DecodeReplica, decode, pp=decode.wishes.pp or 1)
        self._pairs, refusals = pair_up(prefills, decodes)
        if not self._pairs:
            self.problems += refusals

    def best(self, nodes: int, load: Load | None, objective: Objective) -> Split | None:
        """Each pair divides the nodes so that neither role holds the other up."""
        splits = []
        for pair in self._pairs:
            fitting = filter(self._fits_ram, filter(None, self._divisions(pair, nodes)))
            splits += heapq.nlargest(1, fitting, key=lambda one: one.most_requests_per_s)
        if not splits and not self.problems:
            least = min(self._pairs, key=lambda one: sum(s.case.layout.devices for s in one.sides))
            wanted = " and ".join(
                f"{wishes.replicas or 1} {role} replica(s) of {side.case.layout}"
                for role, wishes, side in zip(Role, self._roles, least.sides, strict=True)
            )
            message = f"{nodes} node(s) do not hold {wanted}. Give more nodes or devices."
            self.problems.append(Problem("geometry", message))
        return best_of(splits, load, objective)

    def cheapest(
        self, demand: Demand, most_nodes: int, cost: Callable[[Split], float]
    ) -> Split | None:
        sizer = _Sizer(demand, most_nodes)
        # What carries the rate costs no more than what also meets the targets.
        bounds = (
            (sizer.placed(pair, *map(sizer.for_rate, pair.sides)), pair) for pair in self._pairs
        )
        best: Split | None = None

        def order(split: Split) -> tuple[float, int, float]:
            return cost(split), split.demotion, -split.most_requests_per_s

        placed = [(cost(bound), pair) for bound, pair in bounds if bound]
        for least_cost, pair in sorted(placed, key=lambda one: one[0]):
            if best and least_cost > cost(best):
                break
            if (found := sizer.fewest(pair)) and self._fits_ram(found):
                best = min(best or found, found, key=order)
        if not best and not self.problems:
            message = f"None meets the targets on {most_nodes} node(s). Ease them, or allow more."
            self.problems.append(Problem("load", message))
        return best

    def _sides(
        self, role: Role, kind: type[RoleReplica], asked: RoleWishes, **narrowed: int
    ) -> list[Side[RoleReplica]]:
        judge = asked.judge
        surveyed = planner.survey(judge, replace(asked.wishes, **narrowed))  # type: ignore[arg-type]
        has_buffer = uses_host_buffer(*(one.judge.cluster.device.backend for one in self._roles))
        alike: dict[tuple[int, ...], list[Side[RoleReplica]]] = {}
        for verdict in (one for one in surveyed if one.works):
            layout = verdict.layout
            key = (layout.tp, layout.pp > 1, layout.dcp, layout.devices, planner.demotion(verdict))
            side = Side.of(kind, judge, verdict, self._lengths, has_buffer)
            alike.setdefault(key, []).append(side)
        if not alike:
            nearest = planner.least_wrong(surveyed or [judge.judge(Layout())])
            self.problems += [
                replace(one, message=f"As {role}, {nearest.layout}: {one.message}")
                for one in nearest.problems
            ]
        # Layouts that pair up and fill nodes alike compete here, so that there are few pairs.
        kept = []
        for sides in alike.values():
            ample = max(sides, key=lambda one: one.rate)
            quick = min(sides, key=lambda one: one.seconds_alone)
            kept += [ample] if ample is quick else [ample, quick]
        return kept

    def _fits_ram(self, split: Split) -> bool:
        problem = split.ram_problem(self._ram_gib)
        if problem and not self.problems:
            self.problems.append(problem)
        return problem is None

    def _divisions(self, pair: Split, nodes: int) -> Iterator[Split | None]:
        first, second = self._roles
        replicas = (first.replicas, second.replicas)
        if first.nodes and second.nodes:
            yield pair.on_own_nodes((first.nodes, second.nodes), replicas)
            return
        prefill, decode = (side.placement for side in pair.sides)
        spans = (prefill.nodes_per_replica, decode.nodes_per_replica)
        for own in self._balance(pair, nodes, spans, (prefill.side_by_side, decode.side_by_side)):
            yield pair.on_own_nodes((own, nodes - own), replicas)
        if pair.may_share_nodes:
            shares = (prefill.share_size, decode.share_size)
            for own in self._balance(pair, len(prefill.device_order), shares, (nodes, nodes)):
                yield pair.on_shared_nodes(nodes, own, replicas)

    def _balance(
        self, pair: Split, total: int, lots: tuple[int, int], replicas: tuple[int, int]
    ) -> list[int]:
        """Prefill's best parts of `total`, where each role's lot holds that many replicas."""
        first, second = self._roles
        if first.replicas:
            return [min(total, ceil_div(first.replicas, replicas[0]) * lots[0])]
        if second.replicas:
            return [max(0, total - ceil_div(second.replicas, replicas[1]) * lots[1])]
        rates = (pair.prefill.rate * replicas[0], pair.decode.rate * replicas[1])
        needs = [lot / rate for lot, rate in zip(lots, rates, strict=True)]
        fewer = int(total * needs[0] / sum(needs) / lots[0])
        for_decode = {max(1, (total - n * lots[0]) // lots[1]) for n in (max(1, fewer), fewer + 1)}
        return [max(0, total - count * lots[1]) for count in sorted(for_decode)]


class _Sizer:
    """Decode's replicas settle the TPOT, and then prefill's the TTFT."""

    def __init__(self, demand: Demand, most_nodes: int) -> None:
        self._demand = demand
        self._most_nodes = most_nodes
        self._decodes: dict[Layout, int | None] = {}

    def for_rate(self, side: AnySide) -> int:
        return math.ceil(self._demand.request_rate / (side.rate * MOST_USE))

    def fewest(self, pair: Split) -> Split | None:
        demand, layout = self._demand, pair.decode.case.layout
        if layout not in self._decodes:
            self._decodes[layout] = self._fewest_decodes(pair.decode)
        decodes = self._decodes[layout]
        if not decodes:
            return None
        decoded = pair.decode.replica.at_rate(demand.request_rate / decodes)
        seconds_left = (demand.ttft_ms or math.inf) / 1000 - decoded.ttft_seconds

        def is_settled(prefills: int) -> bool:
            """It is enough, or else too many for the nodes."""
            split = self.placed(pair, prefills, decodes)
            return split is None or (
                split.service.transfer.most_per_s * MOST_USE >= demand.request_rate
                and split.service.before_decode(demand.request_rate) <= seconds_left
            )

        prefills = self._least(pair.prefill, is_settled)
        return self.placed(pair, prefills, decodes) if prefills else None

    def placed(self, pair: Split, prefills: int, decodes: int) -> Split | None:
        """On the fewest whole nodes, with as many replicas as those hold."""
        first, second = (side.placement for side in pair.sides)
        own = (
            ceil_div(prefills, first.side_by_side) * first.nodes_per_replica,
            ceil_div(decodes, second.side_by_side) * second.nodes_per_replica,
        )
        if pair.may_share_nodes:
            per_node = len(first.device_order)
            least = ceil_div(prefills * first.share_size + decodes * second.share_size, per_node)
            for nodes in range(least, min(sum(own), self._most_nodes + 1)):
                for_prefill = ceil_div(prefills, nodes) * first.share_size
                if for_prefill + ceil_div(decodes, nodes) * second.share_size <= per_node:
                    return pair.on_shared_nodes(nodes, for_prefill)
        return pair.on_own_nodes(own) if sum(own) <= self._most_nodes else None

    def _fewest_decodes(self, side: Side[DecodeReplica]) -> int | None:
        demand = self._demand
        most_seconds = (demand.tpot_ms or math.inf) / 1000
        if side.replica.tpot(1, 1) > most_seconds:
            return None

        def is_enough(decodes: int) -> bool:
            return side.replica.at_rate(demand.request_rate / decodes).tpot_seconds <= most_seconds

        return self._least(side, is_enough)

    def _least(self, side: AnySide, holds: Callable[[int], bool]) -> int | None:
        most = replace(side.placement, nodes=self._most_nodes).most_replicas
        counts = range(self.for_rate(side), most + 1)
        if counts and holds(counts[0]):
            return counts[0]
        first = bisect.bisect_left(counts, True, key=holds)
        return counts[first] if first < len(counts) else None
