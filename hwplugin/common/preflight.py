"""Checks that the workers run together before weights load."""

import torch
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.mla_attention import get_mla_dims
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from hwplugin import envs
from hwplugin.errors import HwpluginError
from hwplugin.patch.platform import TRITON_MLA

logger = init_logger(f"vllm.{__name__}")


def confirm_mla_kernel(vllm_config: VllmConfig, device: torch.device, fallback: str) -> None:
    """Try our MLA kernel on this device. If any rank finds fault, all ranks take `fallback`.

    `fallback` is a value of HWPLUGIN_MLA_BACKEND. Every rank must call this.
    """
    models = _dense_mla_models(vllm_config)
    if not models:
        return
    fault = None
    if envs.MLA_CHECK.get():
        with set_current_vllm_config(vllm_config):
            faults = (_find_fault(vllm_config, model, device) for model in models)
            fault = next(filter(None, faults), None)

    world = get_world_group()
    verdicts = [fault] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(verdicts, fault, group=world.cpu_group)
    if not any(verdicts):
        return
    logger.warning(
        "hwplugin's MLA kernel failed its start-up check, so all ranks use "
        "HWPLUGIN_MLA_BACKEND=%s. %s",
        fallback,
        " ".join(f"Rank {rank}: {verdict}" for rank, verdict in enumerate(verdicts) if verdict),
    )
    envs.MLA_BACKEND.set(fallback)
    selector._cached_get_attn_backend.cache_clear()


def _dense_mla_models(vllm_config: VllmConfig) -> list[ModelConfig]:
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    return [
        model
        for model in (vllm_config.model_config, draft)
        if model is not None and model.use_mla and not hasattr(model.hf_text_config, "index_topk")
    ]


def _find_fault(vllm_config: VllmConfig, model: ModelConfig, device: torch.device) -> str | None:
    parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
    heads = model.get_num_attention_heads(parallel)
    dims = get_mla_dims(model)
    try:
        backend = selector.get_attn_backend(
            dims.kv_lora_rank + dims.qk_rope_head_dim,
            model.dtype,
            cache.cache_dtype,
            use_mla=True,
            num_heads=heads,
        )
    except (ValueError, HwpluginError):
        return None  # the layer that meets this refusal will report it
    if backend.get_name() != TRITON_MLA.name:
        return None

    from hwplugin.kernels.mla_check import check_mla_decode  # imports Triton

    quantized = is_quantized_kv_cache(cache.cache_dtype)
    fault = check_mla_decode(
        device,
        model.dtype,
        current_platform.fp8_dtype() if quantized else model.dtype,
        heads * parallel.decode_context_parallel_size,
        sorted({1, max_decode_query_len(vllm_config)}),
        cache.block_size,
        dims.kv_lora_rank,
        dims.qk_rope_head_dim,
    )
    if fault is None:
        logger.info("hwplugin's MLA kernel matches its reference on %s.", device)
    return fault
