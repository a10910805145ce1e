"""A follower's share of a replica, which starts and stops when its head does."""

from hwplugin.launch.service.messages import State
from hwplugin.launch.service.shares import FAILED_EXIT_SECONDS, Share
from hwplugin.launch.service.steps import Deadline, Steps, until


class FollowerShare(Share):
    def _live(self) -> Steps:
        self.starts = 0
        self._failure = None
        # With restarts, only the head knows whether the last start is gone from every node.
        if not (self._around.service.restarts or self._stop_by):
            self.starts = 1
            yield from self._run()
        while True:
            yield from until(lambda: self._stop_by or self._is_called())
            if self._stop_by:
                return
            self.starts = max(head.starts for head in self._peers())
            yield from self._run()

    def _is_called(self) -> bool:
        running = (State.STARTING, State.UNPAIRED, State.READY)
        return any(head.starts > self.starts and head.state in running for head in self._peers())

    def _head_is(self, *states: State) -> bool:
        return any(head.starts == self.starts and head.state in states for head in self._peers())

    def _run(self) -> Steps:
        if (child := self._start()) is None:
            return
        while not (self._stop_by or self._is_dismissed()):
            if child.has_ended():
                yield  # a head that stops says so before its processes take ours along
                if not (self._stop_by or self._is_dismissed()):
                    self._fail(self._here(child.ending()))
                break
            if self.state is State.STARTING and self._head_is(State.READY):
                self.state = State.READY
                self._around.has_served = True
                self._say(f"ready, served by {self._around.node.head}")
            yield
        self.state = State.STOPPING
        # The head has drained by now, or has failed.
        deadline = Deadline(min(FAILED_EXIT_SECONDS, self._around.stop_seconds))
        yield from child.stop(deadline, self._stop_signal)
        self.state = State.DOWN

    def _is_dismissed(self) -> bool:
        is_outdated = any(head.starts > self.starts for head in self._peers())
        return is_outdated or self._head_is(State.STOPPING, State.DOWN)
