"""The torch form of EPLB's routing step, which vLLM skips on devices other than its own."""

import torch
from torch import Tensor

from hwplugin.portable.moe import NO_EXPERT

# vLLM's hash of a token's place in the batch, which spreads tokens over an expert's replicas.
_HASH_MULTIPLIER = 2654435769
_HASH_MASK = 2**32 - 1


def map_to_physical_and_record(
    topk_ids: Tensor,
    expert_load_view: Tensor,
    logical_to_physical_map: Tensor,
    logical_replica_count: Tensor,
    record_enabled: Tensor,
    num_unpadded_tokens: Tensor | None = None,
) -> Tensor:
    tokens = torch.arange(topk_ids.shape[0], device=topk_ids.device)[:, None]
    is_routed = (topk_ids >= 0) & (topk_ids < logical_replica_count.shape[0])
    logical = torch.where(is_routed, topk_ids, 0).long()
    replica = (tokens * _HASH_MULTIPLIER & _HASH_MASK) % logical_replica_count[logical]
    physical = torch.where(is_routed, logical_to_physical_map[logical, replica], NO_EXPERT)

    counts = (physical >= 0) & (record_enabled != 0)
    if num_unpadded_tokens is not None:
        counts &= tokens < num_unpadded_tokens
    expert_load_view.index_add_(
        0, physical.clamp(min=0).flatten(), counts.flatten().to(expert_load_view.dtype)
    )
    return physical.to(topk_ids.dtype)
