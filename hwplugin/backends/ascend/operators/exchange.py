"""Dispatch, which sends each token to its experts' ranks, and combine, which fetches the sum."""

from dataclasses import dataclass

import torch_npu
from torch import Tensor

from hwplugin.backends.ascend.operators.int8 import Quantised
from hwplugin.hardware.dispatch import Dispatch

_AS_THEY_ARE, _INT8_BY_TOKEN = 0, 2
_COUNTS = 1


@dataclass(frozen=True, kw_only=True)
class Route:
    """Between the ranks, for one step."""

    rules: Dispatch
    group_name: str  # of a communicator that nothing else uses
    rank: int
    ranks: int
    most_tokens: int | None  # of any rank, or None if all have as many
    is_real: Tensor | None  # only if all have as many. Padding comes last.

    def arguments(self, experts: int) -> dict[str, object]:
        return {
            "group_ep": self.group_name,
            "ep_world_size": self.ranks,
            "ep_rank_id": self.rank,
            "moe_expert_num": experts,
            "x_active_mask": self.is_real,
            "global_bs": (self.most_tokens or 0) * self.ranks,
            "comm_alg": self.rules.algorithm,
        }


@dataclass(frozen=True)
class Receipt:
    """All that combine needs besides the rows. Its tensors mean something only to that operator."""

    arguments: dict[str, object]
    is_real: Tensor | None

    def combine(self, rows: Tensor) -> Tensor:
        """Each token's weighted sum. The operator leaves a padding token's unwritten."""
        sums = torch_npu.npu_moe_distribute_combine_v2(rows, **self.arguments)
        return sums if self.is_real is None else sums.masked_fill_(~self.is_real[:, None], 0)


def dispatch(
    x: Tensor, chosen: Tensor, weights: Tensor, experts: int, route: Route, as_int8: bool
) -> tuple[Tensor | Quantised, Tensor, Receipt]:
    """The rows that arrive, by expert, and each expert's count. Later rows are unwritten."""
    shared = route.arguments(experts) | {"expert_ids": chosen}
    carried = weights if route.rules.carries_weights else None
    rows, scales, assist, counts, by_rank, _, row_weights = (
        torch_npu.npu_moe_distribute_dispatch_v2(
            x,
            expert_scales=carried,
            quant_mode=_INT8_BY_TOKEN if as_int8 else _AS_THEY_ARE,
            expert_token_nums_type=_COUNTS,
            **shared,
        )
    )
    back = {
        "assist_info_for_combine": assist,
        "ep_send_counts": by_rank,
        "expert_scales": weights,
        "expand_scales": None if carried is None else row_weights,
    }
    return (
        Quantised(rows, scales) if as_int8 else rows,
        counts,
        Receipt(shared | back, route.is_real),
    )
