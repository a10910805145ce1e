"""Keeps vllm-router running in front of every replica.

It gets the URLs when it starts, and from then on follows each /health, which a replica's gate
controls. Only a head that comes late, or with another address, changes its list.
"""

import contextlib
import json
import math
import socket
import sys
import threading
import time
from collections.abc import Sequence
from http import HTTPStatus
from urllib.parse import quote

from hwplugin import envs
from hwplugin.errors import BadInputError, HwpluginError
from hwplugin.launch import network
from hwplugin.launch.fleet import guarded_router
from hwplugin.launch.node import Node
from hwplugin.launch.service import client
from hwplugin.launch.service.child import Child
from hwplugin.launch.service.messages import ReplicaStatus, RouterStatus, State
from hwplugin.launch.service.options import Policy, RouterOptions
from hwplugin.launch.service.shares import Surroundings
from hwplugin.launch.service.steps import BackOff, Deadline, Steps, until
from hwplugin.topology.serving.roles import Role

POLL_SECONDS = 0.25
# With restarts, it waits this long for the other replicas once some could serve.
PATIENCE_SECONDS = 60
# A replica leaves within two health checks. The retries outlast that, so no breaker is needed,
# and a request that gets status 500 everywhere cannot open one for other people's requests.
TUNING = (
    *("--health-check-interval-secs", "1"),
    *("--health-check-timeout-secs", "2"),  # it asks the replicas one after another
    *("--health-failure-threshold", "2"),
    *("--health-success-threshold", "1"),
    *("--worker-startup-check-interval", "5"),
    *("--retry-max-retries", "12"),
    *("--retry-max-backoff-ms", "1000"),
    *("--request-timeout-secs", "86400"),  # its own half hour would cut a long answer
    "--disable-circuit-breaker",
    *("--log-level", "warning"),
)


def usual_policy(has_roles: bool) -> Policy:
    """With roles it takes every load for 0, which would make power_of_two a throw of dice."""
    return Policy.ROUND_ROBIN if has_roles else Policy.POWER_OF_TWO


def router_host(node: Node, options: RouterOptions) -> str:
    """With a key it listens where the replicas do. Without one it stays on this machine."""
    may_be_reached = envs.VLLM_API_KEY.get() or options.is_exposed_without_key
    host = options.host or (node.api_host if may_be_reached else network.LOOPBACK)
    try:
        # Given a name, its metrics would listen on every interface.
        return network.address_of(host or network.ANY_IPV4)
    except (OSError, ValueError):
        raise BadInputError(f"{host!r} does not resolve.", "Give the router an address.") from None


def refuse_unfit_router(node: Node, options: RouterOptions) -> None:
    guarded_router.refuse_without_router()
    guarded_router.refuse_open_router(router_host(node, options), options.is_exposed_without_key)
    for part in node.whole_plan.parts():
        if part.has_tls():
            raise BadInputError(
                "The router speaks no TLS, and the replicas have --ssl-certfile.",
                "Leave that out of the plan, and end TLS in a proxy before the router.",
            )
    ports = [options.port, *filter(None, [options.metrics_port])]
    taken = [port for process in node.processes for port in process.plan.ports()]
    for port in ports:
        if port in taken or ports.count(port) > 1:
            raise BadInputError(f"Port {port} has another use here.", "Give the router another.")
        network.refuse_busy_ports(router_host(node, options), [port])


