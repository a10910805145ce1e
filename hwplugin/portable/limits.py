"""What the portable layer cannot do. It refuses at start-up or with HTTP 400, never in a step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError

from hwplugin import envs
from hwplugin.errors import UnsupportedError

_USE_CUDA = "Serve it on the CUDA backend."


@dataclass(frozen=True)
class Limit:
    feature: str
    remedy: str
    is_reached: Callable[[VllmConfig], object]


def _uses_dcp(config: VllmConfig) -> bool:
    return config.parallel_config.decode_context_parallel_size > 1


LIMITS = (
    Limit(
        "models with Mamba or linear-attention layers",
        _USE_CUDA,
        lambda config: config.model_config.is_hybrid or config.model_config.is_attention_free,
    ),
    Limit(
        "sparse MLA models",
        _USE_CUDA,
        lambda config: getattr(config.model_config.hf_text_config, "index_topk", None),
    ),
    Limit(
        "encoder-decoder models", _USE_CUDA, lambda config: config.model_config.is_encoder_decoder
    ),
    Limit(
        "embedding and other pooling models",
        _USE_CUDA,
        lambda config: config.model_config.runner_type == "pooling",
    ),
    Limit(
        "speculative decoding",
        "Remove --speculative-config.",
        lambda config: config.speculative_config,
    ),
    Limit("LoRA", "Remove --enable-lora.", lambda config: config.lora_config),
    Limit(
        "prefill context parallelism",
        "Remove -pcp.",
        lambda config: config.parallel_config.prefill_context_parallel_size > 1,
    ),
    Limit(
        "decode context parallelism for models without MLA",
        "Remove -dcp.",
        lambda config: _uses_dcp(config) and not config.model_config.use_mla,
    ),
    Limit(
        "vLLM's own all-to-all DCP merge",
        "Unset HWPLUGIN_DCP_MERGE, or pass --dcp-comm-backend ag_rs.",
        lambda config: (
            _uses_dcp(config)
            and envs.DCP_MERGE.get() == "vllm"
            and config.parallel_config.dcp_comm_backend == "a2a"
        ),
    ),
    Limit(
        "vLLM's GPU transports for experts",
        "Remove --all2all-backend, and the communicator from --eplb-config.",
        lambda config: (
            config.parallel_config.all2all_backend != "allgather_reducescatter"
            or config.parallel_config.eplb_config.communicator not in (None, "torch_gloo")
        ),
    ),
    Limit(
        "elastic expert parallelism and micro-batching",
        "Remove --enable-elastic-ep, --enable-dbo and --ubatch-size.",
        lambda config: (
            config.parallel_config.enable_elastic_ep or config.parallel_config.use_ubatching
        ),
    ),
    Limit(
        "KV transfer and offloading",
        "Remove --kv-transfer-config and --kv-offloading-size.",
        lambda config: config.kv_transfer_config or config.cache_config.kv_offloading_size,
    ),
    Limit(
        "weight offloading",
        "Remove --cpu-offload-gb and --offload-group-size.",
        lambda config: (
            config.offload_config.uva.cpu_offload_gb
            or config.offload_config.prefetch.offload_group_size
        ),
    ),
    Limit(
        "vLLM's own attention backends",
        "Remove --attention-backend, and do not set HWPLUGIN_MLA_BACKEND to vllm.",
        lambda config: (
            config.attention_config.backend
            or (config.model_config.use_mla and envs.MLA_BACKEND.get() == "vllm")
        ),
    ),
    Limit(
        "batch-sharded sampling",
        "Remove --enable-batch-sharded-sampling.",
        lambda config: config.parallel_config.enable_batch_sharded_sampling,
    ),
    Limit("watermarking", "Remove --watermark-config.", lambda config: config.watermark_config),
)


def refuse_unsupported_config(config: VllmConfig, backend: str, own: Iterable[Limit]) -> None:
    for limit in (*own, *LIMITS):
        if limit.is_reached(config):
            raise UnsupportedError(
                f"hwplugin's {backend} backend does not support {limit.feature}.", limit.remedy
            )


def refuse_unsupported_request(inputs: Any, backend: str) -> None:
    if inputs["type"] == "multimodal":
        raise VLLMValidationError(
            f"hwplugin's {backend} backend takes no images, audio or video. Send text alone."
        )
