"""The `vllm serve` commands of a plan, and the variables that each vendor's libraries read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from hwplugin import envs
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.hardware.records import Backend, Vendor
from hwplugin.launch.plan import PORTS_PER_REPLICA, AnyPlan, Plan, RolePlan
from hwplugin.topology.serving.arguments import option_value
from hwplugin.topology.serving.placement import Share
from hwplugin.topology.serving.roles import Role

VENDORS: Mapping[Backend, Vendor] = MappingProxyType(
    {backend: record.vendor for backend, record in RECORDS.items()}
)


@dataclass(frozen=True)
class Process:
    """One replica's `vllm serve` on one node."""

    plan: Plan
    share: Share

    @property
    def role(self) -> Role | None:
        return self.plan.role if isinstance(self.plan, RolePlan) else None

    @property
    def name(self) -> str:
        return f"{self.role or 'replica'} {self.share.replica}"

    @property
    def transfer_ports(self) -> range:
        """One for each of its data-parallel engines. vLLM is told the first."""
        if not isinstance(self.plan, RolePlan):
            return range(0)
        engines = self.plan.layout.dp
        return self.plan.transfer_ports()[self.share.slot * engines :][:engines]

    @property
    def is_head(self) -> bool:
        return self.share.node_rank == 0

    @property
    def devices(self) -> tuple[int, ...]:
        ids = self.share.devices
        return tuple(sorted(ids)) if VENDORS[self.plan.backend].needs_ascending_ids else ids

    @property
    def api_port(self) -> int:
        return self.plan.api_ports()[self.share.slot]

    @property
    def master_port(self) -> int:
        return self.plan.internal_ports()[1 + PORTS_PER_REPLICA * self.share.slot]

    @property
    def rpc_port(self) -> int:
        return self.master_port + 1

    def listening_ports(self) -> list[int]:
        """vLLM's other sockets take ports that the system picks."""
        ports = [self.api_port]
        if self.plan.nodes_per_replica > 1:
            ports += [self.master_port] + [self.rpc_port] * (self.plan.layout.dp > 1)
        return ports if self.is_head else []

    def command(self, head: str) -> list[str]:
        """For vLLM's own executor, which infers each node's ranks from --nnodes."""
        flags: list[object] = []
        if self.plan.nodes_per_replica > 1:
            flags += ["--nnodes", self.plan.nodes_per_replica, "--node-rank", self.share.node_rank]
            flags += ["--master-addr", head, "--master-port", self.master_port]
            if self.plan.layout.dp > 1:
                flags += ["--data-parallel-rpc-port", self.rpc_port]
        return self._serve(flags)

    def ray_command(self, head: str) -> list[str]:
        """For a head, whose Ray cluster holds the replica's devices and no others."""
        flags: list[object] = ["--distributed-executor-backend", "ray"]
        if self.plan.layout.dp > 1:
            engines = max(1, len(self.devices) // self.plan.placement().layout.engine_devices)
            flags += ["--data-parallel-backend", "ray", "--data-parallel-size-local", engines]
            flags += ["--data-parallel-address", head, "--data-parallel-rpc-port", self.rpc_port]
        return self._serve(flags)

    def _serve(self, node_flags: list[object]) -> list[str]:
        plan = self.plan
        passed = plan.serve_arguments
        flags = [*plan.placement().layout.flags(), *node_flags]
        flags += ["--port", self.api_port] if self.is_head else ["--headless"]
        node_cache = RECORDS[plan.backend].memory.most_cache_bytes
        is_sized = option_value(passed, "--kv-cache-memory-bytes") is not None
        if node_cache and shares_a_cpu(plan) and not is_sized:
            # The host backend cannot know of the replicas beside it.
            workers = len(plan.api_ports()) * len(self.devices)
            flags += ["--kv-cache-memory-bytes", node_cache // workers]
        flags += passed
        if not self.is_head and option_value(passed, "--api-server-count") is not None:
            flags += ["--api-server-count", 0]  # the last wins, and --headless refuses any other
        model = f"./{plan.model}" if plan.model.startswith("-") else plan.model
        return ["vllm", "serve", model, *map(str, flags)]


def default_settings(plan: Plan) -> dict[str, str]:
    """The backend is named, so that a machine of another kind cannot quietly serve with its own."""
    return {envs.BACKEND.name: plan.backend.value, **dict(VENDORS[plan.backend].defaults)}


def shares_a_cpu(plan: Plan) -> bool:
    return RECORDS[plan.backend].is_cpu and len(plan.api_ports()) > 1


def processes_by_node(plan: AnyPlan) -> dict[int, list[Process]]:
    """Only the nodes that have work, which are the first ones of each role."""
    found: dict[int, list[Process]] = {}
    for process in _processes(plan):
        found.setdefault(process.share.node, []).append(process)
    return found


def heads_of(plan: AnyPlan) -> list[Process]:
    """One for each replica."""
    return [process for process in _processes(plan) if process.is_head]


def has_several_groups(plan: AnyPlan) -> bool:
    return len({process.share.node for process in heads_of(plan)}) > 1


def _processes(plan: AnyPlan) -> Iterator[Process]:
    for part in plan.parts():
        for share in part.placement().shares():
            yield Process(part, replace(share, node=part.cluster_nodes()[share.node]))


def device_ids(processes: list[Process]) -> list[int]:
    return sorted(device for process in processes for device in process.devices)
