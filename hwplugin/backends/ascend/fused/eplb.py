"""EPLB's routing step, in the int32 arithmetic that an NPU's vector cores have."""

import torch
from torch import Tensor

from hwplugin.backends.ascend import step


def map_to_physical_and_record(
    topk_ids: Tensor,
    expert_load_view: Tensor,
    logical_to_physical_map: Tensor,
    logical_replica_count: Tensor,
    record_enabled: Tensor,
    num_unpadded_tokens: Tensor | None = None,
) -> Tensor:
    """Successive tokens take turns at an expert's copies. No id is -1 here."""

    def places_and_counts() -> tuple[Tensor, Tensor]:
        places = torch.arange(len(topk_ids), dtype=torch.int32, device=topk_ids.device)[:, None]
        is_counted = record_enabled != 0
        if num_unpadded_tokens is not None:
            is_counted = is_counted & (places < num_unpadded_tokens)
        return places, is_counted.expand_as(topk_ids).to(expert_load_view.dtype).flatten()

    places, counts = step.once_a_step(("eplb", topk_ids.shape), places_and_counts)
    logical = topk_ids.int()
    copy = places % logical_replica_count[logical].int()
    physical = logical_to_physical_map[logical, copy].int()
    expert_load_view.index_add_(0, physical.flatten(), counts)
    return physical
