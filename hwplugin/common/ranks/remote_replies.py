"""Ends the engine's wait for a rank on another node once its executor has been shut down."""

import math
import time

from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

POLL_MILLISECONDS = 200

# The registry imports this module before it replaces the method.
_vllms_dequeue = MessageQueue.dequeue


def dequeue(self: MessageQueue, timeout: float | None = None, indefinite: bool = False) -> object:
    """Only a worker's wait for its next step is indefinite, and a signal ends that."""
    if indefinite or not self._is_remote_reader:
        return _vllms_dequeue(self, timeout, indefinite)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while not self.remote_socket.poll(_milliseconds_to_poll(deadline)):
        if self.shutting_down:
            raise RuntimeError("cancelled")  # as vLLM's local readers do
        if time.monotonic() >= deadline:
            raise TimeoutError
    return _vllms_dequeue(self, timeout)


def _milliseconds_to_poll(deadline: float) -> int:
    left = max(0.0, deadline - time.monotonic())
    return math.ceil(min(POLL_MILLISECONDS, left * 1000))
