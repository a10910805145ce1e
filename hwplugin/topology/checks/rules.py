"""The rules by which vLLM 0.35.0 and our backends refuse a layout."""

from collections.abc import Iterator
from dataclasses import replace

from hwplugin import envs
from hwplugin.topology.case import (
    AMPERE,
    FP8_TRITON_CAPABILITY,
    HOPPER,
    VOCAB_PADDING,
    WORKSTATION_BLACKWELL,
    Case,
    Problem,
)
from hwplugin.topology.checks.features import check_backend as check_backend
from hwplugin.topology.checks.pairs import check_connector
from hwplugin.topology.checks.shard_rules import SLOW_KERNEL, quantised_shards
from hwplugin.topology.models.model import CacheKind, Count, Split
from hwplugin.topology.models.quantisation import Format
from hwplugin.topology.serving.options import FP8_CACHES, LONGEST_THAT_FITS

# Of FlashMLA's sparse kernel with an FP8 cache under DCP.
SPARSE_FP8_HEADS_BELOW, SPARSE_FP8_GATHERED_HEADS = 32, 128
NEEDS_HWPLUGIN = "needs_hwplugin"
CUDA_BLOCK_MULTIPLE = 16
_CHECKED_WHEN_BUILT = ("heads", "kv_heads", "mamba")
_FORMATS_WITHOUT_EPLB = (Format.INT, Format.W4A8, Format.DYNAMIC_W8A8, Format.MXFP4)
_OVERLAPPING_TRANSPORTS = ("deepep_low_latency", "deepep_high_throughput", "nixl_ep", "mooncake_ep")


def check_layout(case: Case) -> list[Problem]:
    """The broken rules and the warnings, each once."""
    found = list(_tensor_parallel(case))
    # Shards have no shape to speak of until TP divides the model.
    found = found or list(quantised_shards(case))
    for rule in (
        _experts,
        _micro_batches,
        _pipeline,
        _context_parallel,
        _sparse_attention,
        _cache_type,
        _context,
        _batch,
        check_connector,
    ):
        found += rule(case)
    return list(dict.fromkeys(found))


def _remainder(count: int, ranks: int) -> str:
    return f"{count} % {ranks} = {count % ranks}"


def _tensor_parallel(case: Case) -> Iterator[Problem]:
    model, tp = case.model, case.layout.tp
    counts = dict.fromkeys(count for kind in model.kinds for count in kind.counts)
    if model.tower and case.splits_tower:
        counts[Count("vision_heads", "heads of the vision tower", model.tower.heads)] = None
        counts[Count("vision_heads", "columns of the vision MLP", model.tower.width)] = None
    for count in counts:
        if count.count % tp == 0 or (count.may_be_copied and tp % count.count == 0):
            continue
        message = f"TP {tp} does not divide the {count.count} {count.what}"
        message += f" ({_remainder(count.count, tp)})"
        if count.may_be_copied:
            message += f", nor is it a multiple of them ({_remainder(tp, count.count)})"
        is_tower = count.rule == "vision_heads"
        message += ". --mm-encoder-tp-mode data copies the tower instead." if is_tower else "."
        yield Problem(count.rule, message, is_certain=count.rule in _CHECKED_WHEN_BUILT)
    if case.padded_vocab % tp:
        yield Problem(
            "vocab",
            f"TP {tp} does not divide the vocabulary of {model.vocab}, padded to a multiple of "
            f"{VOCAB_PADDING} ({_remainder(case.padded_vocab, tp)}).",
        )
    for kind in model.kinds:
        for matrix in kind.matrices:
            is_mlp = matrix.split is Split.ROW and matrix.name.endswith("down_proj")
            if is_mlp and matrix.inputs % case.shards(matrix):
                what = "shared expert" if matrix.is_shared_expert else "MLP"
                arithmetic = _remainder(matrix.inputs, tp)
                yield Problem(
                    "width", f"TP {tp} does not divide the {what}'s width ({arithmetic})."
                )


