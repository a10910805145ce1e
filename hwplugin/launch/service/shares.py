"""One replica's process on this node, through all its starts."""

import signal
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from hwplugin.errors import HwpluginError, InstallationError
from hwplugin.launch.node import Node
from hwplugin.launch.processes import Process
from hwplugin.launch.service.child import Child
from hwplugin.launch.service.commands import Vllm
from hwplugin.launch.service.messages import NodeState, Orders, ReplicaStatus, ShareState, State
from hwplugin.launch.service.options import Service
from hwplugin.launch.service.steps import Deadline, Report, Steps

# What is left of a failed replica has nothing to finish.
FAILED_EXIT_SECONDS = 5


@dataclass
class Surroundings:
    """What a node's shares have in common. The supervisor keeps it current."""

    node: Node
    service: Service
    vllm: Vllm
    stop_seconds: float
    report: Report
    peers: dict[int, NodeState] = field(default_factory=dict)  # the group's other nodes
    orders: Orders = field(default_factory=Orders)
    has_served: bool = False
    failure: HwpluginError | None = None  # that ends this node's part


class Share(ABC):
    def __init__(self, process: Process, around: Surroundings) -> None:
        self.process = process
        self.state = State.DOWN
        self.starts = 0
        self._around = around
        self._child: Child | None = None
        self._failure: str | None = None
        self._last_failure: str | None = None
        self._stop_by: Deadline | None = None
        self._stop_signal = signal.SIGTERM
        self._life: Steps | None = None

    @property
    def is_at_rest(self) -> bool:
        return self._life is None

    def begin(self) -> None:
        self._stop_by = None
        self._life = self._live()

    def stop(self, deadline: Deadline, number: signal.Signals = signal.SIGTERM) -> None:
        self._stop_by = deadline
        self._stop_signal = number

    def step(self) -> None:
        life, self._life = self._life, None
        if life and next(life, life) is not life:
            self._life = life

    def share_state(self) -> ShareState:
        return ShareState(state=self.state, starts=self.starts, failure=self._failure)

    def status(self) -> ReplicaStatus:
        child = self._child
        return ReplicaStatus(
            name=self.process.name,
            role=self.process.role,
            node=self.process.share.head_node,
            state=self.state,
            pid=child.pid if child and self.state is not State.DOWN else None,
            restarts=max(0, self.starts - 1),
            last_failure=self._last_failure,
            kernels=child.output.kernels if child else (),
        )

    @abstractmethod
    def _live(self) -> Steps: ...

    def _say(self, text: str) -> None:
        self._around.report(f"{self.process.name}: {text}")

    def _peers(self) -> list[ShareState]:
        return [peer.shares[self.process.share.slot] for peer in self._around.peers.values()]

    def _start(self, **settings: str) -> Child | None:
        """None after a failure, as while an upgrade has taken the program away."""
        around, node = self._around, self._around.node
        command = around.vllm.command(self.process, node.head, around.stop_seconds)
        command[0] = around.vllm.path or command[0]
        label = self.process.name if node.replica_count > 1 else ""
        try:
            self._child = Child(command, node.settings(self.process) | settings, label)
        except InstallationError as error:
            self._fail(error.cause)
            if not around.has_served:
                around.failure = error
            return None
        self._failure = None
        self.state = State.STARTING
        self._say(f"started {command[0]}, pid {self._child.pid}")
        return self._child

    def _fail(self, cause: str) -> None:
        self._failure = self._last_failure = cause
        if self._around.service.restarts:
            self._say(f"failed. {cause}")
        else:
            self._give_up("Its log is above. The node's other processes have been stopped.")

    def _give_up(self, remedy: str) -> None:
        self._around.failure = self._around.failure or HwpluginError(self._failure or "", remedy)

    def _here(self, what: str) -> str:
        return f"{self.process.name.capitalize()} on node {self._around.node.index} {what}"

    def _past(self, deadline: Deadline) -> bool:
        return deadline.has_passed() or bool(self._stop_by and self._stop_by.has_passed())
