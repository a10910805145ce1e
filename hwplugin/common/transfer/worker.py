"""The connector's half in a worker. vLLM moves the buffers, and we fill and read them."""

import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlAgentMetadata, ReqMeta
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import get_available_memory
from vllm.utils.mem_utils import format_gib

from hwplugin import envs
from hwplugin.common.transfer import agent
from hwplugin.common.transfer.blocks import BufferedLayer
from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.topology.serving.transfer import BLOCK_FORMAT

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

logger = init_logger(f"vllm.{__name__}")

HEAD_BY_HEAD = "LBHNC"  # vLLM's name for the order of our blocks
PLAIN_TYPES = (torch.float16, torch.bfloat16, torch.float32)


class BlockWorker(NixlPullConnectorWorker):
    _DEFAULT_NUM_THREADS = 0  # each would open a port of its own

    def __init__(
        self, vllm_config: "VllmConfig", engine_id: str, kv_cache_config: "KVCacheConfig"
    ) -> None:
        settings = agent.ucx_settings()
        for name, text in settings.items():
            envs.env_variables[name].set(text)
        logger.info_once("hwplugin gives UCX %s.", " ".join(map("=".join, settings.items())))
        super().__init__(vllm_config, engine_id, kv_cache_config)
        option = self.kv_transfer_config.get_from_extra_config
        ucx = {"num_threads": option("num_threads", 0), **option("ucx_backend_params", {})}
        self.nixl_wrapper = agent.sleeping_agent(str(uuid.uuid4()), self.nixl_backends, ucx)
        # NIXL sees only the buffers, whatever the device and its own layout are.
        self.use_host_buffer = True
        self.kv_cache_layout = self.host_buffer_kv_cache_layout = HEAD_BY_HEAD
        self._has_packed_cache = False
        self.copy_blocks = self._copy
        self._layers: dict[str, BufferedLayer] = {}

    def _sync_block_size_with_kernel(self) -> None:
        """The buffers hold whole blocks, into however many pages a kernel cuts them."""
        self._logical_num_blocks = self.num_blocks

    def _compat_backend_name(self) -> str:
        """What the handshake compares. Each backend packs a quantised index in its own way."""
        is_plain = all(spec.dtype in PLAIN_TYPES for spec in self._layer_specs.values())
        packing = "" if is_plain else f"-{current_platform.hwplugin_backend}"
        return f"hwplugin-blocks-{BLOCK_FORMAT}{packing}"

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        # The others are aliases, of layers that share a cache.
        super().register_kv_caches({n: c for n, c in kv_caches.items() if n in self._layer_specs})

    def initialize_host_xfer_buffer(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._refuse_buffers_beyond_memory(sum(cache.nbytes for cache in kv_caches.values()))
        layers = self.vllm_config.compilation_config.static_forward_context
        for name, cache in kv_caches.items():
            if cache.nbytes != self.num_blocks * self._layer_specs[name].page_size_bytes:
                raise UnsupportedError(
                    f"The cache of {name} has padded pages, which hwplugin's block format lacks.",
                    "Serve this model without --kv-transfer-config.",
                )
            self._layers[name] = BufferedLayer(layers[name], cache, self.num_blocks)
        self.host_xfer_buffers = {name: layer.buffer for name, layer in self._layers.items()}

    def _refuse_buffers_beyond_memory(self, size: int) -> None:
        """They fill up slowly, so the kernel would kill a worker hours into its service."""
        parallel = self.vllm_config.parallel_config
        ranks = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
        ranks = 1 if parallel.use_ray else ranks  # Ray's may be on other machines
        if size * ranks > (free := get_available_memory()):
            raise BadInputError(
                f"KV transfer needs {format_gib(size)} GiB of RAM for each of {ranks} rank(s), "
                f"but {format_gib(free)} GiB is free.",
                "Make the cache smaller with --kv-cache-memory-bytes.",
            )

    def set_host_xfer_buffer_ops(self, copy_operation: object) -> None:
        """vLLM's copy takes every layer's memory to be in vLLM's own layout."""

    @torch.inference_mode()
    def _copy(
        self,
        source: Mapping[str, torch.Tensor],
        target: Mapping[str, torch.Tensor],
        source_ids: Sequence[int],
        target_ids: Sequence[int],
        direction: str,
    ) -> None:
        """A block has the same id in the cache and in the buffer."""
        if not (source and source_ids):
            return
        ids = torch.tensor(source_ids)
        ids_on_device = ids.to(next(iter(self.device_kv_caches.values())).device)
        copy = BufferedLayer.load if direction == "h2d" else BufferedLayer.save
        for name in source:
            copy(self._layers[name], ids, ids_on_device)

    def add_remote_agent(
        self, nixl_agent_meta: NixlAgentMetadata, *args: object, **kwargs: object
    ) -> str:
        if nixl_agent_meta.engine_id == self.engine_id:
            raise BadInputError("An engine cannot fetch its own blocks.", "Ask its peer.")
        if nixl_agent_meta.block_size != self.block_size:
            raise UnsupportedError(
                f"The prefill engine has blocks of {nixl_agent_meta.block_size} tokens, and this "
                f"one of {self.block_size}.",
                "Give both the same --block-size, or none.",
            )
        return super().add_remote_agent(nixl_agent_meta, *args, **kwargs)

    def _nixl_handshake(
        self,
        host: str,
        port: int,
        remote_tp_size: int,
        expected_engine_id: str,
        *args: object,
        **kwargs: object,
    ) -> tuple[dict[tuple[int, int], str], float]:
        try:
            return super()._nixl_handshake(
                host, port, remote_tp_size, expected_engine_id, *args, **kwargs
            )
        except Exception:
            # vLLM would keep one request's wrong TP size, and fail every later request by it.
            self.transfer_topo.unregister_remote_engine(expected_engine_id)
            self._remote_stages.pop(expected_engine_id, None)
            raise

    def _read_blocks_for_req(self, req_id: str, meta: ReqMeta) -> None:
        """Blocks that the peer lacks, or too few for the prompt, fail only this request."""
        try:
            [ids] = meta.remote.block_ids  # of the one cache group
            peers_blocks = self.dst_num_blocks.get(meta.remote.engine_id)
            if peers_blocks is not None and max(ids) >= peers_blocks:
                raise IndexError(f"The prefill engine has only {peers_blocks} blocks.")
            super()._read_blocks_for_req(req_id, meta)
        except (AssertionError, LookupError, ValueError) as error:
            self._log_failure("bad_kv_transfer_params", req_id, error=error, meta=meta)
            self._handle_failed_transfer(req_id, None, self._recv_failures)
