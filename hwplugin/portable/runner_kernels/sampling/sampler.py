"""vLLM's sampler, sized by the request state that it keeps on the host but no kernel is given."""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState, apply_thinking_budget

from hwplugin.portable.runner_kernels import shortcuts
from hwplugin.portable.runner_kernels.sampling.truncation import apply_top_k_top_p


class _BoundedThinkingBudget(ThinkingBudgetState):
    """Scans for reasoning markers up to the batch's longest request, not the model's limit."""

    def apply(self, logits: Tensor, ctx: LogitsContext) -> None:
        if not (self.enabled and self.use_thinking_budget[ctx.idx_mapping_np].any()):
            return
        requests = self.req_states
        longest_prefill = requests.prefill_len.np[ctx.idx_mapping_np].max()
        longest = max(longest_prefill, ctx.seq_lens_upper_bound_np.max())
        apply_thinking_budget(
            logits,
            ctx.idx_mapping,
            ctx.expanded_idx_mapping,
            self.thinking_token_budget.gpu,
            requests.all_token_ids.gpu[:, :longest],
            requests.total_len.gpu,
            ctx.input_ids,
            ctx.expanded_local_pos,
            self.cached_last_start,
            self.cached_last_end,
            self.cached_scan_pos,
            self.reasoning_start_token_ids,
            self.natural_reasoning_end_token_ids,
            self.reasoning_end_token_ids,
        )


class PortableSampler(Sampler):
    """Draws no noise for an all-greedy batch, and sorts no more logits than top-k can keep."""

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.thinking_budget_state = _BoundedThinkingBudget(
            self.req_states, vllm_config.reasoning_config
        )

    def _sample_random(
        self,
        processed_logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        pos: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        has_topp_only_rows: bool,
        use_fused_sampler: bool,
    ) -> tuple[Tensor, Tensor]:
        states = self.sampling_states
        if not states.temperature.np[idx_mapping_np].any():
            return shortcuts.row_argmax(processed_logits), processed_logits

        if top_k is not None or top_p is not None:
            limits = states.top_k.np[idx_mapping_np]
            is_cut = (limits < states.vocab_size) | (states.top_p.np[idx_mapping_np] < 1)
            apply_top_k_top_p(processed_logits, top_k, top_p, int(limits[is_cut].max()))
        return self.draw(
            processed_logits, expanded_idx_mapping, idx_mapping_np, pos
        ), processed_logits

    def draw(self, logits: Tensor, rows: Tensor, requests: np.ndarray, positions: Tensor) -> Tensor:
        """A token from each row of final logits. `rows` and `requests` index the request state."""
        return super()._sample_random(
            logits,
            rows,
            requests,
            positions,
            top_k=None,
            top_p=None,
            has_topp_only_rows=False,
            use_fused_sampler=False,
        )[0]
