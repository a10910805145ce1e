"""vllm-router, held to VLLM_API_KEY on every route. Its arguments are vllm-router's own.

Its command has no key. The library can ask a URL whether a key is good, so this gives it one.
"""

import hmac
import importlib.util
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from hwplugin import envs
from hwplugin.errors import BadInputError, InstallationError
from hwplugin.launch import network
from hwplugin.launch.service import client
from hwplugin.launch.service.child import signal_when_orphaned

EXPOSING_FLAG = "--expose-router-without-key"
KEY_TRIAL_SECONDS = 1
_EVERY_HOST = "*,0.0.0.0/0,::/0"  # to the router, * means only the names


def refuse_without_router() -> None:
    if importlib.util.find_spec("vllm_router") is None:
        raise InstallationError(
            "The router is not installed.", "Install it with `pip install 'hwplugin[router]'`."
        )


def refuse_open_router(host: str, is_exposed_without_key: bool) -> None:
    if not client.fits_a_header(envs.VLLM_API_KEY.get()):
        raise BadInputError("The router cannot read this VLLM_API_KEY.", "Use printable ASCII.")
    if not (network.is_loopback(host) or envs.VLLM_API_KEY.get() or is_exposed_without_key):
        raise BadInputError(
            f"Without a key, anyone who reaches the router on {host} could use the model, and "
            "send other people's requests to a server of their own.",
            f"Set VLLM_API_KEY, stay on {network.LOOPBACK}, or give {EXPOSING_FLAG}.",
        )


def run_router(arguments: Sequence[str], is_exposed_without_key: bool) -> None:
    refuse_without_router()
    from vllm_router.launch_router import launch_router, parse_router_args

    options = parse_router_args(list(arguments))
    refuse_open_router(options.host, is_exposed_without_key)
    key = envs.VLLM_API_KEY.get()
    if key and options.mini_lb:
        raise BadInputError("--mini-lb cannot check a key.", "Leave it out.")
    # Between prefill and decode it sends this in place of the client's key.
    envs.OPENAI_API_KEY.set(key)
    # It would send prompts and keys through a proxy that is meant for downloads.
    envs.NO_PROXY.set(_EVERY_HOST)
    if key:
        own_url = network.url_of(network.reachable(options.host.strip("[]")), options.port)
        options.api_key_validation_urls = [_start_key_checker(own_url)]
    if options.log_level == "warning":  # its Rust half takes that for INFO, a line a request
        options.log_level = "warn"
    launch_router(options)


class _KeyCheck(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        given = self.headers.get("Authorization", "").encode("latin-1")
        is_right = hmac.compare_digest(given, f"Bearer {envs.VLLM_API_KEY.get()}".encode())
        self.send_response_only(HTTPStatus.OK if is_right else HTTPStatus.UNAUTHORIZED)
        self.end_headers()


class _KeyServer(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN  # a burst at a new router is a question for each request


def _start_key_checker(router_url: str) -> str:
    """In a process of its own, because the router never lets go of the interpreter's lock."""
    with _KeyServer((network.LOOPBACK, 0), _KeyCheck) as server:
        if os.fork() == 0:
            signal_when_orphaned(signal.SIGKILL)()
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            threading.Thread(target=_end_a_lock_out, args=(router_url,), daemon=True).start()
            server.serve_forever()
        return network.url_of(network.LOOPBACK, server.server_port)


def _end_a_lock_out(router_url: str) -> None:
    """The router takes a question that failed for a wrong key, and remembers that for ever."""
    while client.ask(f"{router_url}/liveness").status != HTTPStatus.UNAUTHORIZED:
        time.sleep(KEY_TRIAL_SECONDS)
    print("error: The router refuses the right key. Start it again.", file=sys.stderr, flush=True)
    os.kill(os.getppid(), signal.SIGKILL)


if __name__ == "__main__":
    run_router(sys.argv[1:], is_exposed_without_key=True)  # the launcher has judged the host
