"""Expert layers: tokens are sorted or dispatched, multiplied by expert, and summed again."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from hwplugin.backends.ascend import step
from hwplugin.backends.ascend.fused.dispatcher import Dispatcher
from hwplugin.backends.ascend.operators import contracts, exchange, ops
from hwplugin.backends.ascend.operators.int8 import Quantised
from hwplugin.errors import UnsupportedError
from hwplugin.hardware.ascend import EXPERT_SLICE_TOKENS
from hwplugin.portable import moe

Rows = Tensor | Quantised


class Products:
    """How a layer's local experts work on rows. A faster path or another chip has a subclass."""

    takes_int8 = False

    def __init__(self, layer: RoutedExperts) -> None:
        self.layer = layer

    @functools.cached_property
    def own_experts(self) -> range:
        """It reads the device, so its first use is in a warm-up."""
        layer = self.layer
        if layer.expert_map is None:
            return range(len(layer.w13_weight))
        own = [expert for expert, place in enumerate(layer.expert_map.tolist()) if place >= 0]
        if own[-1] - own[0] >= len(own):
            raise UnsupportedError(
                "On Ascend, a rank's experts must be neighbours.",
                "Remove --expert-placement-strategy.",
            )
        return range(own[0], own[-1] + 1)

    def weighted_sum(
        self, x: Tensor, chosen: Tensor, weights: Tensor, is_padding: Tensor | None = None
    ) -> Tensor:
        """Of those of each token's experts that are here."""
        experts = self.layer.global_num_experts
        if is_padding is not None:
            chosen = chosen.masked_fill(is_padding[:, None], experts)
        # Each name is bound anew, so that no more than two sets of rows are alive.
        rows, places, counts = self.sort(x, chosen)
        rows = self.up(rows, counts)
        rows = self.down(rows, counts)
        if is_padding is not None or len(self.own_experts) < experts:
            return ops.sum_own(rows, places, weights)
        return ops.sum_by_token(rows, places, weights)

    def dispatched_sum(
        self, x: Tensor, chosen: Tensor, weights: Tensor, route: exchange.Route
    ) -> Tensor:
        """Of all of each token's experts, on whichever rank."""
        experts = self.layer.global_num_experts
        rows, counts, receipt = exchange.dispatch(
            x, chosen, weights.float(), experts, route, self.takes_int8
        )
        rows = self.up(rows, counts)
        return receipt.combine(self.down(rows, counts))

    def sort(self, x: Tensor, chosen: Tensor) -> tuple[Rows, Tensor, Tensor]:
        experts = self.layer.global_num_experts
        return ops.sort_own(x, chosen, self.own_experts, experts, self.takes_int8)

    def up(self, rows: Rows, counts: Tensor) -> Rows:
        """The first product and the activation."""
        rows = self.project("w13", rows, counts)
        config = self.layer.moe_config
        return ops.swiglu(rows) if moe.is_plain_swiglu(config) else moe.activate(config, rows)

    def down(self, rows: Rows, counts: Tensor) -> Tensor:
        return self.project("w2", rows, counts)

    def project(self, name: str, rows: Rows, counts: Tensor) -> Tensor:
        assert isinstance(rows, Tensor)
        weight = getattr(self.layer, f"{name}_weight")
        bias, scale, offset = (
            getattr(self.layer, f"{name}_{part}", None)
            for part in ("bias", "weight_scale", "weight_offset")
        )
        if scale is not None and offset is not None:
            return ops.weight_only_grouped_linear(rows, weight, scale, offset, counts)
        return ops.grouped_linear(rows, weight, bias, counts, scale)


class FusedExperts:
    """Mixed in ahead of one of vLLM's expert methods, which still makes and loads the weights."""

    moe: Any
    products: Products
    dispatcher: Dispatcher | None = None
    is_monolithic = False  # vLLM's router picks the experts
    supports_eplb = True

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        moe.require_activation(self.moe)
        super().create_weights(layer, *args, **kwargs)  # type: ignore[misc]
        if (experts := layer.w13_weight.shape[0]) > contracts.MAX_LOCAL_EXPERTS:
            raise UnsupportedError(
                f"A device would hold {experts} experts of a layer, and the grouped matmul takes "
                f"{contracts.MAX_LOCAL_EXPERTS}.",
                "Spread them over more devices with -ep.",
            )
        self.products = Products(layer)

    def route(self) -> exchange.Route | None:
        """None if this step's tokens are gathered, or are all here to begin with."""
        return self.dispatcher.route(self.moe.sp_size) if self.dispatcher else None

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
        chosen, weights = topk_ids.int(), topk_weights
        if layer.apply_router_weight_on_input:  # vLLM allows it for a single choice only
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        if route := self.route():
            return self.products.dispatched_sum(x, chosen, weights, route)
        if len(x) <= EXPERT_SLICE_TOKENS:
            # A graph's padding would make experts read their weights for nothing.
            is_own_step = step.is_captured() and self.moe.dp_size == 1
            is_padding = step.take_padding() if is_own_step else None
            return self.products.weighted_sum(x, chosen, weights, is_padding)

        # Sorting makes a row for every choice of every engine's tokens, wherever its expert is.
        sums = torch.empty_like(x)
        slices = (part.split(EXPERT_SLICE_TOKENS) for part in (sums, x, chosen, weights))
        for target, *inputs in zip(*slices, strict=True):
            target.copy_(self.products.weighted_sum(*inputs))
        return sums


class AscendMoEMethod(FusedExperts, UnquantizedFusedMoEMethod):
    pass
