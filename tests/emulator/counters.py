"""What the emulated device of this process has been asked to do."""

import ctypes
import traceback
from collections import Counter
from contextlib import contextmanager

from tests.emulator import runtime

operators = Counter()
replayed = Counter()
ai_cpu = Counter()
replays = 0
updates = 0
_ai_cpu_watchers = []
_syncs = ctypes.c_long.in_dll(runtime.library, "emulator_syncs")


def snapshot():
    """Running totals.

    `operators` are those the host issued, and `ai_cpu` those of them that CANN would run on the AI
    CPU. `replayed` are those that graphs ran, and `updates` counts updates of graphs' task groups.
    """
    return {
        "syncs": _syncs.value,
        "operators": dict(operators),
        "ai_cpu": Counter(ai_cpu),
        "replays": replays,
        "updates": updates,
        "replayed": dict(replayed),
    }


@contextmanager
def sync_stacks(depth=12):
    """Yields a list that gains the Python stack, as text, of each host sync in any thread."""
    stacks = []

    @ctypes.CFUNCTYPE(None)
    def note():
        stacks.append(_stack(depth))

    runtime.set_hook("emulator_on_sync", note)
    try:
        yield stacks
    finally:
        runtime.set_hook("emulator_on_sync", None)


@contextmanager
def ai_cpu_stacks(depth=12):
    """Yields a list that gains the Python stack, as text, of each call for the AI CPU."""
    stacks = []

    def note():
        stacks.append(_stack(depth))

    _ai_cpu_watchers.append(note)
    try:
        yield stacks
    finally:
        _ai_cpu_watchers.remove(note)


def note_ai_cpu(name):
    ai_cpu[name] += 1
    for watcher in _ai_cpu_watchers:
        watcher()


def _stack(depth):
    frames = [
        frame
        for frame in traceback.extract_stack()
        if "/tests/emulator/" not in frame.filename and "/torch/" not in frame.filename
    ]
    return "".join(traceback.format_list(frames[-depth:]))
