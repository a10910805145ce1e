"""Makes a refusal the last thing that the `vllm` command prints, whichever process raised it.

vLLM logs an exception of the engine core or a worker there, and tells the front end only that
the process died. So those processes leave the refusal in a file, which the front end prints as it
exits. A program that uses vLLM as a library is left alone. This module must not import vLLM,
since it runs while vLLM is still choosing its platform.
"""

import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import uuid
from multiprocessing import resource_tracker, util
from pathlib import Path
from types import FrameType, TracebackType
from typing import NoReturn

from hwplugin import envs
from hwplugin.errors import HwpluginError

logger = logging.getLogger(f"vllm.{__name__}")

# These log the exception that ends an engine core or a worker.
FAILURE_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
# The engine core goes on serving after these.
SURVIVED_FAILURES = ("Invocation of %s method failed", "Unexpected error pre-processing request %s")
EXIT_REFUSED = 1
TRACKER_SECONDS = 5
# multiprocessing runs such a finalizer after its own, once it has joined the children.
_LAST_PRIORITY = -1000


@functools.cache
def install() -> None:
    """Call in every process, before anything can be refused there."""
    if _is_vllm_command():
        # Only a refusal creates the file, so a server that is killed leaves nothing behind.
        note = Path(tempfile.gettempdir(), f"hwplugin-refusal-{uuid.uuid4().hex}")
        envs.REFUSAL_FILE.set(str(note))
        front_end = _FrontEnd(note)
        sys.excepthook = front_end.handle_exception
        util.Finalize(None, front_end.exit_if_refused, exitpriority=_LAST_PRIORITY)
    if envs.REFUSAL_FILE.get():
        for name in FAILURE_LOGGERS:
            logging.getLogger(name).addFilter(_note_refusal)


def _is_vllm_command() -> bool:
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


def _note_refusal(record: logging.LogRecord) -> bool:
    """A logging filter that lets every record pass. The first refusal is the one that is kept."""
    if record.msg in SURVIVED_FAILURES:
        with contextlib.suppress(OSError):
            Path(envs.REFUSAL_FILE.get()).unlink()  # a worker may have noted the same refusal
    elif record.exc_info and (refusal := _refusal_behind(record.exc_info[1])):
        _write_note(refusal)
    return True


def _write_note(refusal: str) -> None:
    with (
        contextlib.suppress(OSError),
        open(envs.REFUSAL_FILE.get(), "x", encoding="utf-8", errors="replace") as note,
    ):
        note.write(refusal)


def end_worker(refusal: HwpluginError) -> NoReturn:
    """For one whose peers are stuck. vLLM would wait for their answers before it read its error."""
    logger.error("%s", refusal)
    _write_note(str(refusal))
    os._exit(EXIT_REFUSED)


class _FrontEnd:
    def __init__(self, note: Path) -> None:
        self._note = note
        self._own_refusal = ""
        self._print_traceback = sys.excepthook

    def handle_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._own_refusal = _refusal_behind(error)
        if self._own_refusal or self._noted_refusal():
            logger.debug("The front end stops here.", exc_info=error)
        else:
            self._print_traceback(kind, error, traceback)

    def exit_if_refused(self) -> None:
        refusal = self._own_refusal or self._noted_refusal()
        if not refusal:
            return
        with contextlib.suppress(OSError):
            self._note.unlink()
        _stop_resource_tracker()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        print(f"\nError: {refusal}", file=sys.stderr, flush=True)
        # vLLM ends a headless node with status 0, and libraries warn as the interpreter ends.
        os._exit(EXIT_REFUSED)

    def _noted_refusal(self) -> str:
        try:
            return self._note.read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""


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
