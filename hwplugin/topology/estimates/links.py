"""The time that a layout's ranks take to exchange a step's tokens."""

import math
from dataclasses import dataclass

from hwplugin.topology.estimates.pace import Pace
from hwplugin.topology.machines.cluster import Cluster, Reach
from hwplugin.topology.serving.placement import Placement

# Assumed. Only an island's figure is fitted, and the others add their difference from it.
COLLECTIVE_SECONDS = (6e-6, 15e-6, 20e-6, 40e-6)  # by Reach
ACROSS_NUMA_SHARE_OF_PCIE = 0.5


@dataclass(frozen=True)
class Link:
    """Of one group of ranks. The sizes are what one rank receives."""

    latency: float
    shared_bytes_per_second: float  # where all ranks get the same bytes
    own_bytes_per_second: float  # where each gets its own

    def shared_seconds(self, size: float) -> float:
        return self.latency + size / self.shared_bytes_per_second

    def own_seconds(self, size: float) -> float:
        return self.latency + size / self.own_bytes_per_second


def link_of(cluster: Cluster, placement: Placement, ranks: int, pace: Pace) -> Link:
    device = cluster.device
    reach = cluster.reach(placement, ranks)
    by_reach = (
        device.island_gb_per_s,
        device.pcie_gb_per_s,
        device.pcie_gb_per_s * ACROSS_NUMA_SHARE_OF_PCIE,
        device.network_gb_per_s,
    )
    shared = own = by_reach[reach]
    if reach is Reach.NETWORK:
        # Bytes that all ranks need enter a node once, through the ports of all its devices.
        in_node = by_reach[cluster.reach(placement, placement.share_size)]
        shared = min(own * placement.share_size, max(own, in_node))
    rounds = max(1.0, math.log2(ranks))
    latency = pace.collective_seconds * rounds + COLLECTIVE_SECONDS[reach] - COLLECTIVE_SECONDS[0]
    reached = 1e9 * pace.link_reached
    return Link(latency, shared * reached, own * reached)
