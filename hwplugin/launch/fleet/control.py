"""How `hwplugin status` and `hwplugin restart` reach a launcher on their own machine."""

import contextlib
import os
import socket
import struct

from pydantic import BaseModel

from hwplugin.errors import CommunicationError
from hwplugin.launch.fleet.calls import CallServer, call
from hwplugin.launch.plan import AnyPlan, digest
from hwplugin.launch.service.messages import Status

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


class Request(BaseModel, frozen=True):
    restart: str | None = None  # a run


class Control:
    """The launcher's side. Only its own user and root are answered."""

    def __init__(self, plan: AnyPlan, node: int) -> None:
        self.status = Status(node=node, is_whole=False, replicas=())
        self.to_restart: frozenset[str] = frozenset()
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(_address(plan, node))
        except OSError:
            # A second follower with this index: its head will say so.
            listener.bind("")
        listener.listen()
        self._server = CallServer(listener, self._answer)

    def close(self) -> None:
        self._server.close()

    def _answer(self, line: bytes, connection: socket.socket) -> Status:
        if _user_of(connection) not in (0, os.getuid()):
            raise PermissionError
        status = self.status
        if run := Request.model_validate_json(line).restart:
            self.to_restart = (self.to_restart | {run}) & {one.run for one in status.replicas}
        return status


def ask_launcher(plan: AnyPlan, restart: str | None = None) -> Status:
    """The one with the lowest index, which knows most."""
    for node in range(plan.nodes):
        with socket.socket(socket.AF_UNIX) as connection:
            if connection.connect_ex(_address(plan, node)):
                continue
            with contextlib.suppress(OSError, ValueError):
                return Status.model_validate_json(call(connection, Request(restart=restart)))
            raise CommunicationError(
                f"The launcher of node {node} does not answer.",
                f"Ask as the user who started it, whose id is {_user_of(connection)}, or as root.",
            )
    raise CommunicationError(
        "No `hwplugin launch` on this machine runs this plan.",
        "Ask on its first node, in the same container, with the plan as it was launched.",
    )


def _address(plan: AnyPlan, node: int) -> bytes:
    """An abstract name, which leaves no file behind."""
    return f"\0hwplugin control {digest(plan)} {node}".encode()


def _user_of(connection: socket.socket) -> int:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(packed)[1]
