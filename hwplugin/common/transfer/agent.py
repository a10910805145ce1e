"""NIXL's agent, set up to listen on one interface and to sleep while it has nothing to do."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hwplugin import envs
from hwplugin.errors import BadInputError
from hwplugin.launch.network import address_of, interface_of, own_address

if TYPE_CHECKING:
    from nixl._api import nixl_agent

UCX = "UCX"
# The longest sleep of the progress thread. Traffic wakes it at once.
SLEEP_MICROSECONDS = 100_000
RDMA_DEVICES = Path("/sys/class/infiniband")
# Shared memory cannot report a dead peer, and reading a peer's memory may be forbidden.
NOT_SHARED_MEMORY = "^sm"


def ucx_settings(rdma_devices: Path = RDMA_DEVICES) -> dict[str, str]:
    """Left alone, UCX would open a TCP port on every interface. The user's own values win."""
    devices = envs.UCX_NET_DEVICES.get()
    if not devices:
        ports = sorted(rdma_devices.glob("*/ports/*"))
        names = [f"{port.parents[1].name}:{port.name}" for port in ports]
        devices = ",".join([_own_interface(), *names])
    transports = envs.UCX_TLS.get() or NOT_SHARED_MEMORY
    return {envs.UCX_NET_DEVICES.name: devices, envs.UCX_TLS.name: transports}


def _own_interface() -> str:
    """On a replica's further nodes, the side channel's address is the head's."""
    name = envs.VLLM_NIXL_SIDE_CHANNEL_HOST.get() or envs.VLLM_HOST_IP.get() or "localhost"
    try:
        address = address_of(name)
        interface = interface_of(address) or interface_of(own_address(address))
    except (OSError, ValueError):
        interface = None
    if interface is None:
        raise BadInputError(
            f"No network interface of this node leads to {name!r}, the address for KV transfer.",
            "Set VLLM_NIXL_SIDE_CHANNEL_HOST to this node's address, or set UCX_NET_DEVICES.",
        )
    return interface


def sleeping_agent(name: str, backends: Sequence[str], ucx: Mapping[str, object]) -> "nixl_agent":
    """NIXL's Python class fixes the sleep at zero, so that an idle engine would take a core."""
    from nixl import _api, _bindings

    agent = _api.nixl_agent(name, _api.nixl_agent_config(enable_prog_thread=False, backends=[]))
    config = _bindings.nixlAgentConfig()
    config.useProgThread = True
    config.pthrDelay = SLEEP_MICROSECONDS
    # These two are as vLLM has them.
    config.syncMode = _api.nixl_thread_sync_t.NIXL_THREAD_SYNC_RW.value
    config.captureTelemetry = True
    agent.agent = _bindings.nixlAgent(name, config)
    for backend in backends:
        options = ucx if backend == UCX else {}
        agent.create_backend(backend, {key: str(value) for key, value in options.items()})
    return agent
