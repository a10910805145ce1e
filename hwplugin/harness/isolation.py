"""Calls a function in a new process, where it may abort or hang without harm."""

import contextlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hwplugin import envs
from hwplugin.errors import BadInputError, HwpluginError
from hwplugin.launch.process_groups import signal_group

OUTPUT_SHOWN = 400  # characters
_OUTPUT = "output"
POLL_SECONDS = 0.02
TIDY_SECONDS = 30  # for a generator to end what it started, after its last value


class NoAnswerError(HwpluginError):
    """The function crashed, or ran out of time."""


def call_isolated(
    function: str, *arguments: Any, seconds: float, settings: Mapping[str, str] | None = None
) -> Any:
    """`function` is `module:name`, and takes and returns JSON. Its HwpluginError is raised here."""
    answers = stream_isolated(function, *arguments, limits=[seconds], settings=settings)
    with contextlib.closing(answers):
        return next(answers)


def stream_isolated(
    function: str,
    *arguments: Any,
    limits: Iterable[float],
    settings: Mapping[str, str] | None = None,
    stop: threading.Event | None = None,
) -> Generator[Any, None, None]:
    """A generator function's values as they come: one for each time limit, in seconds.

    Nothing that it started is left once this ends or is closed. Another thread can end the wait
    with `stop`.
    """
    with tempfile.TemporaryDirectory(prefix="hwplugin-") as scratch:
        output = Path(scratch, _OUTPUT)
        with output.open("ab") as log:
            process = subprocess.Popen(
                # -P keeps the working folder off the import path.
                [sys.executable, "-P", "-m", __name__, function, scratch, json.dumps(arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=envs.for_child(**settings or {}),
                process_group=0,
            )
        try:
            for number, seconds in enumerate(limits):
                answer = Path(scratch, str(number))
                if not _appears(answer, process, seconds, stop or threading.Event()):
                    raise NoAnswerError(_describe(process.poll(), seconds, output), "")
                result = json.loads(answer.read_bytes())
                if "cause" in result:
                    kind = BadInputError if result["is_bad_input"] else HwpluginError
                    raise kind(result["cause"], result["remedy"])
                yield result["value"]
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TIDY_SECONDS)
        finally:
            signal_group(process.pid, signal.SIGKILL)
            # A process that is stuck in a driver outlives even that.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)


def _appears(
    answer: Path, process: subprocess.Popen[bytes], seconds: float, stop: threading.Event
) -> bool:
    deadline = time.monotonic() + seconds
    while not answer.exists() and process.poll() is None and time.monotonic() < deadline:
        if stop.wait(POLL_SECONDS):
            break
    return answer.exists()


def _describe(status: int | None, seconds: float, output: Path) -> str:
    if status is None:
        return f"It gave no answer in {seconds:g} seconds."
    ending = f"was ended by {signal.Signals(-status).name}" if status < 0 else "failed"
    return f"It {ending}: {_likely_cause(output)}."


def _likely_cause(output: Path) -> str:
    lines = list(filter(None, map(str.strip, output.read_text(errors="replace").splitlines())))
    # In a chain of exceptions, the first is the cause.
    errors = [line for line in lines if line.partition(": ")[0].endswith(("Error", "Exception"))]
    return (errors[:1] or lines[-1:] or ["no output"])[0][:OUTPUT_SHOWN].rstrip(".")


def cause_in_own_output() -> str:
    """For an isolated function, when a process that it started has died."""
    return _likely_cause(Path(tempfile.gettempdir(), _OUTPUT))


def _results(function: str, arguments: str) -> Iterator[dict[str, Any]]:
    try:
        result = pkgutil.resolve_name(function)(*json.loads(arguments))
        for value in result if isinstance(result, Generator) else [result]:
            yield {"value": value}
    except HwpluginError as error:
        is_bad_input = isinstance(error, BadInputError)
        yield {"cause": error.cause, "remedy": error.remedy, "is_bad_input": is_bad_input}


def _answer(function: str, scratch: str, arguments: str) -> None:
    tempfile.tempdir = scratch  # the caller removes it, even after killing this process
    for number, result in enumerate(_results(function, arguments)):
        os.truncate(Path(scratch, _OUTPUT), 0)  # or an old warning would pass for a crash's cause
        draft = Path(scratch, "draft")
        draft.write_text(json.dumps(result))
        draft.replace(Path(scratch, str(number)))
    os._exit(0)  # a vendor's library may hang or abort as the interpreter ends


if __name__ == "__main__":
    _answer(*sys.argv[1:])
