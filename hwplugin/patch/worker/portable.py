"""Stand-ins for what vLLM only has as CUDA or Triton code, where it offers no hook."""

from functools import partial

from hwplugin.hardware.catalogue import PORTABLE
from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import ABSENT, Patch, Phase, Registration

BACKENDS = PORTABLE
_portable_patch = partial(Patch, phase=Phase.WORKER, backends=BACKENDS)
_operator_patch = partial(
    _portable_patch, removable_when="vLLM lets a platform supply this operator."
)
_host_operator_patch = partial(_operator_patch, backends=frozenset({Backend.HOST}))

SAMPLER = _portable_patch(
    name="sampler",
    backends=frozenset({Backend.HOST}),
    target="vllm.v1.worker.gpu.model_runner:Sampler",
    replacement="hwplugin.portable.runner_kernels:PortableSampler",
    signature="(vllm_config, max_num_reqs, vocab_size, device, req_states, logprobs_mode, "
    "num_speculative_tokens, use_fp64_gumbel, enable_trace_replay, return_sampling_mask, "
    "custom_logits_processors)",
    reason="In torch, vLLM's sampler sorts the whole vocabulary and draws needless noise.",
    removable_when="a platform can name its sampler class.",
)
SOFTMAX_ROUTING = _host_operator_patch(
    name="moe-softmax-routing",
    target="vllm._custom_ops:topk_softmax",
    replacement="hwplugin.portable.moe:topk_softmax",
    signature="(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize, "
    "e_score_correction_bias, is_padding)",
    reason="Softmax routing without expert groups is a CUDA operator.",
)
SIGMOID_ROUTING = _host_operator_patch(
    name="moe-sigmoid-routing",
    target="vllm._custom_ops:topk_sigmoid",
    replacement="hwplugin.portable.moe:topk_sigmoid",
    signature="(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize, "
    "e_score_correction_bias, routed_scaling_factor, is_padding)",
    reason="Sigmoid routing without expert groups is a CUDA operator.",
)
EPLB_ROUTING = _host_operator_patch(
    name="eplb-routing",
    target="vllm.model_executor.layers.fused_moe.router.base_router:"
    "eplb_map_to_physical_and_record",
    replacement="hwplugin.portable.eplb:map_to_physical_and_record",
    signature="(topk_ids, expert_load_view, logical_to_physical_map, logical_replica_count, "
    "record_enabled, num_unpadded_tokens)",
    reason="Off CUDA it returns its input, so tokens would not follow an expert that moved.",
)
PATCHES = (
    _portable_patch(
        name="next-power-of-2",
        target="vllm.triton_utils.importing:TritonPlaceholder.next_power_of_2",
        replacement="hwplugin.portable.worker:placeholder_next_power_of_2",
        signature=ABSENT,
        reason="vLLM's launch wrappers call it, but its Triton placeholder lacks it.",
        removable_when="the placeholder has it.",
    ),
    _portable_patch(
        name="block-tables",
        target="vllm.v1.worker.gpu.model_runner:BlockTables",
        replacement="hwplugin.portable.runner_kernels:PortableBlockTables",
        signature="(block_sizes, max_num_reqs, max_num_batched_tokens, max_num_blocks_per_group, "
        "device, cp_size, cp_rank, cp_interleave, slot_mapping_enabled, dcp_sharded, "
        "sliding_window_reach)",
        reason="Its kernels take raw addresses, which torch cannot follow.",
        removable_when="the runner builds its block tables in a method of their own.",
    ),
    _portable_patch(
        name="cache-zeroing",
        target="vllm.v1.worker.gpu.model_runner:KVBlockZeroer",
        replacement="hwplugin.portable.runner_kernels:PortableKVBlockZeroer",
        signature="(device, attn_groups_iter, kernel_block_sizes, static_forward_context, "
        "num_blocks, runner_only_attn_layers)",
        reason="Its kernel takes raw addresses, which torch cannot follow.",
        removable_when="that kernel takes tensors.",
    ),
    _portable_patch(
        name="prompt-embeds",
        target="vllm.v1.worker.gpu.model_states.default:PromptEmbedsState",
        replacement="hwplugin.portable.runner_kernels:PortablePromptEmbedsState",
        signature="(max_num_reqs, hidden_size, dtype, device)",
        reason="Its kernel takes raw addresses, which torch cannot follow.",
        removable_when="that kernel takes tensors.",
    ),
    _portable_patch(
        name="linear-states",
        target="vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState",
        replacement="hwplugin.portable.linear.model_state:DeltaNetModelState",
        signature="(vllm_config, model, encoder_cache, device)",
        reason="It moves states with kernels that take raw addresses, which torch cannot follow.",
        removable_when="a platform can name its model state.",
    ),
    SAMPLER,
    _portable_patch(
        name="draft-verifier",
        target="vllm.v1.worker.gpu.model_runner:RejectionSampler",
        replacement="hwplugin.portable.runner_kernels.speculation.verifying:PortableRejectionSampler",
        signature="(sampler, spec_config, device, watermark_key)",
        reason="vLLM's verifies drafts in a chain of Triton kernels.",
        removable_when="a platform can name its rejection sampler.",
    ),
    _portable_patch(
        name="ngram-drafts",
        target="vllm.v1.worker.gpu.spec_decode.ngram.speculator:NgramGPUSpeculator",
        replacement="hwplugin.portable.runner_kernels.speculation.drafting:PortableNgramSpeculator",
        signature="(vllm_config, device, req_states)",
        reason="vLLM's refuses to start without Triton.",
        removable_when="it has a torch form.",
    ),
    _operator_patch(
        name="mla-cache-write",
        target="vllm._custom_ops:concat_and_cache_mla",
        replacement="hwplugin.portable.attn.mla_ops:concat_and_cache_mla",
        signature="(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale, skip_scale)",
        reason="MLA layers write their cache with a CUDA operator.",
    ),
    _operator_patch(
        name="mla-cache-gather",
        target="vllm._custom_ops:gather_and_maybe_dequant_cache",
        replacement="hwplugin.portable.attn.mla_ops:gather_and_maybe_dequant_cache",
        signature="(src_cache, dst, block_table, cu_seq_lens, token_to_seq, num_tokens, "
        "kv_cache_dtype, scale, seq_starts)",
        reason="MLA prefill reads earlier context with a CUDA operator.",
    ),
    _operator_patch(
        name="mla-shard-gather",
        target="vllm._custom_ops:cp_gather_cache",
        replacement="hwplugin.portable.attn.mla_ops:cp_gather_cache",
        signature="(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts)",
        reason="Under DCP, MLA prefill reads its shard of earlier context with a CUDA operator.",
    ),
    EPLB_ROUTING,
    SOFTMAX_ROUTING,
    SIGMOID_ROUTING,
)
LAYERS = (
    Registration(
        "QwenGatedDeltaNetAttention", "hwplugin.portable.linear.layer.TorchDeltaNet", BACKENDS
    ),
)
