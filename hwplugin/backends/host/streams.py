"""Streams and events for a device on which all work is done by the time a call returns."""

from typing import Any

import torch


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Event:
    __init__ = record = wait = synchronize = do_nothing

    def query(self) -> bool:
        return True


class Stream:
    device = torch.device("cpu")
    __init__ = wait_stream = wait_event = synchronize = do_nothing

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()
