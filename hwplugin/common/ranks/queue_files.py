"""Removes a queue's file from /dev/shm while it is in use, so that no kill can leave it there."""

from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

# The registry imports this module before it replaces the method.
_vllms_wait = MessageQueue.wait_until_ready


def wait_until_ready(self: MessageQueue) -> None:
    """A reader maps the file before it subscribes, and the writer waits for every subscription."""
    _vllms_wait(self)
    for segment in (self.buffer, self.tensor_arena):
        if segment is not None and segment.is_creator:
            segment.is_creator = False  # or it would unlink the file again as it is collected
            segment.shared_memory.unlink()
