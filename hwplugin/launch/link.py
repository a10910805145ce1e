"""The connections over which the launchers of a group learn how the others are doing.

A head greets whoever connects, and a follower answers with the greeting and its index. After that,
each sends its state as a line of JSON whenever it changes. The greeting is no secret: like vLLM's
own rendezvous, this needs a network that you trust.
"""

import contextlib
import socket
import time
from dataclasses import dataclass

from hwplugin import envs
from hwplugin.errors import BadInputError, CommunicationError
from hwplugin.launch import network
from hwplugin.launch.node import Node
from hwplugin.launch.plan import digest

CONNECT_SECONDS = 1
MAX_HEARD_BYTES = 1 << 16
READY = b"ready"
STOP = b"stop"
TAKEN = b"taken"


@dataclass
class _Peer:
    connection: socket.socket
    heard: bytes = b""  # all but its states
    state: bytes = b""
    state_sent: bytes = b""
    unfinished: bytes = b""  # a line whose end is still to come
    node: int | None = None  # once it has shown that it belongs to the group

    def listen(self) -> bool:
        """Takes in what has arrived. False once the other end has gone."""
        try:
            while len(self.heard + self.unfinished) < MAX_HEARD_BYTES and (
                more := self.connection.recv(MAX_HEARD_BYTES)
            ):
                *lines, self.unfinished = (self.unfinished + more).split(b"\n")
                for line in lines:
                    if line.startswith(b"{") and self.heard:
                        self.state = line
                    else:
                        self.heard += line + b"\n"
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def lines(self) -> list[bytes]:
        return self.heard.split(b"\n")[:-1]

    def say(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # `listen` reports the loss
            self.connection.sendall(line + b"\n")


class Link:
    """A group of one node has no peers, and this then does nothing."""

    def __init__(self, node: Node, join_seconds: float) -> None:
        self._node = node
        self._address = (node.head, node.plan.internal_port)
        self._greeting = f"{digest(node.whole_plan)} {node.head_index}".encode()
        self._deadline = time.monotonic() + join_seconds
        self._silent_seconds = envs.RANK_TIMEOUT.get()
        self._peers: list[_Peer] = []
        self._news = [self._greeting]  # all that a head has said, for followers that come late
        self._awaited = {node.head_index}
        self._listener = None
        if node.index == node.head_index:
            self._awaited = set(range(node.index + 1, node.index + node.plan.nodes_per_replica))
            if self._awaited:
                network.refuse_busy_ports(node.head, [node.plan.internal_port])
                family = network.family(node.head)
                self._listener = socket.create_server(self._address, family=family)
                self._listener.setblocking(False)

    @property
    def is_whole(self) -> bool:
        return not self._awaited

    def share(self, state: bytes) -> None:
        for peer in self._peers:
            if peer.node is not None and peer.state_sent != state:
                peer.state_sent = state
                peer.say(state)

    def states(self) -> dict[int, bytes]:
        """The latest of each node that has shared one."""
        return {p.node: p.state for p in self._peers if p.node is not None and p.state}

    def head_said(self, word: bytes) -> bool:
        return any(word in p.lines() for p in self._peers if p.node == self._node.head_index)

    def tell_followers(self, word: bytes) -> None:
        self._news.append(word)
        for peer in self._peers if self._listener else ():
            peer.say(word)

    def poll(self) -> None:
        """Raises when a node of the group has gone, or has not come in time."""
        self._connect()
        for peer in list(self._peers):
            is_there = peer.listen()
            if peer.node is None and peer.lines():
                self._identify(peer)
                is_there &= peer.node is not None
            if self.head_said(TAKEN):
                raise BadInputError(
                    f"The head already has a node {self._node.index}.",
                    "Give each node its own --node-rank.",
                )
            if is_there or self.head_said(STOP):
                continue
            if peer.node is not None:
                raise CommunicationError(f"Node {peer.node} has gone.", "Its log has the cause.")
            peer.connection.close()
            self._peers.remove(peer)
        if self._awaited and time.monotonic() > self._deadline:
            raise CommunicationError(
                f"No word from node(s) {', '.join(map(str, sorted(self._awaited)))} on port "
                f"{self._address[1]} of {self._address[0]}.",
                "Run `hwplugin launch` there with the same plan and --head, and check that the "
                "port is open. --join-timeout allows more time.",
            )

    def close(self) -> None:
        for connection in filter(None, [self._listener, *(p.connection for p in self._peers)]):
            connection.close()

    def _connect(self) -> None:
        with contextlib.suppress(OSError):  # nobody is there yet
            while self._listener:
                self._add(self._listener.accept()[0]).say(b"\n".join(self._news))
            if self._awaited and not self._peers:
                self._add(socket.create_connection(self._address, CONNECT_SECONDS))

    def _add(self, connection: socket.socket) -> _Peer:
        connection.setblocking(False)
        network.keep_alive(connection, self._silent_seconds)
        self._peers.append(_Peer(connection))
        return self._peers[-1]

    def _identify(self, peer: _Peer) -> None:
        first, node = peer.lines()[0], self._node
        if self._listener:
            answers = {b"%s %d" % (self._greeting, index): index for index in self._awaited}
            peer.node = answers.get(first)
            if peer.node is None:  # a stranger, or a second launcher with the same index
                peer.say(TAKEN)
        elif first == self._greeting:
            peer.node = node.head_index
            peer.say(b"%s %d" % (self._greeting, node.index))
        else:
            raise BadInputError(
                f"{node.head} is not node {node.head_index} of this plan.",
                "Give every node the same plan, and --head the first node of its own group.",
            )
        self._awaited -= {peer.node}
