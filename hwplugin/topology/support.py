"""The capability table. It drives the planner's and the engine's refusals, and docs/support.md.

Each feature has one predicate here. Each chip's record says on what evidence it serves it.
"""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hwplugin import moved
from hwplugin.hardware import ascend
from hwplugin.hardware.abilities import Ability, Level
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.hardware.records import Chip, Limits
from hwplugin.topology.usage import DEFAULT_ALL_TO_ALL, Usage, Weights

BACKENDS = tuple(backend.value for backend in RECORDS)

# Those whose indexer we replace, and so can serve with our sparse MLA. The last two are drafts.
SPARSE_ARCHITECTURES = frozenset(
    {"DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel", "DeepSeekMTPModel"}
)
# Those whose linear layers are Gated DeltaNet, and which need no model state of their own.
DELTA_NET_ARCHITECTURES = frozenset(
    {
        "Qwen3NextForCausalLM",
        *("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
        *("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
    }
)
EAGLE3_METHOD = "eagle3"
PORTABLE_DRAFT_METHODS = ("ngram", "ngram_gpu", "mtp", EAGLE3_METHOD)

ENGINE, EMULATED, COMPILED, STOCK, UNTESTED, REFUSED, ABSENT = Level
USE_CUDA = "Serve it on the CUDA backend."
TEXT_ALONE = "Pass --language-model-only to serve its text alone, or serve it on the CUDA backend."
_OTHER_DEVICE = "Serve it on another kind of device."
_NO_CACHE_TYPE = "Remove --kv-cache-dtype."

__getattr__ = moved.old_names(__name__)


@dataclass(frozen=True)
class Feature:
    name: str
    levels: tuple[Level, ...]  # of each backend's first chip, in the order of BACKENDS
    remedy: str = ""  # where it is refused
    ability: Ability | None = None
    is_used: Callable[[Usage], bool] | None = None  # None where no deployment can be refused for it

    def is_refused_on(self, backend: str) -> bool:
        return self.levels[BACKENDS.index(backend)] is REFUSED

    def is_refused_by(self, chip: Chip) -> bool:
        return self.ability is not None and chip.level(self.ability) is REFUSED

    def refusal(self, backend: str, chip: Chip | None = None) -> str:
        """It names the chip where the backend's usual one would have served."""
        is_chips_own = chip is not None and not self.is_refused_on(backend)
        place = f" on the {chip.name}" if chip and is_chips_own else ""
        return f"hwplugin's {backend} backend does not support {self.name}{place}."

    @property
    def flags(self) -> list[str]:
        """Those that its remedy names. Kept for callers of an earlier release."""
        return re.findall(r"--[\w-]+", self.remedy)


def _feature(
    ability: Ability, name: str, is_used: Callable[[Usage], bool] | None = None, remedy: str = ""
) -> Feature:
    levels = tuple(record.chip().level(ability) for record in RECORDS.values())
    return Feature(name, levels, remedy, ability, is_used)


def _has_other_drafts(usage: Usage) -> bool:
    drafts = usage.drafts
    return drafts is not None and (
        drafts.method not in PORTABLE_DRAFT_METHODS
        or drafts.has_several_modules
        or drafts.has_own_sampling
    )


def _portable_draft_method(usage: Usage) -> str | None:
    return None if usage.drafts is None or _has_other_drafts(usage) else usage.drafts.method


def _is_other_block_size(usage: Usage, only: int) -> bool:
    """Beside linear layers, vLLM multiplies it until a page holds a state."""
    size = usage.block_size or only
    return size % only != 0 if usage.is_hybrid else size != only


def _moves_experts_over_gpu_links(usage: Usage) -> bool:
    has_gpu_eplb = usage.has_eplb and usage.eplb_communicator not in (None, "torch_gloo")
    return has_gpu_eplb or usage.all2all_backend != DEFAULT_ALL_TO_ALL


def _has_int8_sparse_cache(usage: Usage) -> bool:
    return usage.has_int8_cache and usage.is_sparse and usage.dcp == 1


def _has_other_blocks(usage: Usage) -> bool:
    """Than a decoder's plain keys and values, or latents."""
    has_encoder = usage.is_pooling or usage.is_encoder_decoder
    return usage.has_quantised_cache or usage.is_hybrid or has_encoder


def _other_block_size(only: int) -> Feature:
    return _feature(
        Ability.OTHER_BLOCK_SIZE,
        f"a block size other than {only}",
        functools.partial(_is_other_block_size, only=only),
        "Remove --block-size.",
    )


def _many_requests(most: int) -> Feature:
    return _feature(
        Ability.MANY_REQUESTS,
        f"more than {most} requests in a step",
        lambda usage: usage.max_num_seqs > most,
        "Lower --max-num-seqs.",
    )


def _long_context(most: int) -> Feature:
    return _feature(
        Ability.LONG_CONTEXT,
        f"more than {most} tokens of context on one device",
        lambda usage: usage.max_model_len > most * usage.dcp,
        "Lower --max-model-len, or raise -dcp for an MLA model.",
    )


@functools.cache  # the planner asks for every layout
def _beyond(limits: Limits) -> tuple[Feature, ...]:
    sizes = (
        (_other_block_size, limits.block_size),
        (_many_requests, limits.most_requests),
        (_long_context, limits.most_context),
    )
    return tuple(feature_for(size) for feature_for, size in sizes if size is not None)


# Models
DENSE = _feature(
    Ability.DENSE,
    "dense and MoE models, with sliding windows, soft caps and sinks",
    lambda usage: not usage.is_mla,
    _OTHER_DEVICE,
)
MLA = _feature(
    Ability.MLA, "MLA models", lambda usage: usage.is_mla and not usage.is_sparse, _OTHER_DEVICE
)
SPARSE_MLA = _feature(
    Ability.SPARSE_MLA,
    "sparse MLA: DeepSeek-V3.2 and GLM-5",
    lambda usage: usage.is_sparse and usage.has_our_indexer,
    _OTHER_DEVICE,
)
OTHER_SPARSE_MLA = _feature(
    Ability.OTHER_SPARSE_MLA,
    "other sparse attention, such as DeepSeek-V4's",
    lambda usage: usage.is_sparse and not usage.has_our_indexer,
    USE_CUDA,
)
UNEVEN_HEADS = _feature(
    Ability.UNEVEN_HEADS,
    "keys and values of different sizes without MLA, as in MiMo-V2",
    lambda usage: usage.has_uneven_heads and not usage.is_mla,
    USE_CUDA,
)
ALIBI = _feature(
    Ability.ALIBI, "attention with ALiBi, as in BLOOM", lambda usage: usage.has_alibi, USE_CUDA
)
DELTA_NET = _feature(
    Ability.DELTA_NET,
    "Gated DeltaNet: Qwen3.5 and Qwen3-Next",
    lambda usage: usage.is_hybrid and usage.has_delta_net,
    USE_CUDA,
)
HYBRID = _feature(
    Ability.HYBRID,
    "other models with Mamba or linear-attention layers, such as Kimi-K3",
    lambda usage: usage.is_hybrid and not usage.has_delta_net,
    USE_CUDA,
)
ENCODER_DECODER = _feature(
    Ability.ENCODER_DECODER,
    "encoder-decoder models",
    lambda usage: usage.is_encoder_decoder,
    USE_CUDA,
)
POOLING = _feature(
    Ability.POOLING, "embedding and other pooling models", lambda usage: usage.is_pooling, USE_CUDA
)
IMAGES = _feature(Ability.IMAGES, "images in a request", lambda usage: usage.has_images, TEXT_ALONE)
TWO_WAY_IMAGES = _feature(
    Ability.TWO_WAY_IMAGES,
    "image tokens that attend to later ones, as in Gemma 3 and 4",
    lambda usage: usage.has_two_way_images,
    TEXT_ALONE,
)
MEDIA = _feature(Ability.MEDIA, "audio or video in a request", remedy="Send text or images.")

# Precision
WIDE_RANGE = _feature(  # before FLOAT32, which vLLM falls back to for these
    Ability.WIDE_RANGE,
    "models that overflow float16, such as Gemma 2 and 3",
    lambda usage: usage.overflows_float16,
    "Serve it on a device that has bfloat16.",
)
FLOAT32 = _feature(Ability.FLOAT32, "float32", lambda usage: usage.is_float32, "Remove --dtype.")
BFLOAT16 = _feature(
    Ability.BFLOAT16,
    "bfloat16",
    lambda usage: usage.half_type == "bfloat16",
    "Pass --dtype float16.",
)
FLOAT16 = _feature(
    Ability.FLOAT16, "float16", lambda usage: usage.half_type == "float16", "Pass --dtype bfloat16."
)
W8A8 = _feature(
    Ability.W8A8,
    "checkpoints quantised to dynamic W8A8 int8",
    lambda usage: usage.weights is Weights.DYNAMIC_W8A8,
    "Use the model's bf16 or fp16 checkpoint.",
)
MODELSLIM = _feature(
    Ability.MODELSLIM,
    "ModelSlim checkpoints",
    lambda usage: usage.weights is Weights.MODELSLIM,
    "Use another of the model's checkpoints, or serve it on an Ascend A2 or A3.",
)
INT4 = _feature(
    Ability.INT4,
    "int4 checkpoints: compressed-tensors, GPTQ and AWQ",
    lambda usage: usage.weights is Weights.INT4,
    "Use another of the model's checkpoints.",
)
FP8 = _feature(
    Ability.FP8,
    "FP8 checkpoints",
    lambda usage: usage.weights is Weights.FP8,
    "Use another of the model's checkpoints.",
)
OTHER_QUANTISATION = _feature(
    Ability.OTHER_QUANTISATION,
    "other quantisation, such as MXFP4, NVFP4, GPTQ with desc_act, or quantising at start-up",
    lambda usage: usage.weights is Weights.OTHER,
    "Use a bf16, FP8, int4, dynamic W8A8 or ModelSlim checkpoint of the model.",
)
QUANTISED_MLA_CACHE = _feature(
    Ability.QUANTISED_MLA_CACHE,
    "a quantised KV cache for MLA",
    lambda usage: usage.has_quantised_cache and usage.is_mla and not _has_int8_sparse_cache(usage),
    _NO_CACHE_TYPE,
)
INT8_SPARSE_CACHE = _feature(
    Ability.INT8_SPARSE_CACHE,
    "an int8 KV cache for sparse MLA without DCP",
    _has_int8_sparse_cache,
    _NO_CACHE_TYPE,
)
QUANTISED_CACHE = _feature(
    Ability.QUANTISED_CACHE,
    "a quantised KV cache without MLA",
    lambda usage: usage.has_quantised_cache and not usage.is_mla,
    _NO_CACHE_TYPE,
)

# Serving
SAMPLING = _feature(
    Ability.SAMPLING, "every sampling option, structured output, and prefix caching"
)
DRAFTS = _feature(
    Ability.DRAFTS,
    "n-gram and MTP speculation",
    lambda usage: _portable_draft_method(usage) not in (None, EAGLE3_METHOD),
    "Remove --speculative-config.",
)
EAGLE3 = _feature(
    Ability.EAGLE3,
    "EAGLE-3 speculation",
    lambda usage: _portable_draft_method(usage) == EAGLE3_METHOD,
    "Remove --speculative-config.",
)
OTHER_DRAFTS = _feature(
    Ability.OTHER_DRAFTS,
    "speculation other than n-gram, EAGLE-3 and single-module MTP, with default sampling",
    _has_other_drafts,
    "Give --speculative-config the method ngram, mtp or eagle3, and no option on sampling or "
    "verifying.",
)
LORA = _feature(
    Ability.LORA,
    "LoRA for dense models",
    lambda usage: usage.has_lora and not (usage.has_experts or usage.is_mla),
    "Remove --enable-lora.",
)
LORA_WITH_EXPERTS = _feature(
    Ability.LORA_WITH_EXPERTS,
    "LoRA for MoE or MLA models",
    lambda usage: usage.has_lora and (usage.has_experts or usage.is_mla),
    "Remove --enable-lora, and merge the adapter into the model.",
)
REPLAYED_STATES = _feature(
    Ability.REPLAYED_STATES,
    "ReplaySSM",
    lambda usage: usage.replays_states,
    "Remove --use-replayssm.",
)
SLEEP = _feature(
    Ability.SLEEP, "sleep mode", lambda usage: usage.has_sleep_mode, "Remove --enable-sleep-mode."
)
WEIGHT_OFFLOAD = _feature(
    Ability.WEIGHT_OFFLOAD,
    "weight offloading",
    lambda usage: usage.offloads_weights,
    "Remove --cpu-offload-gb and --offload-group-size.",
)
BLOCK_TRANSFER = _feature(
    Ability.BLOCK_TRANSFER,
    "KV transfer by NIXL in hwplugin's block format",
    lambda usage: usage.transfers_blocks,
    "Remove --kv-transfer-config, and serve plain replicas.",
)
OTHER_BLOCK_TRANSFER = _feature(
    Ability.OTHER_BLOCK_TRANSFER,
    "hwplugin's block format with a quantised cache, linear attention or pooling",
    lambda usage: usage.transfers_blocks and _has_other_blocks(usage),
    "Remove --kv-cache-dtype if it is given, or else --kv-transfer-config.",
)
KV_TRANSFER = _feature(
    Ability.KV_TRANSFER,
    "vLLM's other KV connectors, and KV offloading",
    lambda usage: usage.transfers_cache and not usage.transfers_blocks,
    "Remove --kv-offloading-size. In --kv-transfer-config, name NixlConnector alone, with "
    "neither push mode nor bidirectional_kv_xfer.",
)
WATERMARKS = _feature(
    Ability.WATERMARKS,
    "watermarking",
    lambda usage: usage.has_watermarks,
    "Remove --watermark-config.",
)
SHARDED_SAMPLING = _feature(
    Ability.SHARDED_SAMPLING,
    "batch-sharded sampling",
    lambda usage: usage.has_sharded_sampling,
    "Remove --enable-batch-sharded-sampling.",
)
FLOAT64_NOISE = _feature(
    Ability.FLOAT64_NOISE,
    "sampling noise in float64",
    lambda usage: usage.has_float64_noise,
    "Remove --use-fp64-gumbel.",
)
GRAPHS = _feature(
    Ability.GRAPHS, "decode graphs", lambda usage: usage.has_graphs, "Pass --enforce-eager."
)
GRAPHS_WITH_DRAFTS = _feature(
    Ability.GRAPHS_WITH_DRAFTS,
    "graphs together with speculation",
    lambda usage: usage.has_graphs and usage.drafts is not None,
    "Pass --enforce-eager.",
)
GRAPHS_WITH_LAUNCH_MODES = _feature(
    Ability.GRAPHS_WITH_LAUNCH_MODES,
    "graphs together with TASK_QUEUE_ENABLE=2 or ASCEND_LAUNCH_BLOCKING=1",
    lambda usage: usage.has_graphs and usage.has_launch_mode,
    "Unset that variable, or HWPLUGIN_ASCEND_GRAPHS.",
)

# Layouts
PARALLEL = _feature(Ability.PARALLEL, "tensor, pipeline, data and expert parallelism")
STAGES_AND_ENGINES = _feature(
    Ability.STAGES_AND_ENGINES,
    "several pipeline stages, or data-parallel engines that share their experts",
    lambda usage: usage.pp > 1 or (usage.dp > 1 and usage.has_experts),
    "Remove -pp and -dp, and use -tp or more replicas.",
)
NODES = _feature(Ability.NODES, "several nodes, Ray and Slurm")
DCP = _feature(
    Ability.DCP,
    "decode context parallelism for MLA and sparse MLA",
    lambda usage: usage.dcp > 1 and usage.is_mla,
    "Remove -dcp.",
)
DCP_WITHOUT_MLA = _feature(
    Ability.DCP_WITHOUT_MLA,
    "decode context parallelism for models without MLA",
    lambda usage: usage.dcp > 1 and not usage.is_mla,
    "Remove -dcp.",
)
VLLM_ALL_TO_ALL_MERGE = _feature(
    Ability.VLLM_ALL_TO_ALL_MERGE,
    "vLLM's own all-to-all DCP merge",
    lambda usage: usage.dcp > 1 and (usage.dcp_merge, usage.dcp_comm_backend) == ("vllm", "a2a"),
    "Unset HWPLUGIN_DCP_MERGE, or pass --dcp-comm-backend ag_rs.",
)
PCP = _feature(
    Ability.PCP, "prefill context parallelism", lambda usage: usage.pcp > 1, "Remove -pcp."
)
EPLB = _feature(
    Ability.EPLB, "expert load balancing", lambda usage: usage.has_eplb, "Remove --enable-eplb."
)
GPU_EXPERT_TRANSPORTS = _feature(
    Ability.GPU_EXPERT_TRANSPORTS,
    "vLLM's GPU transports for experts",
    _moves_experts_over_gpu_links,
    "Remove --all2all-backend, and the communicator from --eplb-config.",
)
ELASTIC_EP = _feature(
    Ability.ELASTIC_EP,
    "elastic expert parallelism and micro-batching",
    lambda usage: usage.has_elastic_ep or usage.has_micro_batches,
    "Remove --enable-elastic-ep, --enable-dbo and --ubatch-size.",
)

# Kernels and sizes
TRITON_MLA = _feature(
    Ability.TRITON_MLA,
    "our Triton MLA kernels",
    lambda usage: usage.is_mla and usage.mla_kernels == "triton",
    "Unset HWPLUGIN_MLA_BACKEND, or set it to torch.",
)
VLLM_ATTENTION = _feature(
    Ability.VLLM_ATTENTION,
    "vLLM's own attention backends",
    lambda usage: usage.names_attention_backend or (usage.is_mla and usage.mla_kernels == "vllm"),
    "Remove --attention-backend, and do not set HWPLUGIN_MLA_BACKEND to vllm.",
)
# The table shows Ascend's limits. A refusal goes by those of the chip at hand.
OTHER_BLOCK_SIZE = _other_block_size(ascend.BLOCK_SIZE)
MANY_REQUESTS = _many_requests(ascend.MAX_REQUESTS)
LONG_CONTEXT = _long_context(ascend.MAX_CONTEXT)
_SIZES = (OTHER_BLOCK_SIZE, MANY_REQUESTS, LONG_CONTEXT)

FEATURES = tuple(value for value in list(globals().values()) if isinstance(value, Feature))
# Kept for callers of an earlier release. Nothing is refused by a flag's name.
BY_FLAG = (LORA, SLEEP, ELASTIC_EP, KV_TRANSFER, VLLM_ATTENTION, SHARDED_SAMPLING, WATERMARKS)


def used_by(usage: Usage, features: Iterable[Feature] = FEATURES) -> list[Feature]:
    return [feature for feature in features if feature.is_used and feature.is_used(usage)]


def refused(usage: Usage, chip: Chip) -> list[Feature]:
    """The planner and the engine both refuse by this, and by nothing else of the table."""
    lacking = [one for one in used_by(usage) if one.is_refused_by(chip) and one not in _SIZES]
    return lacking + used_by(usage, _beyond(chip.limits))
