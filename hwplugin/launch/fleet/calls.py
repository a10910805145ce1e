"""One line of JSON for a question and one for its answer, over a socket."""

import contextlib
import socket
import threading
from collections.abc import Callable

from pydantic import BaseModel

CALL_SECONDS = 5
LONGEST_MESSAGE_BYTES = 1 << 24
MOST_CALLERS = 64

Handler = Callable[[bytes, socket.socket], BaseModel]


def call(connection: socket.socket, question: BaseModel) -> bytes:
    connection.settimeout(CALL_SECONDS)
    _send(connection, question)
    return _receive(connection)


class CallServer:
    """Its handler runs in other threads. A call that it raises ValueError for gets no answer."""

    def __init__(self, listener: socket.socket, handler: Handler) -> None:
        self._listener = listener
        self._handler = handler
        self._places = threading.Semaphore(MOST_CALLERS)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)  # closing alone would not end `accept`
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while self._places.acquire():
                connection = self._listener.accept()[0]
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError, ValueError):
                connection.settimeout(CALL_SECONDS)
                _send(connection, self._handler(_receive(connection), connection))
        finally:
            self._places.release()


def _send(connection: socket.socket, message: BaseModel) -> None:
    connection.sendall(message.model_dump_json().encode() + b"\n")


def _receive(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.readline(LONGEST_MESSAGE_BYTES)
