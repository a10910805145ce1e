"""Turns a user's plain NixlConnector into ours, with all that the two sides must agree on."""

from typing import TYPE_CHECKING

from vllm.distributed.nixl_utils import is_nixl_available
from vllm.logger import init_logger

from hwplugin.errors import InstallationError
from hwplugin.hardware.records import Backend
from hwplugin.topology.serving import transfer

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(f"vllm.{__name__}")


def is_in_block_format(config: "VllmConfig") -> bool:
    """For a config that the platform has seen. Offloading would later replace the connector."""
    module = getattr(config.kv_transfer_config, "kv_connector_module_path", None)
    return module == transfer.CONNECTOR_MODULE and not config.cache_config.kv_offloading_size


def adopt_connector(config: "VllmConfig", backend: Backend) -> None:
    """Any other connector is left as it is, for the capability table to judge."""
    given = config.kv_transfer_config
    if given is None or not transfer.takes_block_format(vars(given), backend):
        return
    if not is_nixl_available():
        raise InstallationError(
            "KV transfer needs the nixl package, which is not installed.",
            "Run `pip install nixl`, or install hwplugin with its `transfer` extra.",
        )
    # The name stays vLLM's, since it has rules for DCP that go by that name.
    given.kv_connector = transfer.CONNECTOR
    given.kv_connector_module_path = transfer.CONNECTOR_MODULE
    given.kv_buffer_device = "cpu"
    config.scheduler_config.disable_hybrid_kv_cache_manager = True
    cache = config.cache_config
    if not cache.user_specified_block_size:
        cache.block_size = transfer.BLOCK_SIZE
        cache.user_specified_block_size = True  # or the attention backend would choose again
    logger.info_once(
        "hwplugin transfers the KV cache through a buffer in RAM, in block format %d, with blocks "
        "of %d tokens and one cache group. Its peer must do the same.",
        transfer.BLOCK_FORMAT,
        cache.block_size,
    )
