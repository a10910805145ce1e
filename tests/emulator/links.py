"""Ordered messages between the ranks of one communicator.

Sockets in the abstract namespace leave no file behind, sleep while they wait, and report a dead
peer at once. Each payload travels as an anonymous file, so a sender does not wait for its reader.
"""

import ctypes
import os
import socket
import time

from tests.emulator.errors import ContractError

_DEFAULT_SECONDS = 300


class Links:
    def __init__(self, name, size, rank):
        self.size, self.rank = size, rank
        self._peers = {}
        connect_seconds = _seconds("HCCL_CONNECT_TIMEOUT")
        with _socket(connect_seconds) as listener:
            listener.bind(f"\0{name}-{rank}")
            listener.listen(size)
            for peer in range(rank):
                self._peers[peer] = _connect(f"\0{name}-{peer}", connect_seconds)
                self._peers[peer].send(str(rank).encode())
            for _ in range(rank + 1, size):
                link, _ = listener.accept()
                link.settimeout(connect_seconds)
                self._peers[int(link.recv(16))] = link
        for link in self._peers.values():
            link.settimeout(_seconds("HCCL_EXEC_TIMEOUT"))

    def exchange(self, kind, sends, receives):
        """Both are lists of (peer, contiguous CPU tensor). All is sent before any is received."""
        own = [tensor.clone() for peer, tensor in sends if peer == self.rank]
        for peer, tensor in sends:
            if peer != self.rank:
                self._send(peer, _label(kind, tensor), tensor)
        for peer, tensor in receives:
            if peer == self.rank:
                tensor.copy_(own.pop(0))
            else:
                self._receive(peer, _label(kind, tensor), tensor)

    def _send(self, peer, label, tensor):
        with open(os.memfd_create("hccl"), "wb") as payload:
            payload.write(_bytes(tensor))
            payload.flush()
            socket.send_fds(self._peers[peer], [label], [payload.fileno()])

    def _receive(self, peer, expected, tensor):
        try:
            label, descriptors, _, _ = socket.recv_fds(self._peers[peer], 256, 1)
        except TimeoutError:
            raise TimeoutError(f"rank {peer} never joined {expected.decode()}") from None
        if not descriptors:
            raise ConnectionError(f"rank {peer} has gone")
        with open(descriptors[0], "rb") as payload:
            if label != expected:
                raise ContractError(
                    f"rank {self.rank} is in {expected.decode()}, rank {peer} in {label.decode()}"
                )
            os.preadv(payload.fileno(), [_bytes(tensor)], 0)


def _label(kind, tensor):
    return f"{kind} of {tensor.numel()} {tensor.dtype}".encode()


def _bytes(tensor):
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def _seconds(variable):
    """To HCCL, 0 means no limit; a test must always end."""
    return float(os.environ.get(variable) or 0) or _DEFAULT_SECONDS


def _socket(seconds):
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(seconds)
    return link


def _connect(address, seconds):
    deadline = time.monotonic() + seconds
    link = _socket(seconds)
    while link.connect_ex(address):
        if time.monotonic() > deadline:
            link.close()
            raise TimeoutError("a rank never joined the communicator")
        time.sleep(0.005)
    return link
