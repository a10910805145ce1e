"""What a head does for the deployment as a whole. The first node sees it all, and routes."""

import contextlib
from collections.abc import Sequence

from hwplugin.errors import CommunicationError, HwpluginError
from hwplugin.launch import network
from hwplugin.launch.fleet.pairs import Pairs
from hwplugin.launch.fleet.reports import Inbox, Reporter
from hwplugin.launch.fleet.router import Router, refuse_unfit_router, router_host
from hwplugin.launch.plan import report_port
from hwplugin.launch.processes import heads_of
from hwplugin.launch.service.messages import Orders, ReplicaStatus, State, Status
from hwplugin.launch.service.shares import Surroundings
from hwplugin.launch.service.steps import Deadline


class Member:
    """Any node but the first. It knows only its own replicas."""

    def __init__(self, around: Surroundings, resources: contextlib.ExitStack) -> None:
        self._around = around
        self._reporter = None
        self._was_heard = False
        node = around.node
        if node.first_node and node.index == node.head_index:
            self._reporter = resources.enter_context(contextlib.closing(Reporter(node)))
            host, port = self._reporter.address
            around.report(f"reporting to the first node, on port {port} of {host}")

    def exchange(self, own: Sequence[ReplicaStatus], to_restart: frozenset[str]) -> Status:
        around, orders = self._around, Orders()
        if reporter := self._reporter:
            reporter.replicas = tuple(own)
            orders = reporter.orders()
            if reporter.is_heard != self._was_heard:
                self._was_heard = reporter.is_heard
                news = "answers" if self._was_heard else "has gone, or has another plan or key"
                around.report(f"the first node {news}")
        around.orders = orders.model_copy(update={"to_restart": orders.to_restart | to_restart})
        is_whole = len(own) == around.node.replica_count
        return Status(node=around.node.index, is_whole=is_whole, replicas=tuple(own))


class FirstNode:
    def __init__(
        self, around: Surroundings, resources: contextlib.ExitStack, join_seconds: float
    ) -> None:
        node = around.node
        self._around = around
        self._joined_by = Deadline(join_seconds)
        self._has_paired = False
        self._unheard = [
            ReplicaStatus(name=one.name, role=one.role, node=one.share.node, state=State.UNKNOWN)
            for one in heads_of(node.whole_plan)
        ]
        self._inbox = self._pairs = self.router = None
        if options := around.service.router:
            refuse_unfit_router(node, options)
            resources.enter_context(network.reserved(router_host(node, options), options.port))
            self.router = Router(around, options, join_seconds)
        if node.first_node:
            self._inbox = resources.enter_context(contextlib.closing(Inbox(node)))
        if node.processes[0].role:
            self._pairs = resources.enter_context(contextlib.closing(Pairs(around.report)))

    def exchange(self, own: Sequence[ReplicaStatus], to_restart: frozenset[str]) -> Status:
        replicas = self._all_known(own)
        paired: frozenset[str] = frozenset()
        routed = None
        if self._pairs:
            self._pairs.replicas = replicas
            paired = self._pairs.paired()
        if self.router:
            self.router.replicas = replicas
            self.router.step()
            routed = self.router.routed()
            replicas = [one.model_copy(update={"routed": one.run in routed}) for one in replicas]
        self._around.orders = Orders(to_restart=to_restart, paired=paired, routed=routed)
        if self._inbox:
            self._inbox.orders = self._around.orders
        self._around.failure = self._around.failure or self._fault(replicas)
        return Status(
            node=0,
            is_whole=len(replicas) == len(self._unheard),
            replicas=tuple(replicas),
            router=self.router.status() if self.router else None,
        )

    def _all_known(self, own: Sequence[ReplicaStatus]) -> list[ReplicaStatus]:
        if (inbox := self._inbox) is None:
            return list(own)
        here = {one.name: one for one in own}
        return [here.get(one.name) or inbox.latest(one.name) or one for one in self._unheard]

    def _fault(self, replicas: Sequence[ReplicaStatus]) -> HwpluginError | None:
        """Only at the start. Later, those that still work go on serving."""
        if self._pairs and not self._has_paired:
            is_serving = bool(self.router and self.router.has_served)
            self._has_paired = is_serving or all(one.state is State.READY for one in replicas)
            for cause in self._pairs.failures():
                return HwpluginError(cause, "The decode replica's log has more.")
        missing = sorted({one.node for one in replicas if one.url is None})
        if missing and self._joined_by.has_passed() and not self._around.service.restarts:
            node = self._around.node
            return CommunicationError(
                f"No word from node(s) {', '.join(map(str, missing))} on port "
                f"{report_port(node.whole_plan)} of {node.first_node}.",
                "Run `hwplugin launch` there with the same plan and --first-node, and check that "
                "the port is open. --join-timeout allows more time.",
            )
        return None
