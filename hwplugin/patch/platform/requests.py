"""Requests that vLLM's scheduler would answer wrongly, on every backend."""

from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import Patch, Phase

DEAD_ENDS = Patch(
    name="dead-ends",
    target="vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
    replacement="hwplugin.common.checks.dead_ends:update_from_output",
    phase=Phase.PLATFORM,
    backends=frozenset(Backend),
    signature="(self, scheduler_output, model_runner_output)",
    reason="A request whose options forbid every token would get a forbidden one, or HTTP 500.",
    removable_when="vLLM ends such a request with a client error.",
)
