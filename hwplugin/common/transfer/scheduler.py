"""The connector's half in the engine core: which blocks to save, and which requests to trust."""

import socket
from collections import defaultdict
from typing import TYPE_CHECKING

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler import (
    NixlPullConnectorScheduler,
)
from vllm.logger import init_logger

from hwplugin.common.transfer.params import objection
from hwplugin.errors import CommunicationError
from hwplugin.launch.network import family

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

logger = init_logger(f"vllm.{__name__}")


class BlockScheduler(NixlPullConnectorScheduler):
    def __init__(
        self, vllm_config: "VllmConfig", engine_id: str, kv_cache_config: "KVCacheConfig"
    ) -> None:
        super().__init__(vllm_config, engine_id, kv_cache_config)
        self.use_host_buffer = True  # on a CPU too
        # A question about a rank that we lack would end the listener's thread for good.
        self._handshake_data: dict[tuple[int, int], bytes] = defaultdict(bytes)
        _refuse_busy_port(self.side_channel_host, self.side_channel_port)

    def on_new_request(self, request: "Request") -> None:
        """vLLM also sends the parameters of a request that the front end has refused."""
        params = request.kv_transfer_params
        if cause := objection(params):
            logger.warning("%s Request %s has no transfer.", cause, request.request_id)
            request.kv_transfer_params = None
        elif params:
            # Only sleep mode changes it. A higher one would drop the peer under running reads.
            params.pop("remote_registration_generation", None)
        super().on_new_request(request)

    def _build_save_meta(
        self, meta: NixlConnectorMetadata, scheduler_output: "SchedulerOutput"
    ) -> None:
        """All of a prompt's blocks, in the step that ends it.

        vLLM saves a block in the step that allocates it, and a later chunk may fill the rest.
        """
        for request_id, tokens in scheduler_output.num_scheduled_tokens.items():
            request = self._reqs_need_save.get(request_id)
            if request and request.num_computed_tokens + tokens >= request.num_prompt_tokens:
                del self._reqs_need_save[request_id]
                blocks = self._kv_cache_manager.get_block_ids(request_id)
                meta.add_new_req_to_save(request_id, self.get_exchange_clipped_blocks(blocks), {})


def _refuse_busy_port(host: str, port: int) -> None:
    """vLLM would wait for its listener for ever."""
    try:
        socket.create_server((host, port), family=family(host)).close()
    except (OSError, OverflowError) as error:
        raise CommunicationError(
            f"NIXL's side channel cannot listen on port {port} of {host}: {error}.",
            "Give each engine its own VLLM_NIXL_SIDE_CHANNEL_PORT, and set "
            "VLLM_NIXL_SIDE_CHANNEL_HOST to this node's address.",
        ) from None
