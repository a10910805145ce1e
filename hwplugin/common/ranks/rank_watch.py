"""Stops every node when one rank is lost.

vLLM watches a node's own workers only. The other nodes would wait for a dead rank, and then live on
with their devices full. Here each rank holds an idle link to rank 0, and stops when one closes.
"""

import contextlib
import functools
import multiprocessing
import os
import secrets
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from vllm.config import ParallelConfig
from vllm.distributed import get_world_group
from vllm.distributed.parallel_state import get_node_count
from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip

from hwplugin import envs
from hwplugin.common.ranks import agreement
from hwplugin.errors import UnsupportedError
from hwplugin.launch import network

logger = init_logger(f"vllm.{__name__}")

CONNECT_SECONDS = 10
# In an orderly shutdown, this rank has gone by then too.
GRACE_SECONDS = 3
# A main thread that is stuck in a collective never runs its signal handler.
EXIT_SECONDS = 10
TOKEN_BYTES = 16
RANK_BYTES = 4


def start(parallel: ParallelConfig) -> None:
    """Every rank calls this. Ray, torchrun and vLLM's recovery modes handle a loss themselves."""
    if (
        not envs.RANK_WATCH.get()
        or get_node_count() == 1
        or parallel.distributed_executor_backend not in ("mp", "uni")
        or parallel.data_parallel_backend == "ray"
        or parallel.enable_elastic_ep
        or parallel.enable_fault_tolerance
    ):
        return
    world = get_world_group()
    try:
        links = _link_ranks(world)
    except UnsupportedError as error:
        logger.warning_once(
            "hwplugin cannot link the ranks to rank 0, so a lost rank will not stop the other "
            "nodes. %s",
            error.cause,
        )
        return
    watch(links, envs.RANK_TIMEOUT.get(), functools.partial(_stop_this_process, world))


def _link_ranks(world: Any) -> dict[int, socket.socket]:
    """On the address of vLLM's own queues. The master address may forward a single port."""
    listener = agreement.on_all_ranks(lambda: _listen() if world.rank == 0 else None, world)
    address, token = world.broadcast_object(
        listener and (listener.getsockname()[:2], secrets.token_bytes(TOKEN_BYTES))
    )

    def link() -> dict[int, socket.socket]:
        if listener:
            return accept_ranks(listener, token, world.world_size, CONNECT_SECONDS)
        return join_rank_zero(address, token, world.rank, CONNECT_SECONDS)

    return agreement.on_all_ranks(link, world)


def _listen() -> socket.socket:
    host = get_ip()
    return socket.create_server((host, 0), family=network.family(host))


def accept_ranks(
    listener: socket.socket, token: bytes, world: int, timeout: float
) -> dict[int, socket.socket]:
    """The token keeps a port scanner's hang-up from passing for a lost rank."""
    links: dict[int, socket.socket] = {}
    with listener:
        listener.settimeout(timeout)
        while len(links) < world - 1:
            link, _ = listener.accept()
            link.settimeout(timeout)
            with contextlib.suppress(OSError), link.makefile("rb") as stream:
                greeting = stream.read(TOKEN_BYTES + RANK_BYTES)
                if greeting[:TOKEN_BYTES] == token:
                    links[int.from_bytes(greeting[TOKEN_BYTES:])] = link
                    continue
            link.close()
    return links


def join_rank_zero(
    address: tuple[str, int], token: bytes, rank: int, timeout: float
) -> dict[int, socket.socket]:
    link = socket.create_connection(address, timeout)
    link.sendall(token + rank.to_bytes(RANK_BYTES))
    return {0: link}


def watch(
    links: dict[int, socket.socket], timeout: int, on_loss: Callable[[list[int]], None]
) -> None:
    selector = selectors.DefaultSelector()
    for rank, link in links.items():
        network.keep_alive(link, timeout)
        selector.register(link, selectors.EVENT_READ, rank)

    def wait_for_a_loss() -> None:
        lost = [key.data for key, _ in selector.select()]
        for link in links.values():  # passes the news on
            link.close()
        on_loss(lost)

    threading.Thread(target=wait_for_a_loss, name="hwplugin-rank-watch", daemon=True).start()


def _stop_this_process(world: Any, lost: list[int]) -> None:
    time.sleep(GRACE_SECONDS)
    # This engine has been shut down in good order, or it runs in the user's own process.
    if not hasattr(world, "cpu_group") or multiprocessing.parent_process() is None:
        return
    logger.error("hwplugin lost its link to %s, so this rank stops.", agreement.name_ranks(lost))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(EXIT_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)
