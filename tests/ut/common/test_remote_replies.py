"""vLLM's own queue over loopback, read as the engine reads a rank on another node."""

import threading

import pytest
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from hwplugin.common.ranks import remote_replies

LONGER_THAN_A_TEST_MILLISECONDS = 3_600_000
PATIENCE_SECONDS = 60


@pytest.fixture
def queue():
    writer = MessageQueue(n_reader=1, n_local_reader=0, connect_ip="127.0.0.1")
    reader = MessageQueue.create_from_handle(writer.export_handle(), rank=0)
    handshake = threading.Thread(target=writer.wait_until_ready)
    handshake.start()
    reader.wait_until_ready()
    handshake.join()
    yield writer, reader
    writer.remote_socket.close(linger=0)
    reader.remote_socket.close(linger=0)


def test_a_reply_arrives(queue):
    writer, reader = queue
    writer.enqueue({"tokens": [1, 2]})
    assert remote_replies.dequeue(reader, PATIENCE_SECONDS) == {"tokens": [1, 2]}


def test_a_shutdown_ends_the_wait(queue):
    _, reader = queue
    threading.Timer(0.05, reader.shutdown).start()
    with pytest.raises(RuntimeError, match="cancelled"):
        remote_replies.dequeue(reader, PATIENCE_SECONDS)


@pytest.mark.parametrize("timeout", [-1, 0, 0.01])
def test_a_timeout_shorter_than_one_poll_is_kept(queue, monkeypatch, timeout):
    writer, reader = queue
    monkeypatch.setattr(remote_replies, "POLL_MILLISECONDS", LONGER_THAN_A_TEST_MILLISECONDS)
    too_late = threading.Timer(PATIENCE_SECONDS, writer.enqueue, ["too late"])
    too_late.start()
    with pytest.raises(TimeoutError):
        remote_replies.dequeue(reader, timeout)
    too_late.cancel()