def _experts(case: Case) -> Iterator[Problem]:
    layout, experts = case.layout, case.model.experts
    ranks = f"TP {layout.tp} x DP {layout.dp} = {layout.expert_ranks} ranks"
    if layout.eplb and not (layout.ep and layout.expert_ranks > 1):
        yield Problem("eplb", f"EPLB needs -ep and more than one rank, and there are {ranks}.")
    if layout.redundant_experts and not layout.eplb:
        yield Problem("eplb", "Redundant experts need --enable-eplb.")
    if not experts:
        if layout.ep and not case.model.family.always_takes_ep:
            yield Problem("ep_on_dense", "EP needs a model with experts, and this one has 0.")
        return
    if not layout.ep and experts.width % layout.expert_ranks:
        yield Problem(
            "expert_width",
            f"Without EP each expert is sliced over {ranks}, which do not divide its width "
            f"({_remainder(experts.width, layout.expert_ranks)}).",
        )
    if case.model.family.needs_an_expert_a_rank and layout.tp > experts.count:
        yield Problem("experts", f"TP {layout.tp} is more than the {experts.count} experts.")
    elif layout.ep and layout.expert_ranks > experts.count + layout.redundant_experts:
        message = f"{experts.count} experts over {ranks} leave some ranks with none."
        yield Problem("experts", message, is_warning=True)
    scheme, method = experts.scheme, case.model.quantisation
    has_limit = layout.eplb and case.hardware.has_vllms_kernels  # our own layers move any format
    if has_limit and scheme and scheme.format in _FORMATS_WITHOUT_EPLB and "fp8" not in method:
        message = f"EPLB cannot move {scheme.format} experts under vLLM's default kernels."
        yield Problem("eplb", message, is_certain=False)
    total = experts.count + layout.redundant_experts
    if layout.eplb and layout.redundant_experts and total % layout.expert_ranks:
        yield Problem(
            "eplb",
            f"EPLB needs {ranks} to divide the {experts.count} + {layout.redundant_experts} "
            f"experts ({_remainder(total, layout.expert_ranks)}). "
            f"{-experts.count % layout.expert_ranks} redundant experts would do.",
        )


def _micro_batches(case: Case) -> Iterator[Problem]:
    """Other backends lack the feature altogether, and the capability table says so."""
    if not case.options.has_micro_batches or not case.hardware.has_vllms_kernels:
        return
    layout = case.layout
    overlaps_all_reduces = layout.tp > 1 and layout.dp == 1 and not layout.ep
    if not overlaps_all_reduces and case.options.all2all_backend not in _OVERLAPPING_TRANSPORTS:
        yield Problem(
            "micro_batches",
            "Micro-batches need TP without DP or EP, or else an --all2all-backend among "
            f"{', '.join(_OVERLAPPING_TRANSPORTS)}.",
        )


def _pipeline(case: Case) -> Iterator[Problem]:
    layers, pp = len(case.model.layers), case.layout.pp
    if pp > layers:
        message = f"PP {pp} is more than the {layers} layers, so a stage would have none."
        yield Problem("pipeline", message, is_certain=False)
    counts = case.layer_partition
    if counts is not None and (len(counts) != pp or sum(counts) != layers or min(counts) < 0):
        message = (
            f"{envs.VLLM_PP_LAYER_PARTITION.name} must give {pp} numbers, one for each stage, "
            f"that add up to the {layers} layers."
        )
        yield Problem("pipeline", message, is_certain=False)


