"""vLLM's sampler, with the last stage chosen from the sampling state that it keeps on the host."""

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu.sample.sampler import Sampler

from hwplugin.portable.runner_kernels import shortcuts
from hwplugin.portable.runner_kernels.truncation import apply_top_k_top_p


class PortableSampler(Sampler):
    """Draws no noise for an all-greedy batch, and sorts no more logits than top-k can keep."""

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
        return super()._sample_random(
            processed_logits,
            expanded_idx_mapping,
            idx_mapping_np,
            pos,
            top_k=None,
            top_p=None,
            has_topp_only_rows=False,
            use_fused_sampler=False,
        )
