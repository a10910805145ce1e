"""vLLM's runner of an expert layer, with fewer operators, and with dispatch where it applies."""

import functools
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner, RoutedScaleMode
from vllm.model_executor.layers.fused_moe.runner.shared_experts import (
    SharedExperts,
    SharedExpertsOrder,
)

from hwplugin import envs
from hwplugin.backends.ascend import step

npu = torch_npu.npu


class AscendMoERunner(MoERunner):
    routed_scaling_factor: float

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # In float16, DeepSeek scales everything else down instead, against overflow.
        scales_the_rest = (
            self.routed_scale_mode is RoutedScaleMode.OUTPUT_FP16_GUARD
            and self.moe_config.in_dtype == torch.float16
        )
        if self._routes_by_groups() and not scales_the_rest:
            self.router.routed_scaling_factor *= self.routed_scaling_factor  # the operator's job
            self.routed_scaling_factor = 1.0

    def _routes_by_groups(self) -> bool:
        """With groups that it cannot use, vLLM's router may ignore its factor."""
        if type(self.router) is not GroupedTopKRouter:
            return False
        experts, groups = self.moe_config.num_logical_experts, self.router.num_expert_group
        return experts > groups and experts % groups == 0

    @property
    def do_naive_dispatch_combine(self) -> bool:
        return super().do_naive_dispatch_combine and not self.routed_experts.quant_method.route()

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        step.take_padding()
        return super().forward(*args, **kwargs)


@functools.cache
def _second_stream() -> torch_npu.npu.Stream:
    return npu.Stream()


class AscendSharedExperts(SharedExperts):
    """In a graph, they may run while the routed tokens travel. Eagerly, the CPU is the limit."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._may_overlap = envs.ASCEND_SHARED_STREAM.get()

    def _determine_shared_experts_order(self, hidden_states: Tensor) -> SharedExpertsOrder:
        if self._may_overlap and step.is_captured() and not self._disable_shared_experts_overlap:
            return SharedExpertsOrder.MULTI_STREAM_OVERLAPPED
        return SharedExpertsOrder.NO_OVERLAP

    def forward(self, shared_experts_input: Tensor, order: SharedExpertsOrder) -> None:
        if order is self._determine_shared_experts_order(shared_experts_input):
            self._output = [None, None]  # a pass that failed its start-up check leaves one behind
        super().forward(shared_experts_input, order)

    def maybe_forward_async(self, shared_experts_input: Tensor) -> bool:
        order = self._determine_shared_experts_order(shared_experts_input)
        if order is SharedExpertsOrder.NO_OVERLAP:
            return False
        _second_stream().wait_stream(npu.current_stream())
        with npu.stream(_second_stream()):
            self(shared_experts_input, order)
        return True

    def wait(self) -> None:
        npu.current_stream().wait_stream(_second_stream())
