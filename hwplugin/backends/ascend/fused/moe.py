"""Expert layers on the fused routing, grouped matmul and unpermute operators."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.errors import UnsupportedError
from hwplugin.portable import moe


class FusedExperts:
    """Mixed in ahead of one of vLLM's expert methods, which still makes and loads the weights."""

    moe: Any
    is_monolithic = False  # vLLM's router picks the experts

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        moe.require_activation(self.moe)
        super().create_weights(layer, *args, **kwargs)  # type: ignore[misc]
        if (experts := layer.w13_weight.shape[0]) > contracts.MAX_LOCAL_EXPERTS:
            raise UnsupportedError(
                f"A device would hold {experts} experts of a layer, and the grouped matmul takes "
                f"{contracts.MAX_LOCAL_EXPERTS}.",
                "Spread them over more devices with -ep.",
            )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """The routed experts' sum. vLLM's runner adds the shared experts."""
        local_experts = layer.w13_weight.shape[0]
        experts = moe.local_expert_ids(layer, topk_ids)
        is_local = experts != moe.NO_EXPERT
        if layer.apply_router_weight_on_input:  # vLLM allows it for a single choice only
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)

        experts = torch.where(is_local, experts, local_experts).int()
        rows, places, counts = ops.sort_by_expert(x, experts, local_experts)
        rows = self._project(layer, "w13", rows, counts)
        rows = ops.swiglu(rows) if moe.is_plain_swiglu(self.moe) else moe.activate(self.moe, rows)
        rows = self._project(layer, "w2", rows, counts)

        # Each choice needs a row of its own, so the remote ones take the unwritten rows. Those may
        # hold NaN, which a weight of 0 would not hide.
        written, is_remote = counts.sum().int(), ~is_local.flatten()
        rows.masked_fill_(
            torch.arange(len(rows), dtype=torch.int32, device=x.device)[:, None] >= written, 0
        )
        places = torch.where(
            is_remote, is_remote.cumsum(0, dtype=torch.int32) + written - 1, places
        )
        return ops.sum_by_token(rows, places, torch.where(is_local, topk_weights, 0))

    def _project(self, layer: Any, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        weight = getattr(layer, f"{name}_weight")
        bias, scale = (getattr(layer, f"{name}_{part}", None) for part in ("bias", "weight_scale"))
        return ops.grouped_linear(rows, weight, bias, counts, scale)


class AscendMoEMethod(FusedExperts, UnquantizedFusedMoEMethod):
    pass
