"""What the emulated device of this process has been asked to do."""

import ctypes
import traceback
from collections import Counter
from contextlib import contextmanager

from tests.emulator import runtime

operators = Counter()
replayed = Counter()
replays = 0
_syncs = ctypes.c_long.in_dll(runtime.library, "emulator_syncs")


def snapshot():
    """Running totals. `operators` are those the host issued; `replayed`, those that graphs ran."""
    return {
        "syncs": _syncs.value,
        "operators": dict(operators),
        "replays": replays,
        "replayed": dict(replayed),
    }


@contextmanager
def sync_stacks(depth=12):
    """Yields a list that gains the Python stack, as text, of each host sync in any thread."""
    stacks = []

    @ctypes.CFUNCTYPE(None)
    def note():
        frames = [
            frame
            for frame in traceback.extract_stack()
            if "/tests/emulator/" not in frame.filename and "/torch/" not in frame.filename
        ]
        stacks.append("".join(traceback.format_list(frames[-depth:])))

    runtime.set_hook("emulator_on_sync", note)
    try:
        yield stacks
    finally:
        runtime.set_hook("emulator_on_sync", None)
