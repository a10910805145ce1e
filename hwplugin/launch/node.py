"""Fits a node's part of a plan to the machine that runs it, or says why it does not fit."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from hwplugin import envs
from hwplugin.errors import BadInputError
from hwplugin.launch import network
from hwplugin.launch.plan import Plan
from hwplugin.launch.processes import (
    VENDORS,
    Process,
    default_settings,
    device_ids,
    processes_by_node,
    shares_a_cpu,
)
from hwplugin.topology.serving.arguments import option_value


@dataclass(frozen=True)
class Node:
    plan: Plan
    index: int  # in the cluster
    processes: list[Process]
    head: str  # the address of its group's head; empty where a replica needs none
    shared_settings: dict[str, str]
    device_names: dict[int, str]

    @property
    def head_index(self) -> int:
        return self.processes[0].share.head_node

    @property
    def api_host(self) -> str:
        """Empty for every interface."""
        return option_value(self.plan.serve_arguments, "--host") or ""

    def settings(self, process: Process) -> dict[str, str]:
        variable = VENDORS[self.plan.backend].devices
        names = ",".join(self.device_names[device] for device in process.devices)
        return ({variable.name: names} if variable else {}) | self.shared_settings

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
                yield self.api_host if port == process.api_port else self.head, port


def prepare_node(plan: Plan, index: int | None, head: str | None) -> Node | None:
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
    defaults = default_settings(plan)
    if address := _head_address(processes[0], head):
        defaults |= _network_defaults(plan, address)
    if shares_a_cpu(plan):
        cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
        defaults[envs.OMP_NUM_THREADS.name] = str(max(1, cores // len(device_ids(processes))))
    names = _device_names(plan, device_ids(processes))
    return Node(plan, index, processes, address, envs.unless_set(defaults), names)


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


def _network_defaults(plan: Plan, head: str) -> dict[str, str]:
    vendor, address = VENDORS[plan.backend], network.own_address(head)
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
