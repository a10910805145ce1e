"""`hwplugin launch`: this node's part of a saved plan."""

from typing import Annotated

import typer

from hwplugin.cli.output import report
from hwplugin.cli.service_options import ExposeRouter, PlanFile, RouterPort, StopTimeout
from hwplugin.errors import BadInputError, CommunicationError
from hwplugin.launch import network
from hwplugin.launch.node import link_port, prepare_node
from hwplugin.launch.plan import MAX_PORT, load_plan
from hwplugin.launch.scripts import quoted
from hwplugin.launch.service.commands import find_vllm
from hwplugin.launch.service.options import (
    JOIN_SECONDS,
    STALL_SECONDS,
    STOP_SECONDS,
    Policy,
    RouterOptions,
    Service,
)
from hwplugin.launch.supervisor import supervise

SHORTEST_STALL_SECONDS = 4


def launch(
    plan: PlanFile,
    node_rank: Annotated[
        int | None, typer.Option(help="This node's index in the whole cluster, from 0.")
    ] = None,
    head: Annotated[
        str | None,
        typer.Option(help="The address of the first node of the group that shares its replicas."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the replicas' commands and start nothing.")
    ] = False,
    join_timeout: Annotated[
        int, typer.Option(min=1, help="Seconds to wait for the other launchers.")
    ] = JOIN_SECONDS,
    stop_timeout: StopTimeout = STOP_SECONDS,
    *,
    restart: Annotated[
        bool, typer.Option("--restart", help="Start a dead or frozen replica again.")
    ] = False,
    stall_timeout: Annotated[
        int,
        typer.Option(
            min=SHORTEST_STALL_SECONDS, help="Seconds without progress that count as frozen."
        ),
    ] = STALL_SECONDS,
    first_node: Annotated[
        str | None,
        typer.Option(help="The address of node 0, to which the other groups report."),
    ] = None,
    router_port: RouterPort = None,
    router_host: Annotated[
        str | None,
        typer.Option(help="By default the replicas' with VLLM_API_KEY set, and else loopback."),
    ] = None,
    router_policy: Annotated[
        Policy | None, typer.Option(help="By default power_of_two, or with roles round_robin.")
    ] = None,
    router_metrics_port: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_PORT, help="Offer its metrics, which need no key, here."),
    ] = None,
    expose_router_without_key: ExposeRouter = False,
) -> None:
    """Start and supervise this node's processes."""
    saved = load_plan(plan)
    router = None
    if router_port:
        router = RouterOptions(
            router_port, router_host, router_policy, router_metrics_port, expose_router_without_key
        )
    elif router_host or router_policy or router_metrics_port or expose_router_without_key:
        raise BadInputError("There is no router for those options.", "Give --router-port too.")
    if restart and not dry_run:
        head = head and _awaited(head, link_port(saved, node_rank), join_timeout)
        first_node = first_node and _awaited(first_node, None, join_timeout)
    node = prepare_node(saved, node_rank, head, first_node, has_router=router is not None)
    if node is None:
        report(f"the plan leaves node {node_rank} idle")
    elif dry_run:
        vllm = find_vllm()
        for process in node.processes:
            settings = (f"{name}={quoted([text])}" for name, text in node.settings(process).items())
            print(*settings, quoted(vllm.command(process, node.head, stop_timeout)))
    else:
        service = Service(restart, stall_timeout, router)
        supervise(node, report, join_timeout, stop_timeout, service)


def _awaited(name: str, port: int | None, seconds: int) -> str:
    if address := network.await_address(name, port, seconds, report):
        return address
    raise CommunicationError(
        f"No word from {name!r}{f' on port {port}' if port else ''} after {seconds} s.",
        "Check the name, and that `hwplugin launch` runs there. --join-timeout allows more time.",
    )
