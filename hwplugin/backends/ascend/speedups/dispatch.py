"""Dispatch and combine, in place of gathering every engine's tokens."""

import torch
from torch import Tensor
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context

from hwplugin import envs
from hwplugin.backends.ascend import step
from hwplugin.backends.ascend.chip import chip_in_use
from hwplugin.backends.ascend.fused.dispatcher import Dispatcher, buffer_for, traffic_of
from hwplugin.backends.ascend.fused.moe_runner import AscendMoERunner
from hwplugin.backends.ascend.operators.fallback import is_faster
from hwplugin.backends.ascend.speedups import trial
from hwplugin.hardware.dispatch import Traffic

WHAT = "dispatch and combine"


def adopt(modules: list[Module], like: Tensor, config: VllmConfig) -> None:
    rules, buffer = chip_in_use().dispatch, buffer_for(config)
    if rules is None or buffer is None:
        return
    runners = [module for module in modules if isinstance(module, AscendMoERunner)]
    runners = [x for x in runners if is_faster(WHAT, _objection(x, config))]

    def set_dispatcher(dispatcher: Dispatcher | None) -> None:
        for runner in runners:
            runner.routed_experts.quant_method.dispatcher = dispatcher

    def gap_to_gathering() -> float | None:
        dispatcher = Dispatcher.create(rules, buffer.most_tokens)
        if not runners:
            return None
        tokens = min(trial.TOKENS, buffer.most_tokens)
        expected = _routed_sum(runners[0], like, tokens, config)
        set_dispatcher(dispatcher)
        return trial.gap([_routed_sum(runners[0], like, tokens, config)], [expected])

    what = f"{WHAT} for up to {buffer.most_tokens} tokens a rank (HCCL_BUFFSIZE={buffer.mib})"
    if not trial.passes(envs.ASCEND_DISPATCH, what, gap_to_gathering):
        set_dispatcher(None)


def _objection(runner: AscendMoERunner, config: VllmConfig) -> str | None:
    moe = runner.moe_config
    if moe.sp_size != config.parallel_config.tensor_parallel_size:
        return "its tensor-parallel ranks do not share out their tokens"
    own = Traffic(
        ranks=moe.ep_size,
        experts=moe.num_experts,
        choices=moe.experts_per_token,
        hidden=moe.hidden_dim,
    )
    return None if own == traffic_of(config) else "its sizes differ from those in the config"


def _routed_sum(runner: AscendMoERunner, like: Tensor, tokens: int, config: VllmConfig) -> Tensor:
    """Each rank has other values, so that a token that returns to the wrong one shows."""
    moe = runner.moe_config
    x, logits = (
        trial.normal(like, tokens, width).roll(moe.ep_rank, 1)
        for width in (moe.hidden_dim, moe.num_logical_experts)
    )
    engine_tokens = tokens * moe.sp_size
    with set_forward_context(
        None,
        config,
        num_tokens=engine_tokens,
        num_tokens_across_dp=torch.full((moe.dp_size,), engine_tokens, dtype=torch.int32),
        is_padding=x.new_zeros(engine_tokens, dtype=torch.bool),
    ):
        step.take_padding()
        sums = runner._forward_impl(x, logits, x if runner.shared_experts else None)
    return sums if isinstance(sums, Tensor) else sums[1]
