"""Streams and events for a device on which all work is done by the time a call returns."""

import time
from typing import Any

import torch


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Event:
    __init__ = wait = synchronize = do_nothing
    recorded_at = 0.0

    def record(self, stream: Any = None) -> None:
        self.recorded_at = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        """In milliseconds."""
        return (end.recorded_at - self.recorded_at) * 1000

    def query(self) -> bool:
        return True


class Stream:
    device = torch.device("cpu")
    __init__ = wait_stream = wait_event = synchronize = do_nothing

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()
