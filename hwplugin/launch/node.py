"""Fits a node's part of a plan to the machine that runs it, or says why it does not fit."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from hwplugin import envs
from hwplugin.errors import BadInputError
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.launch import network
from hwplugin.launch.plan import AnyPlan, Plan, SplitPlan
from hwplugin.launch.processes import (
    VENDORS,
    Process,
    default_settings,
    device_ids,
    has_several_groups,
    processes_by_node,
    shares_a_cpu,
)
from hwplugin.topology.serving.arguments import option_value


@dataclass(frozen=True)
class Node:
    plan: Plan  # where two roles share the node, the first one's
    index: int  # in the cluster
    processes: list[Process]
    head: str  # the address of its group's head; empty where a replica needs none
    shared_settings: dict[str, str]
    device_names: dict[int, str]
    split_plan: SplitPlan | None = None
    first_node: str = ""  # the address of node 0; empty where no other group reports to it
    address: str = ""  # its own; empty where no other node needs it

    @property
    def whole_plan(self) -> AnyPlan:
        return self.split_plan or self.plan

    @property
    def replica_count(self) -> int:
        """On all nodes."""
        return sum(part.replicas for part in self.whole_plan.parts())

    @property
    def head_index(self) -> int:
        return self.processes[0].share.head_node

    @property
    def api_host(self) -> str:
        """Empty for every interface."""
        return _api_host(self.plan)

    def url(self, process: Process) -> str:
        """For clients and other nodes."""
        return _url(process, self.head or self.address)

    def local_url(self, process: Process) -> str:
        return _url(process, "")

    def settings(self, process: Process) -> dict[str, str]:
        settings = {}
        if variable := VENDORS[process.plan.backend].devices:
            settings[variable.name] = ",".join(self.device_names[one] for one in process.devices)
        settings |= self.shared_settings
        if process.transfer_ports:
            settings |= envs.unless_set(
                default_settings(process.plan)
                | {envs.VLLM_NIXL_SIDE_CHANNEL_HOST.name: self.address or network.LOOPBACK}
            )
            settings[envs.VLLM_NIXL_SIDE_CHANNEL_PORT.name] = str(process.transfer_ports[0])
        return settings

    def refuse_busy_ports(self) -> None:
        for host, port in self._listening_addresses():
            network.refuse_busy_ports(host, [port])

    @contextlib.contextmanager
    def ports_reserved(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for host, port in self._listening_addresses():
                stack.enter_context(network.reserved(host, port))
            yield

    def _listening_addresses(self) -> Iterator[tuple[str, int]]:
        for process in self.processes:
            for port in process.listening_ports():
                yield _api_host(process.plan) if port == process.api_port else self.head, port
            for port in process.transfer_ports if process.is_head else ():
                yield self.settings(process)[envs.VLLM_NIXL_SIDE_CHANNEL_HOST.name], port


def prepare_node(
    plan: AnyPlan,
    index: int | None,
    head: str | None,
    first_node: str | None = None,
    has_router: bool = False,
) -> Node | None:
    """None for a node that the plan leaves idle."""
    by_node = processes_by_node(plan)
    if index is None and len(by_node) == 1:
        index = 0
    if index is None or not 0 <= index < plan.nodes:
        raise BadInputError(
            f"The plan is for {plan.nodes} node(s).",
            f"Give --node-rank, this node's index in the whole cluster: 0 to {plan.nodes - 1}.",
        )
    if not (processes := by_node.get(index)):
        return None
    network.refuse_another_nodes_settings()
    part, split_plan = processes[0].plan, plan if isinstance(plan, SplitPlan) else None
    head_address = _head_address(processes[0], head)
    first_address = ""
    if (
        has_several_groups(plan)
        and processes[0].is_head
        and (has_router or first_node or split_plan)
    ):
        first_address = _first_address(processes, first_node, head)
    defaults = default_settings(part)
    own_address = ""
    if peer := head_address or first_address:
        own_address = network.own_address(peer)
        defaults |= _network_defaults(part, own_address)
    defaults |= _thread_defaults(processes)
    with_devices = [process for process in processes if VENDORS[process.plan.backend].devices]
    sharers = with_devices or processes
    names = _device_names(sharers[0].plan, device_ids(sharers))
    return Node(
        *(part, index, processes, head_address, envs.unless_set(defaults), names),
        split_plan=split_plan,
        first_node=first_address,
        address=own_address,
    )


def link_port(plan: AnyPlan, index: int | None) -> int | None:
    """The port of its head that this node connects to. None unless it is a follower."""
    processes = processes_by_node(plan).get(index or 0, [])
    return next((one.plan.internal_port for one in processes if not one.is_head), None)


def _api_host(plan: Plan) -> str:
    return option_value(plan.serve_arguments, "--host") or ""


def _url(process: Process, own_address: str) -> str:
    host = network.reachable(_api_host(process.plan), own_address)
    return network.url_of(host, process.api_port, "https" if process.plan.has_tls() else "http")


def _thread_defaults(processes: list[Process]) -> dict[str, str]:
    """Replicas that compute on the same CPU share its cores."""
    on_cpu = [process for process in processes if RECORDS[process.plan.backend].is_cpu]
    if len(on_cpu) < 2 and not any(shares_a_cpu(process.plan) for process in on_cpu):
        return {}
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    return {envs.OMP_NUM_THREADS.name: str(max(1, cores // len(device_ids(on_cpu))))}


def _first_address(processes: list[Process], first_node: str | None, head: str | None) -> str:
    """--head stands in for --first-node wherever it can mean node 0."""
    index, plan = processes[0].share.node, processes[0].plan
    remedy = "Give every head --first-node, with the address of node 0."
    name = first_node or (head if index == 0 or plan.nodes_per_replica == 1 else None)
    if not name:
        raise BadInputError(
            f"The groups report to node 0, and node {index} is not told how.", remedy
        )
    address = network.resolve(name)
    if network.is_loopback(address):  # several nodes on one machine
        return address
    if network.is_own(address) != (index == 0):
        whose = "not this machine's" if index == 0 else "this machine's own"
        raise BadInputError(f"This is node {index}, and {address} is {whose} address.", remedy)
    if index and any(network.is_loopback(_api_host(process.plan)) for process in processes):
        raise BadInputError(
            f"Node 0 cannot reach the replicas of node {index}, which have a loopback --host.",
            "Make the plan without it.",
        )
    return address


def _head_address(process: Process, name: str | None) -> str:
    span, share = process.plan.nodes_per_replica, process.share
    if span == 1 and name is None:
        return ""
    remedy = (
        f"Nodes {share.head_node} to {share.head_node + span - 1} of the cluster form a group, "
        f"and each takes --head with the address of node {share.head_node}."
    )
    if not name:
        raise BadInputError(f"Node {share.node} needs --head.", remedy)
    address = network.resolve(name)
    if process.is_head and not network.is_own(address):
        if span == 1:  # each node is its own head, so the cluster's first may be named on all
            return ""
        raise BadInputError(
            f"Node {share.node} is a head, but {address} is not this machine's address.", remedy
        )
    return address


def _network_defaults(plan: Plan, address: str) -> dict[str, str]:
    vendor = VENDORS[plan.backend]
    defaults = dict.fromkeys(vendor.address_variables, address)
    if interface := network.interface_of(address):
        return defaults | dict.fromkeys(vendor.interface_variables, interface)
    if not envs.GLOO_SOCKET_IFNAME.get():
        raise BadInputError(
            f"No interface of this node has the address {address}.",
            f"Correct VLLM_HOST_IP, or set {' and '.join(vendor.interface_variables)}.",
        )
    return defaults


def _device_names(plan: Plan, ids: list[int]) -> dict[int, str]:
    """The plan's own ids, unless a scheduler has given the job other devices: then those."""
    names = list(map(str, ids))
    variable = VENDORS[plan.backend].devices
    if variable and variable.get():
        listed = variable.get().replace(",", " ").split()
        allowed = [name for name in listed if not name.startswith("-")]  # -1 hides them all
        if len(allowed) < len(ids):
            raise BadInputError(
                f"This node needs {len(ids)} device(s), and {variable.name}={variable.get()} "
                f"allows {len(allowed)}.",
                "Give the job more devices, or plan for fewer.",
            )
        names = names if set(names) <= set(allowed) else allowed
    return dict(zip(ids, names, strict=False))
