"""Refuses what the capability table rules out: at start-up or with HTTP 400, never in a step."""

from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError

from hwplugin import envs
from hwplugin.common.attn.selection import has_our_indexer
from hwplugin.errors import UnsupportedError
from hwplugin.topology import support
from hwplugin.topology.models.config import MODELSLIM_FILE
from hwplugin.topology.serving.options import PLAIN_CACHES


def refuse_unsupported_config(config: VllmConfig, backend: str) -> None:
    for feature, is_used in features_used(config).items():
        if is_used and feature.is_refused_on(backend):
            raise UnsupportedError(feature.refusal(backend), feature.remedy)


def refuse_unsupported_request(inputs: Any, backend: str) -> None:
    if inputs["type"] == "multimodal" and support.MEDIA.is_refused_on(backend):
        raise VLLMValidationError(f"{support.MEDIA.refusal(backend)} {support.MEDIA.remedy}")


def features_used(config: VllmConfig) -> dict[support.Feature, object]:
    return _of_the_model(config) | _of_serving(config) | _of_the_layout(config)


def _of_the_model(config: VllmConfig) -> dict[support.Feature, object]:
    model, cache = config.model_config, config.cache_config
    is_modelslim = (Path(model.model) / MODELSLIM_FILE).is_file()  # config.json may not say so
    is_cache_quantised, mla_kernels = cache.cache_dtype not in PLAIN_CACHES, envs.MLA_BACKEND.get()
    is_sparse = getattr(model.hf_text_config, "index_topk", None)
    return {
        support.W8A8: _is_dynamic_w8a8(model),
        support.OTHER_QUANTISATION: is_modelslim
        or (model.quantization and not _is_dynamic_w8a8(model)),
        support.FLOAT32: model.dtype == torch.float32,
        support.QUANTISED_MLA_CACHE: is_cache_quantised and model.use_mla,
        support.QUANTISED_CACHE: is_cache_quantised and not model.use_mla,
        support.OTHER_BLOCK_SIZE: cache.block_size != support.ASCEND_BLOCK_SIZE,
        support.HYBRID: model.is_hybrid or model.is_attention_free,
        support.OTHER_SPARSE_MLA: is_sparse and not has_our_indexer(model),
        support.ENCODER_DECODER: model.is_encoder_decoder,
        support.POOLING: model.runner_type == "pooling",
        support.TRITON_MLA: model.use_mla and mla_kernels == "triton",
        support.VLLM_ATTENTION: config.attention_config.backend
        or (model.use_mla and mla_kernels == "vllm"),
    }


def _is_dynamic_w8a8(model: Any) -> bool:
    if model.quantization != "compressed-tensors":
        return False
    settings = model.model_arch_config.quantization_config or {}
    groups = settings.get("config_groups", {}).values()
    return not settings.get("kv_cache_scheme") and all(map(_is_dynamic_int8, groups))


def _is_dynamic_int8(group: Any) -> bool:
    weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
    return bool(inputs.get("dynamic")) and all(
        (side.get("type"), side.get("num_bits"), side.get("symmetric", True)) == ("int", 8, True)
        for side in (weights, inputs)
    )


def _of_serving(config: VllmConfig) -> dict[support.Feature, object]:
    model, drafts, offload = config.model_config, config.speculative_config, config.offload_config
    has_graphs = config.compilation_config.cudagraph_mode
    has_launch_mode = (
        envs.TASK_QUEUE_ENABLE.get() == "2" or envs.ASCEND_LAUNCH_BLOCKING.get() == "1"
    )
    return {
        support.OTHER_DRAFTS: drafts and (_are_other_drafts(drafts) or model.enable_trace_replay),
        support.LORA: config.lora_config,
        support.SLEEP: model.enable_sleep_mode,
        support.WEIGHT_OFFLOAD: offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        support.KV_TRANSFER: config.kv_transfer_config or config.cache_config.kv_offloading_size,
        support.WATERMARKS: config.watermark_config,
        support.FLOAT64_NOISE: model.use_fp64_gumbel,
        support.MANY_REQUESTS: config.scheduler_config.max_num_seqs > support.ASCEND_MAX_REQUESTS,
        support.GRAPHS_WITH_DRAFTS: has_graphs and drafts,
        support.GRAPHS_WITH_LAUNCH_MODES: has_graphs and has_launch_mode,
    }


def _are_other_drafts(drafts: Any) -> bool:
    return (
        drafts.method not in support.PORTABLE_DRAFT_METHODS
        or drafts.use_multi_module_mtp()
        or (drafts.rejection_sample_method, drafts.draft_sample_method) != ("standard", "greedy")
        or drafts.enable_adaptive_verification
    )


def _of_the_layout(config: VllmConfig) -> dict[support.Feature, object]:
    model, parallel = config.model_config, config.parallel_config
    dcp = parallel.decode_context_parallel_size
    merge = (envs.DCP_MERGE.get(), parallel.dcp_comm_backend)
    return {
        support.PCP: parallel.prefill_context_parallel_size > 1,
        support.DCP_WITHOUT_MLA: dcp > 1 and not model.use_mla,
        support.VLLM_ALL_TO_ALL_MERGE: dcp > 1 and merge == ("vllm", "a2a"),
        support.LONG_CONTEXT: model.max_model_len > support.ASCEND_MAX_CONTEXT * dcp,
        support.EPLB: parallel.enable_eplb,
        support.GPU_EXPERT_TRANSPORTS: parallel.all2all_backend != "allgather_reducescatter"
        or (parallel.enable_eplb and parallel.eplb_config.communicator not in (None, "torch_gloo")),
        support.ELASTIC_EP: parallel.enable_elastic_ep or parallel.use_ubatching,
        support.SHARDED_SAMPLING: parallel.enable_batch_sharded_sampling,
    }
