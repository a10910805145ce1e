"""The heads of the other groups report to the first node, and get its orders in return.

Each call stands alone, so either side may go and come back. A report proves that its sender has
the same plan and the same VLLM_API_KEY, since the router will send clients' keys to its replicas.
"""

import hmac
import socket
import threading
import time

from pydantic import BaseModel

from hwplugin import envs
from hwplugin.errors import BadInputError
from hwplugin.launch import network
from hwplugin.launch.fleet.calls import CALL_SECONDS, CallServer, call
from hwplugin.launch.node import Node
from hwplugin.launch.plan import AnyPlan, digest, report_port
from hwplugin.launch.service.messages import Orders, ReplicaStatus, State

REPORT_SECONDS = 0.5
SILENCE_SECONDS = 10


class _Report(BaseModel, frozen=True):
    proof: str
    replicas: tuple[ReplicaStatus, ...]


class _Reply(BaseModel, frozen=True):
    orders: Orders | None  # None refuses the sender


def _proof(plan: AnyPlan) -> str:
    return hmac.new(envs.VLLM_API_KEY.get().encode(), digest(plan).encode(), "sha256").hexdigest()


class Inbox:
    """The first node's side."""

    def __init__(self, node: Node) -> None:
        self.orders = Orders()
        self._proof = _proof(node.whole_plan).encode()
        self._heard: dict[str, tuple[float, ReplicaStatus]] = {}
        host, port = node.first_node, report_port(node.whole_plan)
        network.refuse_busy_ports(host, [port])
        listener = socket.create_server((host, port), family=network.family(host))
        self._server = CallServer(listener, self._answer)

    def latest(self, name: str) -> ReplicaStatus | None:
        if name not in self._heard:
            return None
        heard_at, status = self._heard[name]
        if time.monotonic() - heard_at < SILENCE_SECONDS:
            return status
        return status.model_copy(update={"state": State.UNKNOWN, "load": None, "pid": None})

    def close(self) -> None:
        self._server.close()

    def _answer(self, line: bytes, _: socket.socket) -> _Reply:
        report = _Report.model_validate_json(line)
        if not hmac.compare_digest(report.proof.encode(), self._proof):
            return _Reply(orders=None)
        for status in report.replicas:
            self._heard[status.name] = (time.monotonic(), status)
        return _Reply(orders=self.orders)


class Reporter:
    """Another head's side. Its replicas go on serving while the first node is away."""

    def __init__(self, node: Node) -> None:
        self.replicas: tuple[ReplicaStatus, ...] = ()
        self.is_heard = False
        self.address = (node.first_node, report_port(node.whole_plan))
        self._proof = _proof(node.whole_plan)
        self._orders = Orders()
        self._is_refused = False
        self._was_accepted = False
        self._closed = threading.Event()
        threading.Thread(target=self._keep_reporting, daemon=True).start()

    def orders(self) -> Orders:
        """A first node that comes back with another plan or key stops no replica that serves."""
        if self._is_refused and not self._was_accepted:
            raise BadInputError(
                f"The first node, {self.address[0]}, has another plan or another VLLM_API_KEY.",
                "Give every head the same of both.",
            )
        return self._orders

    def close(self) -> None:
        self._closed.set()

    def _keep_reporting(self) -> None:
        while not self._closed.wait(REPORT_SECONDS):
            report = _Report(proof=self._proof, replicas=self.replicas)
            try:
                with socket.create_connection(self.address, CALL_SECONDS) as connection:
                    orders = _Reply.model_validate_json(call(connection, report)).orders
                self._is_refused = orders is None
            except (OSError, ValueError):
                orders = None
            self.is_heard = orders is not None
            self._was_accepted |= self.is_heard
            self._orders = orders or Orders()
