"""Restarts a plan's replicas one at a time, so that the others go on serving."""

import time
from collections.abc import Callable

from hwplugin.errors import HwpluginError
from hwplugin.launch.fleet.control import ask_launcher
from hwplugin.launch.plan import AnyPlan
from hwplugin.launch.service.messages import ReplicaStatus, State, Status
from hwplugin.launch.service.steps import Report

POLL_SECONDS = 0.25
_LEFT_ALONE = "The replicas after it have not been restarted."


def is_in_service(replica: ReplicaStatus) -> bool:
    return replica.state is State.READY and replica.routed is not False


def restart_in_turn(plan: AnyPlan, seconds: float, report: Report) -> None:
    status = _wait(plan, lambda now: bool(now.replicas), seconds)
    if all(one.node != status.node for one in status.replicas):
        raise HwpluginError(
            f"Node {status.node} is a follower.", f"Ask on node {status.replicas[0].node}."
        )
    if not status.is_whole:
        report(f"node {status.node} knows only its own replicas, and restarts only those")
    roles = [one.role for one in status.replicas]
    # Those that do not serve go first: the others' turn has to wait for them.
    for replica in sorted(status.replicas, key=is_in_service):
        if status.is_whole and roles.count(replica.role) == 1:
            report(f"{replica.name} has no other beside it, so requests fail while it restarts")
        _restart(plan, replica.name, seconds, report)


def _restart(plan: AnyPlan, name: str, seconds: float, report: Report) -> None:
    def others_serve(status: Status) -> bool:
        """Or it does not matter, since this one serves nobody."""
        return all(map(is_in_service, status.replicas)) or not is_in_service(_named(status, name))

    def has_a_process(status: Status) -> bool:
        return _named(status, name).state in (State.STARTING, State.UNPAIRED, State.READY)

    def is_back(status: Status) -> bool:
        now = _named(status, name)
        if now.run != before.run and now.state in (State.STOPPING, State.DOWN):
            cause = now.last_failure or "It was stopped."
            raise HwpluginError(f"{name.capitalize()} did not come back. {cause}", _LEFT_ALONE)
        return now.run != before.run and is_in_service(now)

    if not others_serve(ask_launcher(plan)):
        report(f"{name}: waiting until the others serve")
    status = _wait(plan, lambda now: others_serve(now) and has_a_process(now), seconds)
    before = _named(status, name)
    ask_launcher(plan, restart=before.run)
    report(f"{name}: restarting")
    started_at = time.monotonic()
    _wait(plan, is_back, seconds)
    report(f"{name}: ready after {time.monotonic() - started_at:.0f} s")


def _named(status: Status, name: str) -> ReplicaStatus:
    return next(one for one in status.replicas if one.name == name)


def _wait(plan: AnyPlan, condition: Callable[[Status], bool], seconds: float) -> Status:
    deadline = time.monotonic() + seconds
    while not condition(status := ask_launcher(plan)):
        if time.monotonic() > deadline:
            late = (
                f"{one.name} is {one.state}" for one in status.replicas if not is_in_service(one)
            )
            raise HwpluginError(
                f"After {seconds:g} s, {', '.join(late) or 'nothing has changed'}.",
                "No further replica has been restarted. --timeout allows more time.",
            )
        time.sleep(POLL_SECONDS)
    return status
