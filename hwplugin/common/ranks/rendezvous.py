"""Keeps torch's rendezvous store, which has no authentication, off the other interfaces."""

import ipaddress
import socket
from typing import Any

from torch import distributed
from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")


def listen(host: str, port: int) -> socket.socket | None:
    """A socket on `host` alone, or None, with a warning, if other nodes could not reach that."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except socket.gaierror as error:
        problem = f"{host} does not resolve ({error})"
    else:
        # Debian maps the machine's own name to 127.0.1.1, where other nodes see its real address.
        if ipaddress.ip_address(address[0]).is_loopback and host not in (address[0], "localhost"):
            problem = f"{host} means {address[0]} on this machine"
        elif not _is_local(family, address):
            problem = f"{host} is not an address of this machine"
        else:
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    logger.warning_once(
        "The rendezvous store listens on every interface, because %s. To confine it, give the "
        "head node's own IP address as the master address.",
        problem,
    )
    return None


def _is_local(family: socket.AddressFamily, address: tuple[Any, ...]) -> bool:
    with socket.socket(family) as probe:
        try:
            probe.bind((address[0], 0, *address[2:]))
        except OSError:
            return False
    return True


def bound_store(*args: Any, **kwargs: Any) -> distributed.TCPStore:
    """Takes the place of `TCPStore`, whose server listens on every interface."""
    options = dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False))
    options |= kwargs
    if options.get("is_master") and options.get("master_listen_fd") is None:
        try:
            listener = listen(options["host_name"], options["port"])
        # Either the port has a store in this process, which torch shares, or torch has the error.
        except OSError:
            listener = None
        if listener is not None:
            options["port"] = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
    leading = [options.pop(name) for name in list(options)[: min(len(args), 4)]]
    return distributed.TCPStore(*leading, *args[4:], **options)
