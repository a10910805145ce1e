"""Decides for each step whether tokens are dispatched to their experts, alike on all ranks."""

from dataclasses import dataclass

import torch
from torch.nn import functional
from vllm.config import VllmConfig
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context
from vllm.utils.math_utils import cdiv

from hwplugin.backends.ascend import step
from hwplugin.backends.ascend.chip import chip_in_use
from hwplugin.backends.ascend.operators.exchange import Route
from hwplugin.hardware.dispatch import Buffer, Dispatch, Traffic


def traffic_of(config: VllmConfig) -> Traffic:
    parallel, model = config.parallel_config, config.model_config
    copies = parallel.eplb_config.num_redundant_experts if parallel.enable_eplb else 0
    return Traffic(
        ranks=parallel.data_parallel_size * parallel.tensor_parallel_size,
        experts=model.get_num_experts() + copies,
        choices=model.model_arch_config.num_experts_per_token,
        hidden=model.get_hidden_size(),
    )


def buffer_for(config: VllmConfig) -> Buffer | None:
    """None where no step is dispatched. Without data parallelism, every rank has all the tokens."""
    parallel, rules = config.parallel_config, chip_in_use().dispatch
    if rules is None or not parallel.enable_expert_parallel or parallel.data_parallel_size == 1:
        return None
    tokens = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
    return rules.buffer_for(traffic_of(config), cdiv(tokens, parallel.tensor_parallel_size))


@dataclass(frozen=True)
class Dispatcher:
    rules: Dispatch
    most_tokens: int
    group: torch.distributed.ProcessGroup
    group_name: str

    @classmethod
    def create(cls, rules: Dispatch, most_tokens: int) -> "Dispatcher":
        """Every rank must call this."""
        experts = get_ep_group()
        group = experts.make_sibling_device_group("dispatch")
        name = group._get_backend(experts.device).get_hccl_comm_name(experts.rank_in_group)
        return cls(rules, most_tokens, group, name)

    def route(self, sharers: int) -> Route | None:
        """`sharers` are the ranks of one engine, which each take an equal part of its tokens."""
        return step.once_a_step("route", lambda: self._route(sharers))

    def _route(self, sharers: int) -> Route | None:
        by_engine = get_forward_context().dp_metadata.num_tokens_across_dp_cpu.tolist()
        shares = {cdiv(tokens, sharers) for tokens in by_engine}
        largest, is_even = max(shares), len(shares) == 1
        if largest > self.most_tokens:
            return None
        experts = get_ep_group()
        is_real = None
        # Only a graph has enough padding to be worth a mask.
        if is_even and step.is_captured() and (is_padding := step.take_padding()) is not None:
            is_real = functional.pad(~is_padding, (0, largest * sharers - len(is_padding)))
            is_real = is_real.view(sharers, largest)[experts.rank_in_group % sharers]
        return Route(
            rules=self.rules,
            group_name=self.group_name,
            rank=experts.rank_in_group,
            ranks=experts.world_size,
            most_tokens=None if is_even else largest,
            is_real=is_real,
        )
