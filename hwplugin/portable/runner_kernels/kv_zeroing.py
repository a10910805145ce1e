"""vLLM's zeroing of new KV blocks, on tensors: its kernel takes a table of raw addresses."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.utils import AttentionGroup, KVBlockZeroer


class PortableKVBlockZeroer(KVBlockZeroer):
    """vLLM zeroes blocks only where layers of different precisions, or Mamba, share a pool."""

    def __init__(
        self,
        device: torch.device,
        attn_groups_iter: Iterable[AttentionGroup],
        kernel_block_sizes: list[int],
        static_forward_context: dict[str, Any],
        num_blocks: int,
        runner_only_attn_layers: set[str] | None = None,
    ) -> None:
        self.device = device
        self._caches: list[Tensor] = []
        for group in attn_groups_iter:
            has_blocks = group.kv_cache_group_id < len(kernel_block_sizes)
            if not (has_blocks and isinstance(group.kv_cache_spec, AttentionSpec)):
                continue
            for name in set(group.layer_names).difference(runner_only_attn_layers or ()):
                cache = static_forward_context[name].kv_cache
                if not isinstance(cache, Tensor) or cache.device.type != device.type:
                    continue
                if group.kernel_block_stride:
                    cache = group.map_kv_cache_to_manager_blocks(cache, num_blocks)
                if cache.element_size() == 1:
                    # Few operators take float8.
                    cache = cache.view(torch.int8)
                # One block of the scheduler's may be several of the attention kernel's.
                self._caches.append(cache.unflatten(0, (num_blocks, -1)))

    def zero_block_ids(self, block_ids: list[int]) -> None:
        index = async_tensor_h2d(block_ids, device=self.device, dtype=torch.int64)
        for cache in self._caches:
            cache.index_fill_(0, index, 0)
