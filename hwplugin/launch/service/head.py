"""A head's share of a replica. It decides when the replica drains, stops and starts again."""

import secrets
import time
from collections.abc import Callable

from hwplugin import envs
from hwplugin.launch.processes import Process
from hwplugin.launch.service.child import Child
from hwplugin.launch.service.gate import Gate, Position
from hwplugin.launch.service.messages import ReplicaStatus, State
from hwplugin.launch.service.shares import FAILED_EXIT_SECONDS, Share, Surroundings
from hwplugin.launch.service.steps import BackOff, Deadline, Steps, until
from hwplugin.launch.service.watch import Watch
from hwplugin.topology.serving.roles import Role

# How long a draining replica waits for the router to notice. It asks /health every second.
UNROUTING_SECONDS = 10
# The router picks the decode replica before the prefill begins, and asks it only afterwards.
LATE_DECODE_SECONDS = 3
# A replica that fails this often, on a node where none has ever served, has a lasting fault.
MOST_FIRST_STARTS = 3


class HeadShare(Share):
    def __init__(self, process: Process, around: Surroundings) -> None:
        super().__init__(process, around)
        self._run_name = ""
        self._watch: Watch | None = None
        self._ready_at: float | None = None

    def status(self) -> ReplicaStatus:
        routed = self._around.orders.routed
        known = {
            "url": self._around.node.url(self.process),
            "run": self._run_name,
            "routed": None if routed is None else self._run_name in routed,
            "load": self._watch.load if self._watch else None,
        }
        return super().status().model_copy(update=known)

    def _live(self) -> Steps:
        around, back_off = self._around, BackOff()
        while True:
            if self.starts or around.service.restarts:
                yield from until(lambda: self._stop_by or self._followers_wait())
            if self._stop_by:
                return
            yield from self._run()
            if not self._failure or self._stop_by:
                continue
            if not around.has_served and self.starts >= MOST_FIRST_STARTS:
                self._give_up(f"It has failed {self.starts} times, and nothing here has served.")
            if around.failure:
                return
            pause = back_off.after(time.monotonic() - (self._ready_at or time.monotonic()))
            self._say(f"starting again in {pause} s")
            yield from until(lambda: self._stop_by, pause)

    def _followers_wait(self) -> bool:
        idle = [peer for peer in self._peers() if peer.state is State.DOWN]
        return len(idle) == self.process.plan.nodes_per_replica - 1

    def _run(self) -> Steps:
        around, process = self._around, self.process
        self.starts += 1
        self._run_name = secrets.token_hex(8)
        self._ready_at = None
        gate = Gate(Position.HIDDEN if process.role else Position.OPEN)
        if (child := self._start(**{envs.GATE_FILE.name: gate.path})) is None:
            gate.close()
            return
        stall_seconds = around.service.stall_seconds if around.service.restarts else None
        watch = Watch(around.node.local_url(process), process.api_port, child.pid, stall_seconds)
        self._watch = watch
        yield from self._serve(child, watch, gate)
        is_frozen = watch.is_frozen()
        watch.close()
        self._watch = None
        deadline = self._stop_by or Deadline(around.stop_seconds)
        if self._failure:
            gate.move_to(Position.CLOSED)
            deadline = Deadline(min(FAILED_EXIT_SECONDS, around.stop_seconds))
        elif watch.is_serving:
            yield from self._drain(child, gate, deadline)
        self.state = State.STOPPING
        yield  # for the followers to hear of it first
        yield from child.kill() if is_frozen else child.stop(deadline, self._stop_signal)
        gate.close()
        self.state = State.DOWN

    def _serve(self, child: Child, watch: Watch, gate: Gate) -> Steps:
        """Until it fails, or is to stop."""
        around = self._around
        while not (self._stop_by or self._run_name in around.orders.to_restart):
            if cause := self._fault(child, watch):
                self._fail(cause)
                return
            if self.state is State.STARTING and watch.is_serving:
                self.state = State.UNPAIRED
            is_paired = not self.process.role or self._run_name in around.orders.paired
            if self.state is State.UNPAIRED and is_paired:
                gate.move_to(Position.OPEN)
                self.state = State.READY
                self._ready_at = time.monotonic()
                around.has_served = True
                self._say(f"ready at {around.node.url(self.process)}")
            yield

    def _fault(self, child: Child, watch: Watch) -> str | None:
        for follower in self._peers():
            if follower.starts == self.starts and follower.failure:
                return follower.failure
        if child.has_ended():
            return self._here(child.ending())
        if watch.is_frozen():
            return self._here(f"made no progress for {self._around.service.stall_seconds:g} s.")
        return None

    def _drain(self, child: Child, gate: Gate, deadline: Deadline) -> Steps:
        def wait(condition: Callable[[], object], seconds: float) -> Steps:
            return until(lambda: condition() or child.has_ended() or self._past(deadline), seconds)

        self.state = State.DRAINING
        self._say("draining")
        if self._is_routed():
            gate.move_to(Position.HIDDEN)
            yield from wait(lambda: not self._is_routed(), UNROUTING_SECONDS)
            if self.process.role is Role.DECODE:
                yield from wait(lambda: False, LATE_DECODE_SECONDS)
        gate.move_to(Position.CLOSED)
        yield from wait(gate.is_idle, self._around.stop_seconds)

    def _is_routed(self) -> bool:
        return self._run_name in (self._around.orders.routed or ())
