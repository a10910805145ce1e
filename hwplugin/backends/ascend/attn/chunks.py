"""How much of its earlier context an MLA prompt expands at a time."""

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonMetadataBuilder,
    align_mla_chunked_context_workspace_size,
)

from hwplugin.hardware.ascend import CONTEXT_CHUNK_ROWS

# Taken before the patch that puts ours in its place.
_vllms_chunk_tokens = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size


def context_chunk_tokens(vllm_config: VllmConfig) -> int:
    """vLLM's figure ignores the heads, and with 128 of them a chunk would take 11 GiB."""
    heads = vllm_config.model_config.get_num_attention_heads(vllm_config.parallel_config)
    tokens = min(_vllms_chunk_tokens(vllm_config), CONTEXT_CHUNK_ROWS // heads)
    return align_mla_chunked_context_workspace_size(vllm_config, tokens)


CHUNK_METHOD = staticmethod(context_chunk_tokens)
