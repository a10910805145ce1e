"""Signals a process together with all that it started. It must lead a process group of its own."""

import os


def signal_group(leader: int, number: int) -> bool:
    """Whether any member was left. Signal 0 only asks that."""
    try:
        os.killpg(leader, number)
    except ProcessLookupError:
        return False
    return True
