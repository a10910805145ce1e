"""What Ascend puts into vLLM, where its runner and layers name CUDA and an NPU has its own way."""

from functools import partial

from hwplugin.hardware.ascend import ATTENTION_OF_310P
from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import Installs, Patch, Phase, Registration
from hwplugin.patch.worker.portable import EPLB_ROUTING, SAMPLER, SIGMOID_ROUTING, SOFTMAX_ROUTING

_OURS = "hwplugin.backends.ascend"
_ASCEND = frozenset({Backend.ASCEND})
_ascend_patch = partial(Patch, phase=Phase.WORKER, backends=_ASCEND)
_stream_patch = partial(
    _ascend_patch, removable_when="vLLM's runner asks the platform for its streams and graphs."
)
_operator_patch = partial(
    _ascend_patch, removable_when="vLLM lets a platform supply this operator."
)

PATCHES = (
    _stream_patch(
        name="npu-stream",
        target="torch.cuda:Stream",
        replacement="torch_npu.npu:Stream",
        signature="(device, priority, kwargs)",
        reason="Structured output and pipeline parallelism each create one.",
    ),
    _stream_patch(
        name="npu-current-stream",
        target="torch.cuda:current_stream",
        replacement="torch_npu.npu:current_stream",
        signature="(device)",
        reason="The runner asks it for the main stream.",
    ),
    _stream_patch(
        name="npu-stream-context",
        target="torch.cuda:stream",
        replacement="torch_npu.npu:stream",
        signature="(stream)",
        reason="Structured output and pipeline parallelism copy inside this context.",
    ),
    _stream_patch(
        name="npu-graph",
        target="torch.cuda:CUDAGraph",
        replacement=f"{_OURS}.graphs:DecodeGraph",
        signature="(keep_graph)",
        reason="An ACL graph needs its attention lengths renewed before each replay.",
    ),
    _stream_patch(
        name="npu-graph-capture",
        target="torch.cuda:graph",
        replacement=f"{_OURS}.graphs:capture",
        signature="(cuda_graph, pool, stream, capture_error_mode, enable_annotations, "
        "check_input_liveness)",
        reason="The runner captures each decode size inside this context.",
    ),
    _stream_patch(
        name="npu-capture-stream",
        target="vllm.v1.worker.gpu.cudagraph_utils:graph_capture",
        replacement=f"{_OURS}.graphs:capture_stream",
        signature="(device, stream)",
        reason="vLLM's asserts that the communicator is CUDA's or XPU's.",
    ),
    _ascend_patch(
        name="no-host-views",
        target="vllm.v1.worker.gpu.buffer_utils:is_uva_available",
        replacement=f"{_OURS}.model_runner:can_read_host_memory",
        signature="()",
        reason="vLLM takes pinned memory to be readable in place, and an NPU needs a copy.",
        removable_when="a platform can say so.",
    ),
    _ascend_patch(
        name="no-triton-warm-up",
        target="vllm.model_executor.warmup.kernel_warmup:qwen_triton_warmup",
        replacement=f"{_OURS}.model_runner:skip_triton_warm_up",
        signature="(runner, model_config)",
        reason="It launches the Triton kernels of Gated DeltaNet, which our layer does not use.",
        removable_when="it obeys enable_jit_warmup.",
    ),
    _operator_patch(
        name="npu-grouped-routing",
        target="vllm.model_executor.layers.fused_moe.router.grouped_topk_router:grouped_topk",
        replacement=f"{_OURS}.fused.gating:grouped_topk",
        signature="(hidden_states, gating_output, topk, renormalize, num_expert_group, topk_group, "
        "scoring_func, routed_scaling_factor, e_score_correction_bias, is_padding)",
        reason="Off CUDA, routing by groups of experts is a dozen operators in place of one.",
    ),
    _ascend_patch(
        name="npu-context-chunks",
        target="vllm.model_executor.layers.attention.mla_attention:"
        "MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size",
        replacement=f"{_OURS}.attn.chunks:CHUNK_METHOD",
        signature="(vllm_config)",
        reason="With many heads, vLLM's chunks of earlier context would run an NPU out of memory.",
        removable_when="the layer's profile asks its own builder, which could override this.",
    ),
    _ascend_patch(
        name="npu-shared-experts",
        target="vllm.model_executor.layers.fused_moe.runner.moe_runner:SharedExperts",
        replacement=f"{_OURS}.fused.moe_runner:AscendSharedExperts",
        signature="(layer, moe_config, enable_dbo, mk_can_overlap_shared_experts)",
        reason="vLLM gives them a second stream only on CUDA.",
        removable_when="it asks the platform for that stream.",
    ),
    EPLB_ROUTING.for_backends(
        _ASCEND, "npu-eplb-routing", f"{_OURS}.fused.eplb:map_to_physical_and_record"
    ),
    SAMPLER.for_backends(_ASCEND, "npu-sampler", f"{_OURS}.fused.sampler:AscendSampler"),
    SOFTMAX_ROUTING.for_backends(
        _ASCEND, "npu-softmax-routing", f"{_OURS}.fused.gating:topk_softmax"
    ),
    SIGMOID_ROUTING.for_backends(
        _ASCEND, "npu-sigmoid-routing", f"{_OURS}.fused.gating:topk_sigmoid"
    ),
    _ascend_patch(
        name="npu-int8-experts",
        target="vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe."
        "compressed_tensors_moe_w8a8_int8:CompressedTensorsW8A8Int8MoEMethod",
        replacement=f"{_OURS}.fused.w8a8:AscendInt8MoEMethod",
        signature="(weight_quant, input_quant, moe, layer_name)",
        reason="It chooses among vLLM's own int8 expert kernels alone.",
        removable_when="a platform can register an int8 expert kernel.",
    ),
)


def _ours(name: str, path: str) -> Registration:
    return Registration(name, f"{_OURS}.{path}", _ASCEND)


ASCEND_ATTENTION = _ours("HWPLUGIN_ASCEND_ATTN", "attn.gqa.AscendAttentionBackend")
ATTENTION_ON_310P = _ours(ATTENTION_OF_310P, "atlas_310p.attention.Atlas310PAttentionBackend")
ASCEND_MLA = _ours("HWPLUGIN_ASCEND_MLA", "mla.AscendMLABackend")
ASCEND_SPARSE_MLA = _ours("HWPLUGIN_ASCEND_SPARSE_MLA", "attn.sparse_mla.AscendSparseMLABackend")

INSTALLS = Installs(
    patches=PATCHES,
    attention_backends=(ASCEND_ATTENTION, ATTENTION_ON_310P, ASCEND_MLA, ASCEND_SPARSE_MLA),
    layers=(
        _ours("UnquantizedFusedMoEMethod", "fused.moe.AscendMoEMethod"),
        _ours("MoERunner", "fused.moe_runner.AscendMoERunner"),
        _ours("MultiHeadLatentAttentionWrapper", "attn.layer.AscendMLALayer"),
        _ours("MMEncoderAttention", "attn.vision.AscendVisionAttention"),
        _ours("SiluAndMul", "fused.layers.AscendSiluAndMul"),
        _ours("RotaryEmbedding", "fused.layers.AscendRotary"),
        _ours("Llama3RotaryEmbedding", "fused.layers.AscendLlama3Rotary"),
        _ours("YaRNScalingRotaryEmbedding", "fused.layers.AscendYarnRotary"),
        _ours("DeepseekScalingRotaryEmbedding", "fused.layers.AscendDeepseekRotary"),
    ),
    linear_kernels=(_ours("int8", "fused.w8a8.AscendInt8Linear"),),
)
