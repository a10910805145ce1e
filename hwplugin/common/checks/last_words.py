"""Makes the `vllm` command fail with its cause as the last line, in whichever process that arose.

vLLM logs an exception of the engine core or a worker there, and tells the front end only that
the process died. So those processes leave a refusal, or another cause of their end, in a file that
the front end prints as it exits. A program that uses vLLM as a library is left alone. This module
must not import vLLM, since it runs while vLLM is still choosing its platform.
"""

import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable
from multiprocessing import resource_tracker, util
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType, TracebackType
from typing import NoReturn

from hwplugin import envs
from hwplugin.common.checks import leftovers
from hwplugin.errors import HwpluginError

logger = logging.getLogger(f"vllm.{__name__}")

# These log the exception that ends an engine core or a worker.
FAILURE_LOGGERS = (
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.hwplugin.common.ranks.rank_watch",
)
# How their messages begin when the process cannot go on.
FATAL_FAILURES = (
    "EngineCore failed to start",
    "EngineCore encountered a fatal error",
    "Worker proc %s died unexpectedly",
    "WorkerProc failed",
    "hwplugin lost its link",
)
# The engine core goes on serving after these.
SURVIVED_FAILURES = ("Invocation of %s method failed", "Unexpected error pre-processing request %s")
EXIT_REFUSED = 1
_CAUSE_SUFFIX = ".cause"  # of the note on a failure that is no refusal
TRACKER_SECONDS = 5
# multiprocessing runs such a finalizer after its own, once it has joined the children.
_LAST_PRIORITY = -1000


@functools.cache
def install() -> None:
    """Call in every process, before anything can be refused there."""
    if is_vllm_command():
        front_end = _front_end()
        sys.excepthook = front_end.handle_exception
        util.Finalize(None, front_end.exit_if_failed, exitpriority=_LAST_PRIORITY)
    if envs.REFUSAL_FILE.get():
        leftovers.install()
        for name in FAILURE_LOGGERS:
            logging.getLogger(name).addFilter(_note_failure)


def expect_a_signal() -> None:
    """From now on, the command fails unless SIGTERM or SIGINT is what ends it."""
    if is_vllm_command() and threading.current_thread() is threading.main_thread():
        _front_end().expect_a_signal()


@functools.cache
def _front_end() -> "_FrontEnd":
    # Only a failure creates a file, so a server that is killed leaves nothing behind.
    note = Path(tempfile.gettempdir(), f"hwplugin-refusal-{uuid.uuid4().hex}")
    envs.REFUSAL_FILE.set(str(note))
    return _FrontEnd(note)


def is_vllm_command() -> bool:
    # A spawned process has its parent's arguments, but a name of its own.
    if multiprocessing.current_process().name != "MainProcess":
        return False
    module = sys.orig_argv[sys.orig_argv.index("-m") + 1 :] if "-m" in sys.orig_argv else []
    is_run_as_module = bool(module) and module[0].startswith("vllm.entrypoints.")
    return is_run_as_module or Path(sys.argv[0]).name == "vllm"


def _refusal_behind(error: BaseException | None) -> str:
    """Follows only `raise ... from`. An error that merely came during a refusal is a bug."""
    while error is not None and not isinstance(error, HwpluginError):
        error = error.__cause__
    return str(error or "")


def _note_failure(record: logging.LogRecord) -> bool:
    """A logging filter that lets every record pass. The first failure is the one that is kept."""
    error = record.exc_info[1] if record.exc_info else None
    if record.msg in SURVIVED_FAILURES:
        with contextlib.suppress(OSError):
            Path(envs.REFUSAL_FILE.get()).unlink()  # a worker may have noted the same refusal
    elif refusal := _refusal_behind(error):
        _write_note(refusal)
    elif str(record.msg).startswith(FATAL_FAILURES):
        detail = f" {type(error).__name__}: {error}" if error else ""
        _write_note(f"{record.getMessage()}{detail}".splitlines()[0], _CAUSE_SUFFIX)
    return True


def _write_note(text: str, suffix: str = "") -> None:
    with (
        contextlib.suppress(OSError),
        open(envs.REFUSAL_FILE.get() + suffix, "x", encoding="utf-8", errors="replace") as note,
    ):
        note.write(text)


def _read_note(note: Path) -> str:
    try:
        return note.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def end_worker(refusal: HwpluginError) -> NoReturn:
    """For one whose peers are stuck. vLLM would wait for their answers before it read its error."""
    logger.error("%s", refusal)
    _write_note(str(refusal))
    os._exit(EXIT_REFUSED)


class _FrontEnd:
    def __init__(self, note: Path) -> None:
        self._note = note
        self._cause_note = note.with_name(note.name + _CAUSE_SUFFIX)
        self._own_refusal = ""
        self._own_error = ""
        self._print_traceback = sys.excepthook
        self._children: list[BaseProcess] = []
        self._is_serving = False
        self._is_asked_to_stop = False

    def expect_a_signal(self) -> None:
        self._is_serving = True
        self._children = multiprocessing.active_children()
        for number in (signal.SIGTERM, signal.SIGINT):
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, functools.partial(self._handle_signal, handler))

    def _handle_signal(
        self,
        vllms_handler: Callable[[int, FrameType | None], object],
        number: int,
        frame: FrameType | None,
    ) -> None:
        self._is_asked_to_stop = True
        vllms_handler(number, frame)

    def handle_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._own_refusal = _refusal_behind(error)
        if isinstance(error, Exception):
            self._own_error = f"{kind.__name__}: {error}".splitlines()[0]
        if self._own_refusal or _read_note(self._note):
            logger.debug("The front end stops here.", exc_info=error)
        else:
            self._print_traceback(kind, error, traceback)

    def exit_if_failed(self) -> None:
        failure = self._own_refusal or _read_note(self._note) or self._other_failure()
        for note in (self._note, self._cause_note):
            with contextlib.suppress(OSError):
                note.unlink()
        if not failure:
            return
        _stop_resource_tracker()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        print(f"\nError: {failure}", file=sys.stderr, flush=True)
        # vLLM would often end with status 0, and libraries warn as the interpreter ends.
        os._exit(EXIT_REFUSED)

    def _other_failure(self) -> str:
        """A signal to the whole group may end a worker first, which is then no failure."""
        if self._is_asked_to_stop:
            return ""
        cause = _read_note(self._cause_note)
        if not (self._is_serving or (cause and self._own_error)):
            return ""
        cause = cause or self._own_error or _how_they_ended(self._children)
        return f"The server has stopped, though nobody asked it to. {cause}"


def _how_they_ended(children: list[BaseProcess]) -> str:
    """For a process that had no time to say why, as when the kernel was short of memory."""
    ends = (
        f"{child.name} was killed by signal {-code}."
        if code < 0
        else f"{child.name} ended with status {code}."
        for child in children
        if (code := child.exitcode) is not None
    )
    return " ".join(sorted(ends)) or "The log above has the cause."


def _stop_resource_tracker() -> None:
    """It would otherwise outlive this process, and then warn of what the dead workers left."""
    # It waits for every process that shares it, and a worker that is stuck must not hold us up.
    signal.signal(signal.SIGALRM, _give_up)
    with contextlib.suppress(OSError):
        signal.alarm(TRACKER_SECONDS)
        resource_tracker._resource_tracker._stop()  # type: ignore[attr-defined]
    signal.alarm(0)


def _give_up(number: int, frame: FrameType | None) -> None:
    raise TimeoutError
