"""What a killed `vllm serve` would leave: an engine core that lives on, and tqdm's semaphores.

This module must not import vLLM.
"""

import multiprocessing
import os
import signal
import threading
import time
from multiprocessing import util

from tqdm import tqdm

# Nobody is left to answer, so a drain or a stuck collective gets no longer than this.
EXIT_SECONDS = 10
POLL_SECONDS = 0.1


def install() -> None:
    """Call once in a process. It also covers those that multiprocessing forks from it."""
    tqdm.set_lock(threading.RLock())  # in a spawned process, its own is a file in /dev/shm
    util.register_after_fork(install, lambda _: _start_watching())
    if multiprocessing.current_process().name != "MainProcess":
        _start_watching()


def _start_watching() -> None:
    threading.Thread(target=_follow_parent, name="hwplugin-parent-watch", daemon=True).start()


def _follow_parent() -> None:
    # A spawned process imports vLLM, and so gets here, before it has been told of its parent.
    while (parent := multiprocessing.parent_process()) is None:
        time.sleep(POLL_SECONDS)
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(EXIT_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)
