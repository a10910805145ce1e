"""Lets a server whose processes are forked fail as cleanly as one whose processes are spawned."""

import functools
import os
import signal
from multiprocessing import resource_tracker


@functools.cache
def prepare_front_end() -> None:
    # It removes the shared memory of a process that dies. One that a forked engine started would
    # be killed along with that engine.
    resource_tracker.ensure_running()
    # Otherwise a worker's SIGTERM reaches the front end's event loop, which takes it for an order
    # to shut down and never answers the open requests.
    os.register_at_fork(after_in_child=functools.partial(signal.set_wakeup_fd, -1))
