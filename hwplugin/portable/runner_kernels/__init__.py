"""Torch forms of the Triton kernels in vLLM's model runner and sampler.

`KERNEL_OVERRIDES` is for vLLM's `register_kernels`. The classes do what that hook cannot, and each
replaces a name in a module under `vllm.v1.worker.gpu`. Importing this package patches nothing.

- `model_runner.BlockTables`, `model_runner.KVBlockZeroer` and
  `model_states.default.PromptEmbedsState`: their kernels take raw addresses.
- `model_runner.Sampler`: its top-k and top-p sort the whole vocabulary without Triton, and fail in
  Triton's interpreter; and only the host knows, without a sync, that a batch is all greedy.
"""

from collections.abc import Mapping
from types import MappingProxyType

from hwplugin.portable.runner_kernels import inputs, state
from hwplugin.portable.runner_kernels.block_tables import PortableBlockTables
from hwplugin.portable.runner_kernels.kv_zeroing import PortableKVBlockZeroer
from hwplugin.portable.runner_kernels.launch import TorchKernel
from hwplugin.portable.runner_kernels.prompt_embeds import PortablePromptEmbedsState
from hwplugin.portable.runner_kernels.sampling import (
    constraints,
    forcing,
    gumbel,
    logprobs,
    penalties,
    truncation,
)
from hwplugin.portable.runner_kernels.sampling.sampler import PortableSampler
from hwplugin.portable.runner_kernels.speculation import drafting, verifying

__all__ = [
    "KERNEL_OVERRIDES",
    "PortableBlockTables",
    "PortableKVBlockZeroer",
    "PortablePromptEmbedsState",
    "PortableSampler",
    "TorchKernel",
]

# vLLM names the kernel of a form `f` as `_f_kernel`.
_FORMS_BY_VLLM_MODULE = (
    ("buffer_utils", state.apply_write),
    ("cp_utils", inputs.dcp_local_seq_lens),
    ("input_batch", inputs.combine_sampled_and_draft_tokens),
    ("input_batch", inputs.expand_idx_mapping),
    ("input_batch", inputs.prepare_pos_seq_lens),
    ("input_batch", inputs.prepare_prefill_inputs),
    ("input_batch", state.get_num_sampled_and_rejected),
    ("input_batch", state.post_update),
    ("input_batch", state.post_update_num_computed_tokens),
    ("metrics.logits", logprobs.num_nans),
    ("mm.rope", inputs.prepare_rope_positions),
    ("sample.bad_words", constraints.bad_words),
    ("sample.gumbel", gumbel.gumbel_combine),
    ("sample.gumbel", gumbel.gumbel_sample),
    ("sample.gumbel", gumbel.temperature),
    ("sample.logit_bias", constraints.bias),
    ("sample.logprob", logprobs.fill_logprob_token_ids),
    ("sample.logprob", logprobs.ranks),
    ("sample.logprob", logprobs.topk_log_softmax),
    ("sample.min_p", truncation.min_p),
    ("sample.output", logprobs.compact_sampling_mask),
    ("sample.penalties", penalties.bincount),
    ("sample.penalties", penalties.penalties),
    ("sample.prompt_logprob", logprobs.prompt_logprobs_token_ids),
    ("sample.thinking_budget", forcing.thinking_budget),
    ("sample.thinking_budget", forcing.update_committed_marker_cache),
    ("sample.trace_replay", forcing.trace_replay),
    ("spec_decode.rejection_sampler", verifying.flatten_sampled),
    ("spec_decode.rejection_sampler", verifying.gather_draft_sampled),
    ("spec_decode.target_dependent_ar.speculator", drafting.prepare_decode_inputs),
    ("spec_decode.target_dependent_ar.speculator", drafting.prepare_prefill_inputs),
    ("spec_decode.target_dependent_ar.speculator", drafting.update_draft_inputs),
    ("structured_outputs", constraints.apply_grammar_bitmask),
)

KERNEL_OVERRIDES: Mapping[str, TorchKernel] = MappingProxyType(
    {
        f"vllm.v1.worker.gpu.{module}._{form.__name__}_kernel": TorchKernel(form)
        for module, form in _FORMS_BY_VLLM_MODULE
    }
)
