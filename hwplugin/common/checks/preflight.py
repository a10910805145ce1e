"""Checks that the workers run together before weights load."""

from typing import Any

import torch
from vllm.config import ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.mla_attention import get_mla_dims
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from hwplugin import envs
from hwplugin.common.attn.indexer import quantises_index_keys
from hwplugin.common.attn.mla import own_shard
from hwplugin.common.attn.selection import backend_for, has_our_indexer
from hwplugin.common.ranks import agreement
from hwplugin.errors import HwpluginError, UnsupportedError
from hwplugin.kernels.mla.tiling import TUNED_PAGE_SIZE
from hwplugin.kernels.mla.tune_file import find_tuning
from hwplugin.kernels.sparse.inputs_check import LayerShape
from hwplugin.patch.platform import TRITON_MLA, TRITON_SPARSE_MLA
from hwplugin.patch.registry import Registration

logger = init_logger(f"vllm.{__name__}")


def confirm_mla_kernel(
    vllm_config: VllmConfig, device: torch.device, fallback: str, alone: bool = False
) -> None:
    """Try our MLA kernel on this device. If any rank finds fault, all ranks take `fallback`.

    `fallback` is a value of HWPLUGIN_MLA_BACKEND. A model with our sparse kernels is refused
    instead. Every rank must call this, unless `alone`.
    """
    models = _mla_models(vllm_config)
    if not models:
        return
    with set_current_vllm_config(vllm_config):
        is_sparse = any(_gets_sparse_kernels(vllm_config, *one) for one in models)
        is_ours = is_sparse or any(_gets(TRITON_MLA, vllm_config, False, *one) for one in models)
        is_tuned = is_ours and _announce_tilings(device, is_sparse, vllm_config)
        faults = _faults_of_all_ranks(vllm_config, device, alone)
        if faults and (is_tuned if alone else any(agreement.gather(is_tuned, get_world_group()))):
            logger.warning(
                "hwplugin's MLA kernel failed its start-up check with tuned tilings, so all ranks "
                "try the built-in ones. Run `hwplugin tune` again, or set "
                "HWPLUGIN_TUNED_TILINGS=0. %s",
                faults,
            )
            envs.TUNED_TILINGS.set("0")
            faults = _faults_of_all_ranks(vllm_config, device, alone)
    if not faults:
        return
    if is_sparse:
        raise UnsupportedError(
            f"hwplugin's sparse MLA kernels failed their start-up check. {faults}",
            "Set HWPLUGIN_MLA_BACKEND=vllm if vLLM has a sparse backend for this card. "
            "HWPLUGIN_MLA_BACKEND=torch works on any, but is too slow for long contexts.",
        )
    logger.warning(
        "hwplugin's MLA kernel failed its start-up check, so all ranks use "
        "HWPLUGIN_MLA_BACKEND=%s. If the device has not recovered, set that and start again. %s",
        fallback,
        faults,
    )
    envs.MLA_BACKEND.set(fallback)
    selector._cached_get_attn_backend.cache_clear()


def _announce_tilings(device: torch.device, is_sparse: bool, vllm_config: VllmConfig) -> bool:
    """Whether tuned tilings are in use."""
    tuning = find_tuning(device)
    for warning in tuning.warnings:
        logger.warning("hwplugin ignores a tune file. %s", warning)
    if (
        tuning.card.tuned
        and not is_sparse
        and vllm_config.cache_config.block_size != TUNED_PAGE_SIZE
    ):
        logger.info(
            "hwplugin uses its built-in tilings: the tuned ones are for --block-size %d.",
            TUNED_PAGE_SIZE,
        )
        return False
    if tuning.card.tuned:
        logger.info("hwplugin uses %d tuned tilings from %s.", len(tuning.card.tuned), tuning.path)
    elif envs.TUNED_TILINGS.get():
        logger.info("hwplugin uses its built-in tilings. `hwplugin tune` looks for faster ones.")
    else:
        logger.info("hwplugin uses its built-in tilings: HWPLUGIN_TUNED_TILINGS is off.")
    return bool(tuning.card.tuned)