def _context_parallel(case: Case) -> Iterator[Problem]:
    model, tp, dcp = case.model, case.layout.tp, case.layout.dcp
    if dcp == 1:
        return
    if tp % dcp:
        yield Problem("dcp", f"DCP {dcp} does not divide TP {tp} ({_remainder(tp, dcp)}).")
    if any(cache.window for cache in model.caches) or model.has_chunked_attention:
        message = "DCP does not work with sliding-window or chunked attention layers."
        yield Problem("dcp_window", message, is_certain=False)
    heads = [cache.heads for cache in model.caches if cache.kind is CacheKind.KEYS_AND_VALUES]
    if not heads:
        return
    kv_heads = min(heads)
    if dcp > tp // kv_heads:
        yield Problem(
            "dcp",
            f"Without MLA, DCP splits only the copies of a KV head: TP {tp} // {kv_heads} KV "
            f"heads = {tp // kv_heads}, which is less than DCP {dcp}.",
        )
    elif (group := model.heads // kv_heads) % dcp:
        message = f"DCP {dcp} does not divide the query heads of one KV head"
        yield Problem("dcp", f"{message} ({_remainder(group, dcp)}).")


def _sparse_attention(case: Case) -> Iterator[Problem]:
    if case.model.is_sparse and not case.model.is_mla and case.options.disables_mla:
        message = f"Sparse attention needs MLA. Unset {envs.VLLM_MLA_DISABLE.name}."
        yield Problem("sparse_mla", message, is_certain=False)
        return
    if case.model.is_sparse and case.layout.dcp > 1 and case.hardware.sparse_dcp_warning:
        yield Problem(SLOW_KERNEL, case.hardware.sparse_dcp_warning, is_warning=True)
    if not case.model.is_sparse or not case.hardware.has_vllms_kernels:
        return
    layout, card = case.layout, f"sm{case.capability}"
    refusal = Problem("sparse_mla", "", is_certain=False)
    heads = case.model.heads // layout.tp
    if case.lacks_vllms_sparse_backend:
        gap = f"vLLM has no sparse MLA backend for {card}"
        if case.generation != AMPERE and layout.dcp > 1:
            gap += " with DCP" + " and an fp8_e4m3 cache" * (case.generation == HOPPER)
        elif case.generation == WORKSTATION_BLACKWELL:
            gap += f" with a {case.cache_dtype} cache"
        if case.has_our_indexer and (case.generation or 0) >= AMPERE:
            message = f"{gap}, so this needs hwplugin's, which has not run on a GPU."
            yield Problem(NEEDS_HWPLUGIN, message, is_warning=True)
        else:
            yield replace(refusal, message=f"{gap}.")
    elif (
        layout.dcp > 1
        and case.generation == HOPPER
        and case.cache_dtype in FP8_CACHES
        and (heads >= SPARSE_FP8_HEADS_BELOW or heads * layout.dcp > SPARSE_FP8_GATHERED_HEADS)
    ):
        yield replace(
            refusal,
            message=f"With DCP and an FP8 cache, FlashMLA's sparse kernel takes fewer than "
            f"{SPARSE_FP8_HEADS_BELOW} heads a rank, and {SPARSE_FP8_GATHERED_HEADS} gathered: "
            f"{case.model.heads} / TP {layout.tp} = {heads}, x DCP = {heads * layout.dcp}.",
        )


def _cache_type(case: Case) -> Iterator[Problem]:
    model, cache, block = case.model, case.cache_dtype, case.options.block_size or 0
    is_cuda = case.hardware.has_vllms_kernels
    is_old_card = is_cuda and (case.capability or 0) < FP8_TRITON_CAPABILITY
    faults = {
        f"This model's attention kernel reads an FP8 cache from sm{FP8_TRITON_CAPABILITY} on, and "
        f"this is sm{case.capability}. Pass --kv-cache-dtype bfloat16.": (
            is_old_card and model.family.needs_triton_attention and cache in FP8_CACHES
        ),
        f"A cache of {cache} is for sparse MLA alone. Pass --kv-cache-dtype fp8.": (
            cache.endswith("_ds_mla") and not model.is_sparse
        ),
        "Neither MLA nor an FP8 checkpoint takes fp8_e5m2. Pass --kv-cache-dtype fp8.": (
            cache == "fp8_e5m2" and (model.is_mla or model.quantisation == "fp8")
        ),
        "No MLA kernel for a GPU takes float32. Pass --dtype bfloat16.": (
            is_cuda and model.is_mla and case.dtype_bytes > 2
        ),
        f"Attention takes blocks of a multiple of {CUDA_BLOCK_MULTIPLE} tokens "
        f"({_remainder(block, CUDA_BLOCK_MULTIPLE)}).": is_cuda and block % CUDA_BLOCK_MULTIPLE,
    }
    return (
        Problem("cache_type", text, is_certain=False) for text, holds in faults.items() if holds
    )


def _context(case: Case) -> Iterator[Problem]:
    asked, most = case.options.max_model_len or 0, case.model.context
    if asked > most:
        message = f"--max-model-len {asked} is more than the model's {most} positions."
        if case.allows_long_context:
            message += " vLLM starts, but may give nonsense or fail beyond them."
        else:
            message += (
                " --hf-overrides can extend them, and "
                f"{envs.VLLM_ALLOW_LONG_MAX_MODEL_LEN.name}=1 lifts this rule."
            )
        yield Problem("context", message, is_warning=case.allows_long_context, is_certain=False)


def _batch(case: Case) -> Iterator[Problem]:
    options = case.options
    tokens = options.max_num_batched_tokens
    requests = options.max_num_seqs
    active = options.max_num_active_seqs
    if requests and active and active > requests:
        message = f"--max-num-active-seqs {active} is more than --max-num-seqs {requests}."
        yield Problem("batch", message, is_certain=False)
    if not tokens:
        return
    if requests and tokens < requests:
        message = f"--max-num-batched-tokens {tokens} is less than --max-num-seqs {requests}."
        yield Problem("batch", message, is_certain=False)
    asked = options.max_model_len
    context = case.model.context if asked is None or asked == LONGEST_THAT_FITS else asked
    if tokens < context and not options.enable_chunked_prefill:
        message = (
            f"Without chunked prefill, --max-num-batched-tokens {tokens} must hold the whole "
            f"context of {context} tokens. Raise it, or lower --max-model-len."
        )
        yield Problem("batch", message, is_certain=False)
