"""What a sparse MLA model needs. Other models are spared the import of these targets."""

from hwplugin.hardware.catalogue import PORTABLE
from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import Patch, Phase

PATCHES = (
    Patch(
        name="indexer",
        target="vllm.model_executor.models.deepseek_v2:Indexer",
        replacement="hwplugin.common.attn.indexer:Indexer",
        phase=Phase.MODEL,
        backends=PORTABLE,
        signature="(vllm_config, config, hidden_size, q_lora_rank, quant_config, cache_config, "
        "topk_indices_buffer, prefix, is_inplace_rope)",
        reason="It always quantises to fp8, and has no form for a plugin's device.",
        removable_when="it is a pluggable layer.",
    ),
    Patch(
        name="sparse-pipeline",
        target="vllm.model_executor.models.deepseek_v2:DeepseekV2ForCausalLM.model_cls",
        replacement="hwplugin.portable.attn.sparse_model:PipelinedSparseModel",
        phase=Phase.MODEL,
        backends=PORTABLE,
        signature="(args, vllm_config, prefix, kwargs)",
        reason="A stage that starts on a layer without an indexer would attend to stale tokens.",
        removable_when="it hands the choice on, as vLLM's NVIDIA model does.",
    ),
    Patch(
        name="sparse-attention",
        target="vllm.models.deepseek_v32.nvidia.model:DeepseekV32Attention",
        replacement="hwplugin.backends.cuda.sparse_attention:make_attention",
        phase=Phase.MODEL,
        backends=frozenset({Backend.CUDA}),
        signature="(vllm_config, config, prefix, topk_indices_buffer, attn_backend, "
        "index_group_builder)",
        reason="It calls DeepGEMM and fp8 kernels whatever its backend. It is built as before "
        "unless that backend is ours.",
        removable_when="the layer leaves its indexer and cache writes to the backend.",
    ),
)
