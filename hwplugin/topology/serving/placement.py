"""Where replicas go on a cluster of equal nodes. A replica is one `vllm serve` deployment."""

from collections.abc import Iterator
from dataclasses import dataclass

from hwplugin.topology.serving.layout import Layout


@dataclass(frozen=True)
class Share:
    """What one replica has on one node."""

    replica: int
    slot: int  # among the replicas that stand side by side on these nodes
    node: int  # in the cluster
    node_rank: int  # in the replica
    ranks: range  # in vLLM's order: DP outermost, then PP, then TP
    devices: tuple[int, ...]  # one for each of those ranks

    @property
    def head_node(self) -> int:
        return self.node - self.node_rank


@dataclass(frozen=True)
class Placement:
    """Replicas fill the first group of nodes side by side, and then the next group."""

    layout: Layout
    nodes: int
    device_order: tuple[int, ...]  # a node's device ids, with close devices next to each other
    nodes_per_replica: int
    replicas: int

    @property
    def share_size(self) -> int:
        return self.layout.devices // self.nodes_per_replica

    @property
    def side_by_side(self) -> int:
        return len(self.device_order) // self.share_size

    @property
    def most_replicas(self) -> int:
        return self.nodes // self.nodes_per_replica * self.side_by_side

    def objection(self) -> str | None:
        """Why this geometry does not divide. Nothing else here holds unless this is None."""
        layout, span, per_node = self.layout, self.nodes_per_replica, len(self.device_order)
        ranks = f"TP {layout.tp} x PP {layout.pp} x DP {layout.dp} = {layout.devices} ranks"
        if span > self.nodes:
            return f"{ranks} take {span} nodes of {per_node} devices, and there are {self.nodes}."
        if layout.devices % span:
            return (
                f"{ranks} do not divide over {span} nodes: "
                f"{layout.devices} % {span} = {layout.devices % span}."
            )
        share, engine = self.share_size, layout.engine_devices
        if share > per_node:
            return f"{ranks} over {span} node(s) are {share} a node, and a node has {per_node}."
        if share % engine and engine % share:
            return (
                f"{ranks} over {span} nodes are {share} a node, which neither holds whole "
                f"engines of TP x PP = {engine} ranks nor divides one."
            )
        if self.replicas > self.most_replicas:
            return (
                f"{self.replicas} replicas do not fit: {self.nodes // span} group(s) of {span} "
                f"node(s) x {self.side_by_side} side by side = {self.most_replicas}."
            )
        return None

    def shares(self) -> Iterator[Share]:
        size = self.share_size
        for replica in range(self.replicas):
            group, slot = divmod(replica, self.side_by_side)
            devices = self.device_order[slot * size : (slot + 1) * size]
            for node_rank in range(self.nodes_per_replica):
                node = group * self.nodes_per_replica + node_rank
                ranks = range(node_rank * size, (node_rank + 1) * size)
                yield Share(replica, slot, node, node_rank, ranks, devices)
