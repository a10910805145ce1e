"""A process that the launcher has started, with all that it starts in turn."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import psutil

from hwplugin import envs
from hwplugin.errors import InstallationError
from hwplugin.launch.process_groups import signal_group
from hwplugin.launch.service.output import Output
from hwplugin.launch.service.steps import Deadline, Steps, until

# After a process has ended, its helpers get this long to remove their shared memory.
SWEEP_SECONDS = 3
LAST_LINES_SECONDS = 1
_PR_SET_PDEATHSIG = 1


def signal_when_orphaned(number: signal.Signals) -> Callable[[], object]:
    """For a new process to call. It then gets this signal if its parent is killed outright."""
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(number))


class Child:
    def __init__(self, command: Sequence[str], settings: Mapping[str, str], label: str) -> None:
        try:
            self._process = subprocess.Popen(
                command,
                env=envs.for_child(**settings),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=signal_when_orphaned(signal.SIGTERM),
            )
        except OSError as error:
            raise InstallationError(
                f"Cannot run {command[0]}: {error.strerror}.", "Reinstall it."
            ) from None
        assert self._process.stdout
        assert self._process.stderr
        self.pid = self._process.pid
        self.output = Output(self._process.stdout, self._process.stderr, label)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ending(self) -> str:
        """How it has ended, as the rest of a sentence."""
        status = self._process.wait()
        if status < 0:
            return f"got signal {-status}."
        self.output.finish(LAST_LINES_SECONDS)
        last = self.output.last_error if status else ""
        return f"exited with status {status}{f', after: {last}' if last else '.'}"

    def stop(self, deadline: Deadline, number: int = signal.SIGTERM) -> Steps:
        """vLLM stops its own workers in order. Whatever it leaves is in its process group."""
        self._process.send_signal(number)
        yield from until(lambda: self.has_ended() or deadline.has_passed())
        signal_group(self.pid, signal.SIGTERM)
        yield from until(self._is_gone, SWEEP_SECONDS)
        yield from self.kill()

    def kill(self) -> Steps:
        """Python's resource tracker goes last: it removes the shared memory of the others."""
        for member in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(member.pid) == self.pid:
                    is_tracker = "multiprocessing.resource_tracker" in " ".join(member.cmdline())
                    member.send_signal(signal.SIGCONT if is_tracker else signal.SIGKILL)
        yield from until(self._is_gone, SWEEP_SECONDS)
        signal_group(self.pid, signal.SIGKILL)
        yield from until(self._is_gone, SWEEP_SECONDS)
        self.output.finish(LAST_LINES_SECONDS)

    def _is_gone(self) -> bool:
        if not self.has_ended():
            return False
        # As a container's first process, the launcher inherits the orphans.
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-self.pid, os.WNOHANG)[0]:
                pass
        return not signal_group(self.pid, 0)
