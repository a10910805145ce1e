"""Passes a child's output on with its name before each line, and keeps what a report needs."""

import contextlib
import io
import os
import re
import sys
import threading
import time
from functools import partial
from typing import IO

LONGEST_LINE = 1 << 16
MOST_KERNELS = 40
LAST_LINE_CHARACTERS = 600
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PROCESS_NAME = re.compile(r"^\(\S+ pid=\d+\) ")
# How hwplugin and vLLM log a choice, after the place in the source that ends each line's header.
_CHOICE = re.compile(
    r"\.py:\d+\] (hwplugin(?: uses| runs .* in plain torch| does without|'s .* start-up check).*"
    r"|Using .*(?:[Bb]ackend|[Kk]ernel).*|.* All ranks go on as with .*)"
)


class Output:
    def __init__(self, stdout: IO[bytes], stderr: IO[bytes], label: str) -> None:
        self._prefix = f"[{label}] " if label else ""
        self._kernels: dict[str, None] = {}
        self.last_error = ""
        self._threads = [
            threading.Thread(target=self._copy, args=(pipe, target), daemon=True)
            for pipe, target in ((stdout, sys.stdout), (stderr, sys.stderr))
        ]
        for thread in self._threads:
            thread.start()

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(self._kernels)

    def finish(self, seconds: float) -> None:
        """Waits for the last lines. A process that has escaped may hold the pipes for ever."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _copy(self, pipe: IO[bytes], target: IO[str]) -> None:
        # Each redrawing of a progress bar becomes a line.
        with io.TextIOWrapper(pipe, encoding="utf-8", errors="surrogateescape") as lines:
            for line in iter(partial(lines.readline, LONGEST_LINE), ""):
                text = line.removesuffix("\n")
                self._note(text, is_error=target is sys.stderr)
                _write(target, f"{self._prefix}{text}\n".encode(errors="surrogateescape"))

    def _note(self, line: str, is_error: bool) -> None:
        line = line.encode(errors="replace").decode()
        line = _PROCESS_NAME.sub("", _COLOUR.sub("", line)).strip()
        if is_error and line:
            self.last_error = line[:LAST_LINE_CHARACTERS]
        if len(self._kernels) < MOST_KERNELS and (choice := _CHOICE.search(line)):
            self._kernels[choice[1][:LAST_LINE_CHARACTERS]] = None


def _write(target: IO[str], data: bytes) -> None:
    """Unbuffered, so that lines of different children do not mix."""
    with contextlib.suppress(OSError):  # a terminal that has hung up must not block the child
        while data:
            data = data[os.write(target.fileno(), data) :]
