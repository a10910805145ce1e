"""What the Ascend backend cannot do, beside the portable layer's limits."""

from pathlib import Path
from typing import Any

from vllm.config import VllmConfig

from hwplugin import envs
from hwplugin.backends.ascend import contracts
from hwplugin.portable.limits import Limit

MODELSLIM_FILE = "quant_model_description.json"
_USE_BF16_OR_W8A8 = "Use the model's bf16 checkpoint, or a compressed-tensors W8A8 int8 one."


def _is_dynamic_int8(group: Any) -> bool:
    weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
    return bool(inputs.get("dynamic")) and all(
        (side.get("type"), side.get("num_bits"), side.get("symmetric", True)) == ("int", 8, True)
        for side in (weights, inputs)
    )


def _has_other_quantisation(config: VllmConfig) -> bool:
    model = config.model_config
    if (Path(model.model) / MODELSLIM_FILE).is_file():  # config.json may not mention it
        return True
    if model.quantization != "compressed-tensors":
        return bool(model.quantization)
    settings = model.model_arch_config.quantization_config or {}
    groups = settings.get("config_groups", {}).values()
    return bool(settings.get("kv_cache_scheme")) or not all(map(_is_dynamic_int8, groups))


LIMITS = (
    Limit(
        "FP8, AWQ, GPTQ, ModelSlim or any quantisation but dynamic W8A8 int8",
        _USE_BF16_OR_W8A8,
        _has_other_quantisation,
    ),
    Limit(
        "float32, which the attention operators do not take",
        "Pass --dtype bfloat16.",
        lambda config: config.model_config.dtype not in contracts.HALF_TYPES,
    ),
    Limit(
        "a quantised KV cache",
        "Remove --kv-cache-dtype.",
        lambda config: config.cache_config.cache_dtype not in contracts.CACHE_TYPES,
    ),
    Limit(
        f"a block size other than {contracts.BLOCK_SIZE}",
        "Remove --block-size.",
        lambda config: config.cache_config.block_size != contracts.BLOCK_SIZE,
    ),
    Limit(
        f"more than {contracts.MAX_REQUESTS} requests in a step",
        "Lower --max-num-seqs.",
        lambda config: config.scheduler_config.max_num_seqs > contracts.MAX_REQUESTS,
    ),
    Limit(
        f"more than {contracts.MAX_CONTEXT} tokens of context on one device",
        "Lower --max-model-len, or raise -dcp for an MLA model.",
        lambda config: (
            config.model_config.max_model_len
            > contracts.MAX_CONTEXT * config.parallel_config.decode_context_parallel_size
        ),
    ),
    Limit(
        "sampling noise in float64, which an NPU lacks",
        "Remove --use-fp64-gumbel.",
        lambda config: config.model_config.use_fp64_gumbel,
    ),
    Limit(
        "the Triton MLA kernel",
        "Unset HWPLUGIN_MLA_BACKEND, or set it to torch.",
        lambda config: config.model_config.use_mla and envs.MLA_BACKEND.get() == "triton",
    ),
    Limit(
        "graphs together with TASK_QUEUE_ENABLE=2 or ASCEND_LAUNCH_BLOCKING=1",
        "Unset that variable, or HWPLUGIN_ASCEND_GRAPHS.",
        lambda config: (
            config.compilation_config.cudagraph_mode
            and (envs.TASK_QUEUE_ENABLE.get() == "2" or envs.ASCEND_LAUNCH_BLOCKING.get() == "1")
        ),
    ),
)
