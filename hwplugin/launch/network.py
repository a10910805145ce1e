"""This node's place on the network: its address, its interface and its ports."""

import contextlib
import ipaddress
import itertools
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

from hwplugin import envs
from hwplugin.errors import BadInputError, CommunicationError

ANY_PORT = 9  # connecting a datagram socket picks a route, and sends nothing
KEEPALIVE_PROBES = 4
LOOPBACK = "127.0.0.1"
ANY_IPV4 = "0.0.0.0"
EVERY_INTERFACE = ("", ANY_IPV4, "::")
TRY_AGAIN_SECONDS = 1
MOST_SOCKET_NAME_BYTES = 107


def address_of(name: str) -> str:
    """Prefers IPv4, as vLLM does."""
    return str(min(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))[4][0])


def resolve(name: str) -> str:
    """A head's address, which other nodes must be able to reach."""
    try:
        address = address_of(name)
    except (OSError, ValueError):
        raise BadInputError(
            f"The head {name!r} does not resolve.", "Give its IP address, without a port."
        ) from None
    parsed = ipaddress.ip_address(address)
    # Debian maps the machine's own name to 127.0.1.1.
    if parsed.is_unspecified or (parsed.is_loopback and name not in (address, "localhost")):
        raise BadInputError(
            f"The head {name!r} means {address} here, which other nodes cannot reach.",
            "Give the head's IP address.",
        )
    return address


def await_address(
    name: str, port: int | None, seconds: float, report: Callable[[str], None]
) -> str | None:
    """The name's address, once it has one and answers on `port`. None after `seconds`.

    A scheduler may publish a head's name late, and for a while with its last address.
    """
    deadline = time.monotonic() + seconds
    for attempt in itertools.count():
        with contextlib.suppress(OSError):
            with contextlib.suppress(ValueError):  # no name at all, as `resolve` will say
                socket.getaddrinfo(name, None)
            address = resolve(name)
            if port is not None:
                socket.create_connection((address, port), TRY_AGAIN_SECONDS).close()
            return address
        if not attempt:
            report(f"waiting for {name!r}")
        if time.monotonic() > deadline:
            break
        time.sleep(TRY_AGAIN_SECONDS)
    return None


def reachable(host: str, own_address: str = "") -> str:
    """An address to connect to, for a server that listens on `host`."""
    if host not in EVERY_INTERFACE:
        return host
    return own_address or ("::1" if host == "::" else LOOPBACK)


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def url_of(host: str, port: int, scheme: str = "http") -> str:
    return f"{scheme}://{bracketed(host)}:{port}"


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def own_address(head: str) -> str:
    """The user's choice, or else the address from which this node reaches the head."""
    if chosen := envs.VLLM_HOST_IP.get():
        if is_loopback(chosen) and not is_loopback(head):
            raise BadInputError(
                f"VLLM_HOST_IP is {chosen}, which other nodes cannot reach.",
                "Unset it, or set it to this node's address.",
            )
        return chosen
    try:
        with socket.socket(family(head), socket.SOCK_DGRAM) as probe:
            probe.connect((head, ANY_PORT))
            return probe.getsockname()[0]
    except OSError as error:
        raise CommunicationError(
            f"This node has no route to the head {head}: {error.strerror}.", "Check --head."
        ) from None


def interface_of(address: str) -> str | None:
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return interface
    return None


def is_own(address: str) -> bool:
    return is_loopback(address) or interface_of(address) is not None


def refuse_busy_ports(host: str, ports: Iterable[int]) -> None:
    """vLLM would find out only after minutes of loading, or share the port without a word."""
    for port in ports:
        try:
            socket.create_server((host, port), family=family(host)).close()
        except OSError as error:
            raise CommunicationError(
                f"Cannot listen on port {port} of {host or 'this node'}: {error.strerror}.",
                "Stop what uses it, or make the plan with another --port.",
            ) from None


@contextlib.contextmanager
def reserved(host: str, port: int) -> Iterator[None]:
    """Keeps other launchers off a port on which vLLM will listen only once it has loaded.

    An abstract socket's name has the same scope as a port, and ends with this process.
    """
    address = "" if host in EVERY_INTERFACE else host
    prefix = f"hwplugin {port} "
    refusal = CommunicationError(
        f"Another `hwplugin launch` on this node has port {port}.",
        "Stop it, or make the plan with another --port.",
    )
    with socket.socket(socket.AF_UNIX) as reservation:
        try:
            reservation.bind(f"\0{prefix}{address}".encode()[:MOST_SOCKET_NAME_BYTES])
        except OSError:
            raise refusal from None
        # A port on every interface is also that port on each.
        rows = Path("/proc/self/net/unix").read_text(errors="replace").splitlines()
        addresses = {row.partition(f" @{prefix}")[2] for row in rows if f" @{prefix}" in row}
        if "" in addresses and len(addresses) > 1:
            raise refusal
        yield


def listens_on(pid: int, port: int) -> bool:
    """Whether this process does, or one that it started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return any(_listens(one, port) for one in (process, *process.children(recursive=True)))
    return False


def _listens(process: psutil.Process, port: int) -> bool:
    try:
        sockets = process.net_connections("tcp")
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:  # such as a container's runtime. The answer alone must do then
        return True
    return any(one.status == psutil.CONN_LISTEN and one.laddr.port == port for one in sockets)


def refuse_another_nodes_settings() -> None:
    """An image or a job often hands them down. The ranks would die of them minutes later."""
    interfaces = psutil.net_if_stats()
    for name in filter(None, envs.GLOO_SOCKET_IFNAME.get().split(",")):
        if name not in interfaces and name not in psutil.net_if_addrs():
            raise BadInputError(
                f"GLOO_SOCKET_IFNAME names {name!r}, and this node has no such interface.",
                f"Unset it, or choose from {', '.join(sorted(interfaces))}.",
            )
    if address := envs.VLLM_HOST_IP.get():
        try:
            socket.create_server((address, 0), family=family(address)).close()
        except (OSError, ValueError, TypeError):
            raise BadInputError(
                f"VLLM_HOST_IP is {address!r}, which is not an address of this node.",
                "Unset it, or set it to this node's address.",
            ) from None


def keep_alive(connection: socket.socket, seconds: int) -> None:
    """Has it close after this long a silence. The kernel answers, so a busy peer is never lost."""
    interval = max(1, seconds // (KEEPALIVE_PROBES + 1))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_PROBES)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.strip("[]")).is_loopback
    except ValueError:
        return address == "localhost"