def _faults_of_all_ranks(vllm_config: VllmConfig, device: torch.device, alone: bool) -> str:
    fault = None
    if envs.MLA_CHECK.get():
        faults = (_find_fault(vllm_config, *one, device) for one in _mla_models(vllm_config))
        fault = next(filter(None, faults), None)
    world = get_world_group()
    report = f"Rank {world.rank}: {fault}" if fault else ""
    return " ".join(filter(None, [report] if alone else agreement.gather(report, world)))


def _mla_models(vllm_config: VllmConfig) -> list[tuple[ModelConfig, ParallelConfig]]:
    """Sparse models count too, since some of their layers may be dense."""
    models = [(vllm_config.model_config, vllm_config.parallel_config)]
    if (speculation := vllm_config.speculative_config) and speculation.draft_model_config:
        parallel = speculation.draft_parallel_config or vllm_config.parallel_config
        models.append((speculation.draft_model_config, parallel))
    return [(model, parallel) for model, parallel in models if model.use_mla]


def _gets(attention: Registration, *arguments: Any) -> bool:
    try:
        return backend_for(*arguments).get_name() == attention.name
    # Either the model builds attention of its own, or the layer will report this refusal.
    except (AttributeError, ValueError, HwpluginError):
        return False


def _gets_sparse_kernels(
    vllm_config: VllmConfig, model: ModelConfig, parallel: ParallelConfig
) -> bool:
    return has_our_indexer(model) and _gets(TRITON_SPARSE_MLA, vllm_config, True, model, parallel)


def _find_fault(
    vllm_config: VllmConfig, model: ModelConfig, parallel: ParallelConfig, device: torch.device
) -> str | None:
    find = _find_sparse_fault if has_our_indexer(model) else _find_dense_fault
    return find(vllm_config, model, parallel, device)


def _find_dense_fault(
    vllm_config: VllmConfig, model: ModelConfig, parallel: ParallelConfig, device: torch.device
) -> str | None:
    if not _gets(TRITON_MLA, vllm_config, False, model, parallel):
        return None
    from hwplugin.kernels.mla.check import check_mla_decode  # imports Triton

    cache, dims = vllm_config.cache_config, get_mla_dims(model)
    quantized = is_quantized_kv_cache(cache.cache_dtype)
    fault = check_mla_decode(
        device,
        model.dtype,
        current_platform.fp8_dtype() if quantized else model.dtype,
        model.get_num_attention_heads(parallel) * parallel.decode_context_parallel_size,
        range(1, max_decode_query_len(vllm_config) + 1),
        cache.block_size,
        dims.kv_lora_rank,
        dims.qk_rope_head_dim,
        graphs=not model.enforce_eager,
    )
    if fault is None:
        logger.info("hwplugin's MLA kernel matches its reference on %s.", device)
    return fault


def _find_sparse_fault(
    vllm_config: VllmConfig, model: ModelConfig, parallel: ParallelConfig, device: torch.device
) -> str | None:
    if not _gets_sparse_kernels(vllm_config, model, parallel):
        return None
    from hwplugin.kernels.sparse.check import check_sparse_kernels  # imports Triton

    cache, config = vllm_config.cache_config, model.hf_text_config
    is_fp8 = is_quantized_kv_cache(cache.cache_dtype)
    fault = check_sparse_kernels(
        device,
        model.dtype,
        "packed" if cache.cache_dtype == "fp8_ds_mla" else "fp8" if is_fp8 else "plain",
        model.get_num_attention_heads(parallel) * parallel.decode_context_parallel_size,
        config.index_n_heads,
        config.index_head_dim,
        config.index_topk,
        cache.block_size,
        own_shard(parallel),
        quantises_index_keys(model.dtype),
        graphs=not model.enforce_eager,
        layer=LayerShape(
            config.q_lora_rank,
            model.get_num_attention_heads(parallel),
            config.qk_nope_head_dim,
            config.index_n_heads,
            config.index_head_dim,
            index_is_neox=not getattr(config, "indexer_rope_interleave", False),
        ),
    )
    if fault is None:
        logger.info("hwplugin's sparse MLA kernels match their reference on %s.", device)
    return fault
