"""Puts vLLM's own config to the capability table, before any worker starts."""

from pathlib import Path
from typing import TYPE_CHECKING, get_args

import torch

from hwplugin.common.attn.selection import has_our_indexer
from hwplugin.common.transfer.settings import is_in_block_format
from hwplugin.errors import UnsupportedError
from hwplugin.hardware.catalogue import record_of
from hwplugin.hardware.records import Chip
from hwplugin.patch.platform import MODELSLIM
from hwplugin.topology import support
from hwplugin.topology.checks import merges
from hwplugin.topology.machines.smi import installed_chip
from hwplugin.topology.models import converted
from hwplugin.topology.models.config import MODELSLIM_FILE, Section
from hwplugin.topology.models.reader import FLOAT16_OVERFLOWS, has_alibi
from hwplugin.topology.serving.options import DEFAULT_DRAFT_SAMPLING, PLAIN_CACHES
from hwplugin.topology.usage import DUMMY_WEIGHTS, INT8_CACHE, Drafts, Usage, Weights

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def refuse_unsupported_config(config: "VllmConfig", backend: str, chip: Chip | None = None) -> None:
    chip = chip or installed_chip(record_of(backend).name)
    if refusal := chip.missing_opt_in():
        raise refusal
    for feature in support.refused(usage_of(config), chip):
        raise UnsupportedError(feature.refusal(backend, chip), feature.remedy)


def refuse_impossible_merge(config: "VllmConfig") -> None:
    """A worker would say the same, but only after loading the weights."""
    if cause := merges.objection(usage_of(config), config.parallel_config.local_world_size):
        raise UnsupportedError(cause, merges.REMEDY)


def usage_of(config: "VllmConfig") -> Usage:
    model = config.model_config
    cache = config.cache_config
    parallel = config.parallel_config
    offload = config.offload_config
    value_size = getattr(model.hf_text_config, "v_head_dim", None)
    return Usage(
        is_mla=model.use_mla,
        is_sparse=bool(getattr(model.hf_text_config, "index_topk", None)),
        has_our_indexer=has_our_indexer(model),
        has_uneven_heads=value_size not in (None, model.get_head_size()),
        has_alibi=has_alibi(model.architecture, vars(model.hf_text_config)),
        has_images=_has_images(model),
        has_two_way_images=model.is_mm_prefix_lm,
        has_experts=model.is_moe,
        is_hybrid=model.is_hybrid or model.is_attention_free,
        has_delta_net=model.architecture in support.DELTA_NET_ARCHITECTURES,
        is_encoder_decoder=model.is_encoder_decoder,
        is_pooling=model.runner_type == "pooling",
        weights=_weights(config),
        overflows_float16=model.hf_config.model_type in FLOAT16_OVERFLOWS,
        is_float32=model.dtype == torch.float32,
        half_type={torch.float16: "float16", torch.bfloat16: "bfloat16"}.get(model.dtype),
        has_quantised_cache=cache.cache_dtype not in PLAIN_CACHES,
        has_int8_cache=cache.cache_dtype == INT8_CACHE,
        block_size=cache.block_size,
        max_model_len=model.max_model_len,
        max_num_seqs=config.scheduler_config.max_num_seqs,
        drafts=_drafts(config),
        has_graphs=bool(config.compilation_config.cudagraph_mode),
        has_lora=config.lora_config is not None,
        replays_states=cache.use_replayssm,
        has_sleep_mode=model.enable_sleep_mode,
        offloads_weights=bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size),
        transfers_cache=bool(config.kv_transfer_config or cache.kv_offloading_size),
        transfers_blocks=is_in_block_format(config),
        has_watermarks=bool(config.watermark_config),
        has_float64_noise=model.use_fp64_gumbel,
        has_sharded_sampling=bool(parallel.enable_batch_sharded_sampling),
        names_attention_backend=bool(config.attention_config.backend),
        pp=parallel.pipeline_parallel_size,
        dp=parallel.data_parallel_size,
        dcp=parallel.decode_context_parallel_size,
        pcp=parallel.prefill_context_parallel_size,
        dcp_comm_backend=parallel.dcp_comm_backend,
        has_eplb=parallel.enable_eplb,
        eplb_communicator=parallel.eplb_config.communicator,
        all2all_backend=parallel.all2all_backend,
        has_elastic_ep=parallel.enable_elastic_ep,
        has_micro_batches=parallel.use_ubatching,
    )


def _has_images(model: "ModelConfig") -> bool:
    media = model.multimodal_config
    has_tower = getattr(model.hf_config, "vision_config", None) is not None
    if not has_tower or media is None or media.language_model_only:
        return False
    return model.supports_multimodal_inputs


def _drafts(config: "VllmConfig") -> Drafts | None:
    drafts = config.speculative_config
    if drafts is None:
        return None
    differs = any(getattr(drafts, key) != usual for key, usual in DEFAULT_DRAFT_SAMPLING.items())
    return Drafts(
        method=drafts.method,
        has_several_modules=drafts.use_multi_module_mtp(),
        has_own_sampling=differs or config.model_config.enable_trace_replay,
    )


def _needs_a_modelslim_loader(config: "VllmConfig") -> bool:
    """vLLM has none. Dummy weights need none, and another plugin's quantisation may be one."""
    from vllm.model_executor.layers.quantization import QuantizationMethods

    model = config.model_config
    return (
        (Path(model.model) / MODELSLIM_FILE).is_file()  # config.json may not say so
        and config.load_config.load_format != DUMMY_WEIGHTS
        and model.quantization in (None, *get_args(QuantizationMethods))
    )


def _weights(config: "VllmConfig") -> Weights:
    model = config.model_config
    if model.quantization == MODELSLIM.name or _needs_a_modelslim_loader(config):
        return Weights.MODELSLIM
    if not model.quantization:
        return Weights.PLAIN
    settings = model.model_arch_config.quantization_config
    return converted.weights_of(Section(settings)) if settings else Weights.OTHER
