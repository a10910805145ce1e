"""Runs `vllm serve` on loopback for as long as a benchmark or a test needs it."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

from hwplugin.errors import HwpluginError

LOOPBACK = "127.0.0.1"
START_SECONDS = 900
REQUEST_SECONDS = 900
STOP_SECONDS = 20
POLL_SECONDS = 0.25
LOG_TAIL_LINES = 15
VLLM_COMMAND = (sys.executable, "-m", "vllm.entrypoints.cli.main")


@dataclass(frozen=True)
class Server:
    port: int
    log: Path

    def connect(self) -> HTTPConnection:
        return HTTPConnection(LOOPBACK, self.port, timeout=REQUEST_SECONDS)

    def request(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """GET without a body, POST with one. Returns the status and the reply."""
        with contextlib.closing(self.connect()) as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def post(self, path: str, **fields: Any) -> dict[str, Any]:
        status, reply = self.request(path, json.dumps(fields).encode())
        if status != HTTPStatus.OK:
            raise HwpluginError(
                f"The server answered {path} with status {status}:", reply.decode(errors="replace")
            )
        return json.loads(reply)

    def is_healthy(self) -> bool:
        try:
            return self.request("/health")[0] == HTTPStatus.OK
        except OSError:
            return False


@contextlib.contextmanager
def running_server(
    model: str,
    arguments: Sequence[str],
    log: Path,
    environment: Mapping[str, str] | None = None,
    vllm_command: Sequence[str] = VLLM_COMMAND,
) -> Iterator[Server]:
    with socket.create_server((LOOPBACK, 0)) as probe:
        server = Server(probe.getsockname()[1], log)
    address = ["--host", LOOPBACK, "--port", str(server.port)]
    with log.open("wb") as output:
        process = subprocess.Popen(
            # The address comes last, so that no argument can overrule it.
            [*vllm_command, "serve", model, *arguments, *address],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment,
        )
    # The server stays in our process group, so that whatever ends this process's group ends it too.
    family = {psutil.Process(process.pid)}
    try:
        _wait_until_healthy(server, process, family)
        _add_descendants(family)
        yield server
    finally:
        _stop(process, family)


def _add_descendants(family: set[psutil.Process]) -> None:
    """Once the front end has died, nothing else says that its workers were ours."""
    for member in list(family):
        with contextlib.suppress(psutil.NoSuchProcess):
            if member.parent() not in family:
                family.update(member.children(recursive=True))


def _stop(process: subprocess.Popen[bytes], family: set[psutil.Process]) -> None:
    _add_descendants(family)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def _wait_until_healthy(
    server: Server, process: subprocess.Popen[bytes], family: set[psutil.Process]
) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not server.is_healthy():
        _add_descendants(family)
        if process.poll() is not None or time.monotonic() > deadline:
            lines = server.log.read_text(errors="replace").splitlines()
            # The last traceback is often only the front end's note that the engine died.
            causes = list(dict.fromkeys(line for line in lines if "Error: " in line)) or lines
            raise HwpluginError(
                "`vllm serve` did not start. Its log says:",
                "\n" + "\n".join(causes[-LOG_TAIL_LINES:]),
            )
        time.sleep(POLL_SECONDS)
