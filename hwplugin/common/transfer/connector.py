"""The connector that vLLM loads in place of its own of the same name. Requests are the same."""

from typing import TYPE_CHECKING

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import (
    NixlBaseConnector,
    NixlPullConnector,
)

from hwplugin.common.transfer.scheduler import BlockScheduler
from hwplugin.common.transfer.worker import BlockWorker

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig


class NixlConnector(NixlPullConnector):
    def __init__(
        self, vllm_config: "VllmConfig", role: KVConnectorRole, kv_cache_config: "KVCacheConfig"
    ) -> None:
        # The class in between does nothing but build vLLM's own two halves.
        NixlBaseConnector.__init__(self, vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self.connector_scheduler = BlockScheduler(vllm_config, self.engine_id, kv_cache_config)
        else:
            self.connector_worker = BlockWorker(vllm_config, self.engine_id, kv_cache_config)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: "VllmConfig") -> None:
        """Any will do, since the blocks are copied."""

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: "KVTransferConfig") -> bool:
        return False
