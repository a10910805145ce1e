"""The `vllm serve` flags with which a prefill engine and a decode engine share their cache.

Plans save these flags, so a later release must go on taking them.
"""

import json
from collections.abc import Mapping
from types import MappingProxyType

from hwplugin.hardware.catalogue import record_of
from hwplugin.topology.serving.roles import Role

CONNECTOR = "NixlConnector"
CONNECTOR_MODULE = "hwplugin.common.transfer.connector"  # the engine fills it in, and no plan
# In kv_connector_extra_config, this asks for our block format where it is not the only one.
FORMAT_KEY = "hwplugin_block_format"
BLOCK_FORMAT = 1
BLOCK_SIZE = 128  # both sides need the same, and every backend can take this one
_KV_ROLES = MappingProxyType({Role.PREFILL: "kv_producer", Role.DECODE: "kv_consumer"})


def uses_host_buffer(backend: str, peer_backend: str) -> bool:
    """Whether every rank, on both sides, holds a buffer in RAM as large as its own cache.

    The blocks then travel in our format. Otherwise vLLM's own connector reads device memory.
    """
    return any(record_of(one).transfers_through_host for one in (backend, peer_backend))


def transfer_arguments(role: Role, backend: str, peer_backend: str) -> list[str]:
    """They are the same for every layout: a block is sent head by head, so TP may differ."""
    record = record_of(backend)
    config: dict[str, object] = {"kv_connector": CONNECTOR, "kv_role": _KV_ROLES[role]}
    if uses_host_buffer(backend, peer_backend) and not record.transfers_through_host:
        config["kv_connector_extra_config"] = {FORMAT_KEY: BLOCK_FORMAT}
    arguments = ["--kv-transfer-config", json.dumps(config)]
    if record is not record_of(peer_backend):
        # The engine would choose these itself. Written out, they also reach the planner.
        if record.chip().limits.block_size != BLOCK_SIZE:
            arguments += ["--block-size", str(BLOCK_SIZE)]
        if record.has_cache_groups:
            arguments.append("--disable-hybrid-kv-cache-manager")
    return arguments


def takes_block_format(config: Mapping[str, object] | None, backend: str) -> bool:
    """Whether our connector serves this --kv-transfer-config: NIXL's plain, one-way pull."""
    if config is None or config.get("kv_connector") not in (CONNECTOR, "NixlPullConnector"):
        return False
    extra = config.get("kv_connector_extra_config", {})
    usual_format = BLOCK_FORMAT if record_of(backend).transfers_through_host else None
    return (
        isinstance(extra, Mapping)
        and extra.get(FORMAT_KEY, usual_format) == BLOCK_FORMAT
        and extra.get("transfer_mode", "pull") == "pull"
        and not extra.get("bidirectional_kv_xfer")
        and config.get("kv_connector_module_path") in (None, CONNECTOR_MODULE)
    )
