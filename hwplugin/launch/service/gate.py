"""Lets the launcher turn requests away from a replica, and see when its last one has ended.

vLLM's own draining answers a new request with status 200 and no tokens, and keeps /health at 200.
The gate is one byte in a file that the launcher holds. Each API server reads it for each request,
and holds a shared lock on it while it has any. A server that dies loses its lock.
"""

import fcntl
import json
import os
from collections.abc import Awaitable, Callable, Mapping
from enum import Enum
from http import HTTPStatus
from typing import Any

from hwplugin import envs

# With this header the launcher gets vLLM's own answer from /health.
PROBE_HEADER = "x-hwplugin-probe"
_ALWAYS_OPEN = ("/metrics", "/load", "/version")
_HEALTH = ("/health", "/ping")
_REFUSAL = {
    "message": "This replica takes no new requests now. Try another, or try again.",
    "type": "ServiceUnavailable",
    "code": HTTPStatus.SERVICE_UNAVAILABLE,
}

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Message, Receive, Send], Awaitable[None]]


class Position(bytes, Enum):
    OPEN = b"o"
    HIDDEN = b"h"  # /health fails, so that a router looks elsewhere, but requests are served
    CLOSED = b"c"


class Gate:
    """The launcher's side."""

    def __init__(self, position: Position) -> None:
        self._file = os.memfd_create("hwplugin-gate")  # so that no kill leaves a file behind
        self.path = f"/proc/{os.getpid()}/fd/{self._file}"
        self.move_to(position)

    def move_to(self, position: Position) -> None:
        os.pwrite(self._file, position.value, 0)

    def is_idle(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return True

    def close(self) -> None:
        os.close(self._file)


class Middleware:
    """The API server's side, for vLLM's --middleware. Without a launcher it does nothing."""

    def __init__(self, app: Application) -> None:
        self._app = app
        self._requests = 0
        path = envs.GATE_FILE.get()
        self._file = os.open(path, os.O_RDONLY) if path else None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", "")).rstrip("/")
        if self._file is None or scope["type"] != "http" or path in _ALWAYS_OPEN:
            await self._app(scope, receive, send)
        elif path not in _HEALTH:
            await self._serve(self._file, scope, receive, send)
        elif _position(self._file) is Position.OPEN or _is_probe(scope):
            await self._app(scope, receive, send)
        else:
            await _refuse(send)

    async def _serve(self, file: int, scope: Message, receive: Receive, send: Send) -> None:
        # The lock comes first: a launcher that closes the gate and finds no lock has missed none.
        if not self._requests:
            fcntl.flock(file, fcntl.LOCK_SH)
        self._requests += 1
        try:
            if _position(file) is Position.CLOSED:
                await _refuse(send)
            else:
                await self._app(scope, receive, send)
        finally:
            self._requests -= 1
            if not self._requests:
                fcntl.flock(file, fcntl.LOCK_UN)


def _position(file: int) -> Position:
    return Position(os.pread(file, 1, 0))


def _is_probe(scope: Message) -> bool:
    return any(name == PROBE_HEADER.encode() for name, _ in scope["headers"])


async def _refuse(send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"retry-after", b"1")]
    await send({"type": "http.response.start", "status": _REFUSAL["code"], "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps({"error": _REFUSAL}).encode()})
