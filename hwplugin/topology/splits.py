"""Prefill and decode replicas on their nodes: what they carry, and the RAM that they need."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Self, TypeVar

from hwplugin.topology.case import Case, Problem
from hwplugin.topology.checks.pairs import check_pair
from hwplugin.topology.estimates.load import Latency, Load
from hwplugin.topology.estimates.split import (
    DecodeReplica,
    PrefillReplica,
    Service,
    Transfer,
    prompt_bytes,
)
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.machines.devices import GIB, Device
from hwplugin.topology.models.quantisation import ceil_div
from hwplugin.topology.planner import demotion
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.placement import Placement

RoleReplica = TypeVar("RoleReplica", PrefillReplica, DecodeReplica)


@dataclass(frozen=True)
class Side(Generic[RoleReplica]):
    """One role in a layout that works."""

    judge: Judge
    verdict: Verdict
    replica: RoleReplica
    rate: float  # the most requests a second of one replica
    seconds_alone: float  # of its part of one request
    rank_bytes: int  # of a prompt's cache
    whole_bytes: int  # likewise, without the copies that several ranks hold
    has_buffer: bool

    @classmethod
    def of(
        cls, kind: type[RoleReplica], judge: Judge, verdict: Verdict, load: Load, has_buffer: bool
    ) -> Self:
        size = prompt_bytes(judge.case(verdict.layout), load.input_len)
        copy = size / _reached(judge, judge.cluster.device.pcie_gb_per_s) if has_buffer else 0
        replica = kind(**vars(judge.roofline(verdict).under(load)), copy_seconds=copy)
        whole = prompt_bytes(judge.case(Layout()), load.input_len)
        rate = replica.most_requests_per_s()
        return cls(judge, verdict, replica, rate, replica.seconds_alone, size, whole, has_buffer)

    @property
    def case(self) -> Case:
        return self.replica.step.case

    @property
    def device(self) -> Device:
        return self.judge.cluster.device

    @property
    def placement(self) -> Placement:
        return self.verdict.placement

    @property
    def ranks_on_a_node(self) -> int:
        placement = self.placement
        return placement.share_size * min(placement.replicas, placement.side_by_side)

    @property
    def buffer_bytes(self) -> int:
        """On its fullest node."""
        assert self.verdict.memory
        return self.verdict.memory.cache * self.ranks_on_a_node * self.has_buffer

    @property
    def ram_bytes(self) -> int:
        """With all that its workers hold, where the device's memory is the node's RAM."""
        memory = self.verdict.memory
        assert memory
        held = memory.weights + memory.overhead + memory.cache
        in_ram = held if self.case.hardware.memory.is_shared else memory.offloaded
        return self.buffer_bytes + in_ram * self.ranks_on_a_node

    def on(self, nodes: int, devices: tuple[int, ...], replicas: int | None) -> Self | None:
        """On no more of these nodes than it needs. By default, with as many replicas as fit."""
        room = replace(self.placement, nodes=nodes, device_order=devices)
        count = replicas or room.most_replicas
        if not 0 < count <= room.most_replicas:
            return None
        used = ceil_div(count, room.side_by_side) * room.nodes_per_replica
        placement = replace(room, nodes=used, replicas=count)
        return replace(self, verdict=replace(self.verdict, placement=placement))


AnySide = Side[PrefillReplica] | Side[DecodeReplica]


@dataclass(frozen=True)
class Split:
    prefill: Side[PrefillReplica]
    decode: Side[DecodeReplica]
    warnings: tuple[Problem, ...] = ()  # of the pair
    shares_nodes: bool = False

    @property
    def sides(self) -> tuple[AnySide, AnySide]:
        return self.prefill, self.decode

    @property
    def nodes(self) -> int:
        counts = [side.placement.nodes for side in self.sides]
        return max(counts) if self.shares_nodes else sum(counts)

    @property
    def demotion(self) -> int:
        return max(demotion(side.verdict) for side in self.sides) + len(self.warnings)

    @cached_property
    def service(self) -> Service:
        prefills, decodes = (side.placement.replicas for side in self.sides)
        return Service(
            self.prefill.replica, prefills, self.decode.replica, decodes, self._transfer()
        )

    @property
    def most_requests_per_s(self) -> float:
        return self.service.most_requests_per_s

    def latency(self, load: Load) -> Latency:
        return self.service.latency(load)

    def devices_paid_for(self) -> Counter[str]:
        """All those of its nodes, by name."""
        devices: Counter[str] = Counter()
        for side in self.sides[: 1 if self.shares_nodes else None]:
            nodes = self.nodes if self.shares_nodes else side.placement.nodes
            devices[side.device.name] += nodes * side.judge.cluster.devices_per_node
        return devices

    def on_own_nodes(
        self, nodes: tuple[int, int], replicas: tuple[int | None, int | None] = (None, None)
    ) -> "Split | None":
        prefill = self.prefill.on(nodes[0], self.prefill.judge.cluster.device_order, replicas[0])
        decode = self.decode.on(nodes[1], self.decode.judge.cluster.device_order, replicas[1])
        return Split(prefill, decode, self.warnings) if prefill and decode else None

    def on_shared_nodes(
        self, nodes: int, for_prefill: int, replicas: tuple[int | None, int | None] = (None, None)
    ) -> "Split | None":
        """Prefill has that many of each node's first devices, and decode the last ones."""
        order = self.prefill.judge.cluster.device_order
        # Counted from the node's two ends, both roles' groups keep to its islands.
        start = for_prefill + (len(order) - for_prefill) % self.decode.placement.share_size
        prefill = self.prefill.on(nodes, order[:for_prefill], replicas[0])
        decode = self.decode.on(nodes, order[start:], replicas[1])
        return Split(prefill, decode, self.warnings, True) if prefill and decode else None

    @property
    def may_share_nodes(self) -> bool:
        first, second = (side.judge.cluster for side in self.sides)
        is_alike = (first.device, first.fabric) == (second.device, second.fabric)
        return is_alike and all(side.placement.nodes_per_replica == 1 for side in self.sides)

    def ram_problem(self, ram_gib: float | None) -> Problem | None:
        """Without `ram_gib`, a node's RAM is known only where it is the device's memory."""
        for sides in [self.sides] if self.shares_nodes else [(side,) for side in self.sides]:
            first = sides[0]
            is_known = first.case.hardware.memory.is_shared
            most = ram_gib or (first.device.memory_gib if is_known else None)
            needed = sum(side.ram_bytes for side in sides) / GIB
            if most and first.has_buffer and needed > most:
                buffers = sum(side.buffer_bytes for side in sides) / GIB
                message = (
                    f"A node of {first.device.name} needs {needed:,.1f} GiB of RAM and has "
                    f"{most:,.1f}: each rank holds a host buffer as large as its cache, "
                    f"{buffers:,.1f} GiB in all. Make the caches smaller with "
                    "--kv-cache-memory-bytes."
                )
                return Problem("host_buffer", message)
        return None

    def _transfer(self) -> Transfer:
        """Every rank has a link of its own, and each decode rank reads its part."""
        prefill, decode = self.sides
        moved = decode.rank_bytes * decode.case.layout.tp
        parts = (moved / prefill.case.layout.engine_devices, decode.rank_bytes)
        seconds, rates = [], []
        for side, size in zip(self.sides, parts, strict=True):
            device = side.device
            speed = device.pcie_gb_per_s if self.nodes == 1 else device.network_gb_per_s
            seconds.append(size / _reached(side.judge, speed))
            rates.append(side.placement.replicas * side.replica.engines / seconds[-1])
        copies = prefill.replica.copy_seconds + decode.replica.copy_seconds
        return Transfer(decode.whole_bytes, max(seconds), copies, min(rates))


def pair_up(
    prefills: Iterable[Side[PrefillReplica]], decodes: list[Side[DecodeReplica]]
) -> tuple[list[Split], list[Problem]]:
    """The pairs that work, not yet on their nodes, and the problems of the nearest other one."""
    pairs, refusals = [], []
    for prefill in prefills:
        for decode in decodes:
            found = check_pair(prefill.case, decode.case)
            if problems := [one for one in found if not one.is_warning]:
                refusals.append(problems)
            else:
                pairs.append(Split(prefill, decode, tuple(found)))
    return pairs, min(refusals, key=len, default=[])


def _reached(judge: Judge, gb_per_s: float) -> float:
    return gb_per_s * 1e9 * judge.pace.link_reached
