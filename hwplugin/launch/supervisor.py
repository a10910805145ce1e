"""Runs a node's part of a plan until a signal comes, or a failure that nobody is to mend."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator

from hwplugin.errors import BadInputError, CommunicationError, HwpluginError, InstallationError
from hwplugin.launch.fleet.control import Control
from hwplugin.launch.fleet.nodes import FirstNode, Member
from hwplugin.launch.link import STOP, Link
from hwplugin.launch.node import Node
from hwplugin.launch.service.child import SWEEP_SECONDS as SWEEP_SECONDS
from hwplugin.launch.service.client import ANSWER_SECONDS
from hwplugin.launch.service.commands import find_vllm
from hwplugin.launch.service.follower import FollowerShare
from hwplugin.launch.service.head import HeadShare
from hwplugin.launch.service.messages import NodeState, State
from hwplugin.launch.service.options import Service
from hwplugin.launch.service.shares import (
    FAILED_EXIT_SECONDS,
    Share,
    Surroundings,
)
from hwplugin.launch.service.steps import Deadline, Report

POLL_SECONDS = 0.2
PROBE_SECONDS = ANSWER_SECONDS
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def supervise(
    node: Node,
    report: Report,
    join_seconds: float,
    stop_seconds: float,
    service: Service | None = None,
) -> None:
    """Returns after a stop that was asked for, and raises after any other. Nothing is left."""
    vllm = find_vllm()
    if vllm.path is None:
        raise InstallationError("There is no `vllm` command.", "Put it on the PATH.")
    node.refuse_busy_ports()
    if not vllm.has_gate:
        report(f"{vllm.path} cannot load hwplugin's middleware, so a stop may cut requests short")
    around = Surroundings(node, service or Service(), vllm, stop_seconds, report)
    with contextlib.ExitStack() as resources:
        resources.enter_context(node.ports_reserved())
        _Supervisor(around, resources, join_seconds).run()


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                before = signal.signal(number, lambda number, _: caught.append(number))
                stack.callback(signal.signal, number, before)
        yield caught


class _Supervisor:
    def __init__(
        self, around: Surroundings, resources: contextlib.ExitStack, join_seconds: float
    ) -> None:
        node = around.node
        self._around = around
        self._is_head = node.index == node.head_index
        self._signals = resources.enter_context(_caught_signals())
        self._control = Control(node.whole_plan, node.index)
        resources.callback(self._control.close)
        self._fleet: FirstNode | Member = (
            Member(around, resources) if node.index else FirstNode(around, resources, join_seconds)
        )
        kind = HeadShare if self._is_head else FollowerShare
        self._shares: list[Share] = [kind(process, around) for process in node.processes]
        self._link: Link | None = Link(node, join_seconds)
        resources.callback(self._unlink)
        self._was_whole = False  # whether all nodes of the group have ever been there
        self._is_dismissed = False  # by a head that has been stopped
        self._is_leaving = False  # a follower that waits for its head to drain
        self._loss: CommunicationError | None = None
        self._deadline = Deadline()

    def run(self) -> None:
        around = self._around
        try:
            while self._serve_while_whole():
                around.report(f"{self._loss} Waiting for the group to be whole again")
                self._stop_shares(Deadline(around.stop_seconds))
                self._unlink()
                self._link, self._loss = Link(around.node, math.inf), None
            failure = None if self._is_asked_to_stop() else around.failure or self._loss
            if self._signals:
                around.report(f"stopping on {signal.Signals(self._signals[0]).name}")
            elif self._is_dismissed:
                around.report("the head has been stopped")
        finally:
            self._stop()
        # A scheduler signals all nodes at once, and a follower's word may outrun our own signal.
        if failure and not (self._signals and failure is self._loss):
            raise failure

    def _is_asked_to_stop(self) -> bool:
        return bool(self._signals) or self._is_dismissed

    def _serve_while_whole(self) -> bool:
        """Whether only a node is missing, which may come back."""
        around = self._around
        for share in self._shares:
            share.begin()
        self._tick_until(lambda: self._is_asked_to_stop() or around.failure or self._loss)
        may_wait = around.service.restarts and self._was_whole
        return may_wait and not (self._is_asked_to_stop() or around.failure)

    def _stop(self) -> None:
        """The router goes first: what it has accepted still needs the replicas."""
        deadline = Deadline(self._around.stop_seconds)
        self._deadline = deadline
        if isinstance(self._fleet, FirstNode) and (router := self._fleet.router):
            router.stop(deadline)
            self._tick_until(lambda: router.state is State.DOWN)
        if not self._is_head:
            self._is_leaving = True
            self._tick_until(lambda: self._head_has_drained() or deadline.has_passed())
        self._stop_shares(deadline)
        if self._link and self._signals:
            self._link.tell_followers(STOP)

    def _head_has_drained(self) -> bool:
        shares = (share for peer in self._around.peers.values() for share in peer.shares)
        return all(share.state in (State.STOPPING, State.DOWN) for share in shares)

    def _stop_shares(self, deadline: Deadline) -> None:
        self._deadline = deadline
        number = signal.SIGINT if signal.SIGINT in self._signals else signal.SIGTERM
        for share in self._shares:
            share.stop(deadline, number)
        self._tick_until(lambda: all(share.is_at_rest for share in self._shares))

    def _tick_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            # A second Ctrl-C means now. Schedulers repeat SIGTERM without meaning that.
            if self._signals.count(signal.SIGINT) > 1:
                self._deadline.shorten(0)
            for work in (*(share.step for share in self._shares), self._talk, self._publish):
                try:
                    work()
                except HwpluginError as error:
                    self._around.failure = self._around.failure or error
            time.sleep(POLL_SECONDS)

    def _publish(self) -> None:
        own = [share.status() for share in self._shares]
        self._control.status = self._fleet.exchange(own, self._control.to_restart)

    def _talk(self) -> None:
        around = self._around
        if (link := self._link) is None:
            if self._loss:  # the ranks that are left can finish nothing
                self._deadline.shorten(FAILED_EXIT_SECONDS)
            return
        own = NodeState(
            shares=tuple(share.share_state() for share in self._shares),
            restarts=around.service.restarts,
            is_leaving=self._is_leaving,
        )
        try:
            link.share(own.model_dump_json().encode())
            link.poll()
        except CommunicationError as error:
            self._loss = self._loss or error
            self._unlink()  # so that the group's other nodes stop at the same time
            return
        self._is_dismissed = link.head_said(STOP)
        around.peers = {
            index: NodeState.model_validate_json(line) for index, line in link.states().items()
        }
        self._was_whole |= link.is_whole
        for index, peer in around.peers.items():
            self._heed(index, peer)

    def _heed(self, index: int, peer: NodeState) -> None:
        if peer.restarts != self._around.service.restarts:
            raise BadInputError(
                f"Only one of nodes {self._around.node.index} and {index} has --restart.",
                "Give it to every node of a group, or to none.",
            )
        if peer.is_leaving and not self._loss:
            failures = (share.failure for share in peer.shares if share.failure)
            cause = next(failures, f"Node {index} has been stopped.")
            self._loss = CommunicationError(cause, "The group cannot serve without that node.")

    def _unlink(self) -> None:
        if self._link:
            self._link.close()
        self._link = None
        self._around.peers = {}
