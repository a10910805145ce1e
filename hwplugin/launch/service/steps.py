"""Work that takes time is a generator, which the supervisor resumes a few times a second.

It reads as a sequence, and all of a node's decisions are still made in one thread.
"""

import math
import time
from collections.abc import Callable, Generator

Steps = Generator[None, None, None]
Report = Callable[[str], None]

FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 60
# What has run this long is taken to have recovered, and its next pause is short again.
RECOVERY_SECONDS = 30


def until(condition: Callable[[], object], seconds: float = math.inf) -> Steps:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        yield


class Deadline:
    """It can be brought forward while something waits for it."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._at = time.monotonic() + seconds

    def shorten(self, seconds: float) -> None:
        self._at = min(self._at, time.monotonic() + seconds)

    def has_passed(self) -> bool:
        return time.monotonic() >= self._at


class BackOff:
    def __init__(self) -> None:
        self._pause = 0

    def after(self, seconds_served: float) -> int:
        """The pause before the next start."""
        if seconds_served >= RECOVERY_SECONDS:
            self._pause = 0
        self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        return self._pause
