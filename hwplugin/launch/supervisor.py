"""Runs a node's processes until one ends, the group breaks up, or a signal comes."""

import contextlib
import ctypes
import shutil
import signal
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from hwplugin import envs
from hwplugin.errors import HwpluginError, InstallationError
from hwplugin.launch.link import READY, STOP, Link
from hwplugin.launch.network import listens_on
from hwplugin.launch.node import Node
from hwplugin.launch.process_groups import signal_group
from hwplugin.launch.processes import Process
from hwplugin.topology.serving.arguments import option_value

POLL_SECONDS = 0.2
PROBE_SECONDS = 1
# After a process has ended, its helpers get this long to remove their shared memory.
SWEEP_SECONDS = 3
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1

Child = subprocess.Popen[bytes]
Report = Callable[[str], None]


def supervise(node: Node, report: Report, join_seconds: float, stop_seconds: float) -> None:
    """Returns after a stop that was asked for, and raises after any other. Nothing is left."""
    vllm = shutil.which("vllm") or shutil.which("vllm", path=sysconfig.get_path("scripts"))
    if vllm is None:
        raise InstallationError("There is no `vllm` command.", "Put it on the PATH.")
    node.refuse_busy_ports()
    children: list[Child] = []
    with (
        node.ports_reserved(),
        _caught_signals() as signals,
        contextlib.closing(Link(node, join_seconds)) as link,
    ):
        try:
            for process in node.processes:
                children.append(_start(vllm, node, process))
                report(f"replica {process.share.replica}: started {vllm}, pid {children[-1].pid}")
            _watch(node, children, link, signals, report)
            link.tell_followers(STOP)
        finally:
            link.close()  # first, so that the other nodes stop at the same time
            _stop(children, signals, stop_seconds)


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                before = signal.signal(number, lambda number, _: caught.append(number))
                stack.callback(signal.signal, number, before)
        yield caught


def _start(vllm: str, node: Node, process: Process) -> Child:
    try:
        return subprocess.Popen(
            [vllm, *process.command(node.head)[1:]],
            env=envs.for_child(**node.settings(process)),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            # For a launcher that is killed outright.
            preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        )
    except OSError as error:
        raise InstallationError(f"Cannot run {vllm}: {error.strerror}.", "Reinstall it.") from None


def _watch(
    node: Node, children: list[Child], link: Link, signals: list[int], report: Report
) -> None:
    starting = list(zip(node.processes, children, strict=True))
    while not signals:
        # Before the link is read: a head that stops says so before its processes take ours along.
        statuses = [child.poll() for child in children]
        link.poll()
        if link.head_said(STOP):
            report("the head has been stopped")
            return
        for process, status in zip(node.processes, statuses, strict=True):
            if status is not None:
                how = f"exited with status {status}" if status >= 0 else f"got signal {-status}"
                raise HwpluginError(
                    f"Replica {process.share.replica} on node {node.index} {how}.",
                    "Its log is above. The node's other processes have been stopped.",
                )
        for process, child in list(starting):
            url = process.is_head and _url_once_serving(node, process.api_port)
            # Any server that took the port meanwhile would answer too.
            if url and listens_on(child.pid, process.api_port):
                report(f"replica {process.share.replica}: ready at {url}")
            elif link.head_said(READY):
                report(f"replica {process.share.replica}: ready, served by {node.head}")
            else:
                continue
            starting.remove((process, child))
            if not starting:
                link.tell_followers(READY)
        time.sleep(POLL_SECONDS)
    report(f"stopping on {signal.Signals(signals[0]).name}")


def _url_once_serving(node: Node, port: int) -> str | None:
    everywhere = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
    host = everywhere.get(node.api_host, node.api_host)
    has_tls = option_value(node.plan.serve_arguments, "--ssl-certfile") is not None
    try:
        with contextlib.closing(HTTPConnection(host, port, timeout=PROBE_SECONDS)) as connection:
            connection.connect()
            if not has_tls:  # which may want a client's certificate; listening must do there
                connection.request("GET", "/health")
                if connection.getresponse().status != HTTPStatus.OK:
                    return None
    except (OSError, HTTPException):
        return None
    if node.api_host in everywhere:
        host = node.head or host
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _stop(children: list[Child], signals: list[int], seconds: float) -> None:
    """vLLM stops its own workers in order. Whatever it leaves is in its process group."""
    for child in children:
        child.send_signal(signal.SIGINT if signal.SIGINT in signals else signal.SIGTERM)

    def wait(is_done: Callable[[Child], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        # A second Ctrl-C means now. Schedulers repeat SIGTERM without meaning that.
        while time.monotonic() < deadline and signals.count(signal.SIGINT) < 2:
            if all(map(is_done, children)):
                return
            time.sleep(POLL_SECONDS)

    wait(lambda child: child.poll() is not None, seconds)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for child in children:
            signal_group(child.pid, number)
        wait(
            lambda child: child.poll() is not None and not signal_group(child.pid, 0), SWEEP_SECONDS
        )
