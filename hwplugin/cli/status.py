"""`hwplugin status`: how the replicas of a launched plan are doing."""

import typer

from hwplugin.cli.output import EXIT_FAILED, JsonFlag, print_json
from hwplugin.cli.service_options import PlanFile
from hwplugin.cli.verdicts import print_columns
from hwplugin.launch.fleet.control import ask_launcher
from hwplugin.launch.fleet.rolling import is_in_service
from hwplugin.launch.plan import load_plan
from hwplugin.launch.service.messages import ReplicaStatus, State, Status

HEADERS = ("replica", "node", "state", "restarts", "running", "waiting", "cache", "url")


def status(plan: PlanFile, as_json: JsonFlag = False) -> None:
    """Show each replica's state, restarts, load and kernels. Exits with 1 unless all serve."""
    found = ask_launcher(load_plan(plan))
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        _print(found)
    if not (found.replicas and all(map(is_in_service, found.replicas))):
        raise typer.Exit(EXIT_FAILED)


def _print(found: Status) -> None:
    if router := found.router:
        print(f"The router at {router.url} is {router.state}, after {router.restarts} restart(s).")
        print(f"Its metrics are at {router.metrics_url}/metrics.\n" if router.metrics_url else "")
    print_columns([HEADERS, *map(_row, found.replicas)])
    if not found.is_whole:
        print(f"\nNode {found.node} knows only these. With --first-node, node 0 knows them all.")
    chosen: dict[tuple[str, ...], list[str]] = {}
    for replica in found.replicas:
        if replica.last_failure:
            print(f"\nThe last failure of {replica.name}: {replica.last_failure}")
        if replica.kernels:
            chosen.setdefault(replica.kernels, []).append(replica.name)
    for kernels, names in chosen.items():
        print(f"\nKernels of {', '.join(names)}:", *kernels, sep="\n  ")


def _row(replica: ReplicaStatus) -> tuple[str, ...]:
    is_unrouted = replica.state is State.READY and not is_in_service(replica)
    load = ("-", "-", "-")
    if now := replica.load:
        load = (str(now.running), str(now.waiting), f"{now.cache_usage:.0%}")
    state = f"{replica.state}{', not routed' if is_unrouted else ''}"
    return (
        replica.name,
        str(replica.node),
        state,
        str(replica.restarts),
        *load,
        replica.url or "-",
    )