class Router:
    def __init__(self, around: Surroundings, options: RouterOptions, join_seconds: float) -> None:
        self.replicas: Sequence[ReplicaStatus] = ()
        self.state = State.DOWN
        self._around = around
        self._options = options
        self._host = router_host(around.node, options)
        # The metrics have no key, so they leave the machine only on a port that was asked for.
        self._metrics_host = self._host if options.metrics_port else network.LOOPBACK
        self._metrics_port = options.metrics_port
        self._patience_seconds = min(PATIENCE_SECONDS, join_seconds)
        self._url = network.url_of(network.reachable(self._host), options.port)
        self._starts = 0
        self.has_served = False
        self._child: Child | None = None
        self._healthy_urls: frozenset[str] | None = None
        self._stop_by: Deadline | None = None
        self._life = self._live()

    def step(self) -> None:
        next(self._life, None)

    def stop(self, deadline: Deadline) -> None:
        self._stop_by = deadline

    def routed(self) -> frozenset[str]:
        """The runs that get its requests."""
        urls = self._healthy_urls if self.state is State.READY else None
        return frozenset(one.run for one in self.replicas if one.url in (urls or ()))

    def status(self) -> RouterStatus:
        shown = network.reachable(self._host, self._around.node.address)
        metrics_host, metrics_port = network.reachable(self._metrics_host), self._metrics_port
        return RouterStatus(
            state=self.state,
            url=network.url_of(shown, self._options.port),
            metrics_url=network.url_of(metrics_host, metrics_port) if metrics_port else None,
            pid=self._child.pid if self._child else None,
            restarts=max(0, self._starts - 1),
        )

    def _live(self) -> Steps:
        around, back_off = self._around, BackOff()
        while True:
            yield from self._await_replicas()
            if self._stop_by:
                return
            self._metrics_port = self._options.metrics_port or _free_port()
            started_at = time.monotonic()
            arguments = self._arguments()
            command = [sys.executable, "-P", "-m", guarded_router.__name__, *arguments]
            self._child = child = Child(command, {}, "router")
            self._starts += 1
            yield from self._serve(child, arguments)
            cause = f"The router {child.ending()}" if child.has_ended() else None
            self.state = State.DRAINING
            yield from child.stop(self._stop_by or Deadline(around.stop_seconds))
            self.state, self._child = State.DOWN, None
            if not cause or self._stop_by:
                continue
            if not (around.service.restarts and self.has_served):
                around.failure = around.failure or HwpluginError(cause, "Its log is above.")
                return
            pause = back_off.after(time.monotonic() - started_at)
            around.report(f"router: failed. {cause} Starting again in {pause} s")
            yield from until(lambda: self._stop_by, pause)

    def _await_replicas(self) -> Steps:
        """A client that finds the endpoint open should find the whole service behind it."""
        yield from until(lambda: self._stop_by or self._could_serve())
        if not self.has_served:
            patience = self._patience_seconds if self._around.service.restarts else math.inf
            yield from until(lambda: self._stop_by or self._all_are_ready(), patience)
            yield from until(lambda: self._stop_by or self._could_serve())

    def _could_serve(self) -> bool:
        ready = {one.role for one in self.replicas if one.state is State.READY}
        return bool(ready) and ready == {one.role for one in self.replicas}

    def _all_are_ready(self) -> bool:
        return all(one.state is State.READY for one in self.replicas)

    def _has_roles(self) -> bool:
        return any(one.role for one in self.replicas)

    def _serve(self, child: Child, arguments: list[str]) -> Steps:
        """Until it ends, is to stop, or needs another list: with roles it can add no worker."""
        self.state = State.STARTING
        self._healthy_urls = None
        threading.Thread(target=self._follow, args=(child,), daemon=True).start()
        while not (self._stop_by or child.has_ended()):
            if self._has_roles() and arguments != self._arguments():
                self._around.report("router: starting again, for a head with a new address")
                return
            if self.state is State.STARTING and self._healthy_urls:
                self.state = State.READY
                self.has_served = True
                self._around.report(f"router: ready at {self.status().url}")
            yield

    def _follow(self, child: Child) -> None:
        is_checked = False
        while self._child is child:
            answer = client.ask(f"{self._url}/workers")
            if answer.is_ok and (is_checked or (is_checked := self._is_ours_and_guarded(child))):
                workers = json.loads(answer.text)["workers"]
                self._healthy_urls = frozenset(one["url"] for one in workers if one["is_healthy"])
                if not self._has_roles():
                    self._update_workers({one["url"] for one in workers})
            time.sleep(POLL_SECONDS)

    def _update_workers(self, listed: set[str]) -> None:
        replicas = self.replicas
        for one in replicas:
            if one.state is State.READY and one.url not in listed:
                client.ask(f"{self._url}/workers", {"url": one.url})
        for url in listed - {one.url for one in replicas}:
            client.ask(f"{self._url}/remove_worker?url={quote(url, safe='')}", {})

    def _is_ours_and_guarded(self, child: Child) -> bool:
        if not network.listens_on(child.pid, self._options.port):
            return False
        if not envs.VLLM_API_KEY.get():
            return True
        status = client.ask(f"{self._url}/workers", headers={"Authorization": ""}).status
        if status == HTTPStatus.OK:
            self._around.failure = HwpluginError(
                "This vllm-router answers without the key.",
                "Install the one that `pip install 'hwplugin[router]'` brings.",
            )
        return status == HTTPStatus.UNAUTHORIZED

    def _arguments(self) -> list[str]:
        known = [(one.role, one.url) for one in self.replicas if one.url]
        policy = self._options.policy or usual_policy(self._has_roles())
        if len(known) == 1 and policy is Policy.POWER_OF_TWO:  # which would refuse to start
            policy = Policy.ROUND_ROBIN
        words = ["--host", network.bracketed(self._host), "--port", str(self._options.port)]
        words += ["--prometheus-host", self._metrics_host]
        words += ["--prometheus-port", str(self._metrics_port), "--policy", policy, *TUNING]
        if not self._has_roles():
            return [*words, "--worker-urls", *(url for _, url in known)]
        words.append("--vllm-pd-disaggregation")
        for role, url in known:
            words += ["--prefill" if role is Role.PREFILL else "--decode", url]
        return words


def _free_port() -> int:
    with contextlib.closing(socket.create_server((network.LOOPBACK, 0))) as probe:
        return probe.getsockname()[1]
