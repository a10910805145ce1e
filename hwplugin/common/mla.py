"""What our MLA attention backends have in common, whatever their decode kernel."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend, MLACommonImpl
from vllm.v1.attention.backend import AttentionLayer
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

# Latent and rope parts, apart or already joined.
DecodeQuery = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class PluginMLAImpl(MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # An fp8 cache is widened as it is read, so queries keep their precision.
        self.supports_quant_query_input = False

    def cache_scale(self, layer: AttentionLayer) -> torch.Tensor | None:
        return layer._k_scale if is_quantized_kv_cache(self.kv_cache_dtype) else None


class PluginMLABackend(MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        "auto",
        "float16",
        "bfloat16",
        "fp8",
        "fp8_e4m3",
    ]
