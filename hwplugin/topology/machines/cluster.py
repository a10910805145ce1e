"""Equal nodes of one kind of device, and the link that a group of ranks talks over."""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property

from hwplugin.topology.machines.devices import Device
from hwplugin.topology.machines.fabric import Fabric
from hwplugin.topology.serving.placement import Placement

USABLE_SHARE_OF_LABEL = 0.95  # as on a 910B3


class Reach(IntEnum):
    """The slowest kind of link inside a group."""

    ISLAND = 0
    PCIE = 1
    ACROSS_NUMA = 2
    NETWORK = 3


def usual_fabric(device: Device, devices_per_node: int) -> Fabric:
    return with_usual_islands(Fabric(tuple(range(devices_per_node))), device)


def with_usual_islands(fabric: Fabric, device: Device) -> Fabric:
    """Where the fabric does not say how its devices are linked."""
    if fabric.islands is not None:
        return fabric
    devices, size = fabric.devices, device.island_size
    islands = tuple(devices[start : start + size] for start in range(0, len(devices), size))
    return replace(fabric, islands=islands if size > 1 else ())


def as_found(device: Device, fabric: Fabric) -> Device:
    """With less memory, where the machine's own devices have less."""
    usable = min(fabric.memory_mib, default=math.inf) / 1024 * USABLE_SHARE_OF_LABEL
    is_smaller = usable < device.memory_gib * USABLE_SHARE_OF_LABEL
    return device.model_copy(update={"memory_gib": usable}) if is_smaller else device


@dataclass(frozen=True)
class Cluster:
    device: Device
    nodes: int
    fabric: Fabric
    _reaches: dict[tuple[int, int], Reach] = field(default_factory=dict, compare=False)

    @property
    def devices_per_node(self) -> int:
        return len(self.fabric.devices)

    @cached_property
    def device_order(self) -> tuple[int, ...]:
        return self.fabric.device_order()

    @property
    def closest(self) -> Reach:
        return Reach.ISLAND if self.fabric.islands else Reach.PCIE

    def reach(self, placement: Placement, ranks: int) -> Reach:
        """Of the groups that are runs of this many ranks."""
        share = placement.share_size
        if share % ranks:
            return Reach.NETWORK
        used = share * min(placement.replicas, placement.side_by_side)
        if (ranks, used) not in self._reaches:
            runs = (self.device_order[start : start + ranks] for start in range(0, used, ranks))
            self._reaches[ranks, used] = max(self._reach_of(set(run)) for run in runs)
        return self._reaches[ranks, used]

    def _reach_of(self, devices: set[int]) -> Reach:
        fabric = self.fabric
        if len(devices) == 1 or any(devices <= set(island) for island in fabric.islands or ()):
            return Reach.ISLAND
        is_local = not fabric.numa_groups or any(devices <= set(g) for g in fabric.numa_groups)
        return Reach.PCIE if is_local else Reach.ACROSS_NUMA
