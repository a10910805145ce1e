"""Requests that vLLM's model runner would answer wrongly, on every backend."""

from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import Patch, Phase

PATCHES = (
    Patch(
        name="padded-prompts",
        target="vllm.v1.worker.gpu.model_runner:PromptLogprobsWorker",
        replacement="hwplugin.common.checks.padded_prompts:UnpaddedPromptLogprobs",
        phase=Phase.WORKER,
        backends=frozenset(Backend),
        signature="(max_num_reqs, device, logprobs_mode)",
        reason="With speculation, a prompt's log-probabilities would include empty draft slots.",
        removable_when="vLLM stops them at the prompt's end.",
    ),
)
