"""Puts a model's config and the flags to the capability table, as the engine does vLLM's config."""

from types import MappingProxyType

from hwplugin import envs
from hwplugin.topology import support
from hwplugin.topology.case import Case, Problem
from hwplugin.topology.checks import merges
from hwplugin.topology.checks.formats import check_formats
from hwplugin.topology.models import converted, modelslim
from hwplugin.topology.serving.options import (
    DEFAULT_DRAFT_SAMPLING,
    LONGEST_THAT_FITS,
    PLAIN_CACHES,
)
from hwplugin.topology.serving.transfer import takes_block_format
from hwplugin.topology.usage import (
    DEFAULT_ALL_TO_ALL,
    DUMMY_WEIGHTS,
    INT8_CACHE,
    Drafts,
    Usage,
    Weights,
    has_launch_mode,
)

# vLLM replaces these with its default. Only on B200 and B300 nodes does `auto` mean another.
_DEFAULT_ALL_TO_ALL_NAMES = ("auto", "naive", "pplx")
# With `auto`, vLLM takes a type that the chip has.
_HALF_TYPES = MappingProxyType({"half": "float16", "float16": "float16", "bfloat16": "bfloat16"})


def check_backend(case: Case) -> list[Problem]:
    problems = [
        Problem("backend", f"{feature.refusal(case.backend, case.chip)} {feature.remedy}")
        for feature in support.refused(usage_of(case), case.chip)
    ]
    problems += check_formats(case)
    if refusal := case.chip.missing_opt_in(case.options.environment):
        problems.append(Problem("backend", str(refusal)))
    if case.converts and (cause := converted.load_format_objection(case.options.load_format)):
        problems.append(Problem("backend", f"{cause} {modelslim.LOAD_FORMAT_REMEDY}"))
    if case.model.quantisation != modelslim.METHOD or support.MODELSLIM.is_refused_by(case.chip):
        return problems
    if cause := case.model.objection:
        problems.append(Problem("backend", f"{cause} {modelslim.REMEDY}"))
    if cause := modelslim.load_format_objection(case.options.load_format):
        problems.append(Problem("backend", f"{cause} {modelslim.LOAD_FORMAT_REMEDY}"))
    return problems


def check_merge(case: Case, ranks_on_a_node: int) -> list[Problem]:
    cause = merges.objection(usage_of(case), ranks_on_a_node)
    return [Problem("backend", f"{cause} {merges.REMEDY}")] if cause else []


def usage_of(case: Case) -> Usage:
    model = case.model
    options = case.options
    # With no --max-model-len, the judge says which one the layout needs, and a plan sets it.
    asked = options.max_model_len or 0
    return Usage(
        is_mla=model.is_mla,
        is_sparse=model.is_sparse,
        has_our_indexer=case.has_our_indexer,
        has_uneven_heads=model.has_uneven_heads,
        has_alibi=model.has_alibi,
        has_images=case.takes_media,
        has_two_way_images=model.has_two_way_images and case.takes_media,
        has_experts=model.experts is not None,
        is_hybrid=model.is_hybrid,
        has_delta_net=model.architecture in support.DELTA_NET_ARCHITECTURES,
        is_encoder_decoder=model.is_encoder_decoder,
        is_pooling=_is_pooling(case),
        weights=_weights(case),
        overflows_float16=model.overflows_float16,
        is_float32=case.dtype_bytes > 2,
        half_type=_HALF_TYPES.get(options.dtype),
        has_quantised_cache=case.cache_dtype not in PLAIN_CACHES,
        has_int8_cache=case.cache_dtype == INT8_CACHE,
        block_size=options.block_size,
        max_model_len=model.context if asked == LONGEST_THAT_FITS else asked,
        max_num_seqs=options.max_num_seqs or 0,
        drafts=_drafts(case),
        has_graphs=case.wants_graphs and not _is_pooling(case),
        has_lora=options.enable_lora,
        replays_states=options.use_replayssm,
        has_sleep_mode=options.enable_sleep_mode,
        offloads_weights=bool(options.cpu_offload_gb or options.offload_group_size),
        transfers_cache=bool(options.kv_transfer_config is not None or options.kv_offloading_size),
        transfers_blocks=not options.kv_offloading_size
        and takes_block_format(options.kv_transfer_config, case.backend),
        has_watermarks=options.watermark_config is not None,
        has_float64_noise=options.use_fp64_gumbel,
        has_sharded_sampling=options.enable_batch_sharded_sampling,
        names_attention_backend=options.attention_backend.lower() != "auto",
        pp=case.layout.pp,
        dp=case.layout.dp,
        dcp=case.layout.dcp,
        dcp_comm_backend=options.dcp_comm_backend or model.family.dcp_comm_backend,
        has_eplb=case.layout.eplb,
        eplb_communicator=options.eplb_communicator,
        all2all_backend=_all_to_all(options.all2all_backend),
        has_micro_batches=options.has_micro_batches,
        mla_kernels=envs.MLA_BACKEND.under(options.environment).get(),
        dcp_merge=envs.DCP_MERGE.under(options.environment).get(),
        has_launch_mode=has_launch_mode(options.environment),
    )


def _is_pooling(case: Case) -> bool:
    if case.options.runner != "auto":
        return case.options.runner == "pooling"
    return case.options.convert not in ("auto", "none") or case.model.is_pooling


def _all_to_all(name: str) -> str:
    return DEFAULT_ALL_TO_ALL if name in _DEFAULT_ALL_TO_ALL_NAMES else name


def _weights(case: Case) -> Weights:
    model = case.model
    if not model.quantisation:
        return Weights.PLAIN
    if model.quantisation == modelslim.METHOD:
        # vLLM alone ignores the format for dummy weights. Our own layers make them in it.
        is_ignored = case.options.load_format == DUMMY_WEIGHTS and case.hardware.has_vllms_kernels
        return Weights.PLAIN if is_ignored else Weights.MODELSLIM
    return model.weights


def _drafts(case: Case) -> Drafts | None:
    options = case.options
    if not options.speculative_config:
        return None
    given = options.draft_options
    differs = any(given.get(key, usual) != usual for key, usual in DEFAULT_DRAFT_SAMPLING.items())
    shares_index = given.get("index_share_for_mtp_iteration")
    if shares_index is None:
        shares_index = case.model.drafts_share_an_index
    has_several_modules = (
        options.has_drafts
        and len(case.model.draft_layers) > 1
        and given.get("num_speculative_tokens") != 1
        and not shares_index
    )
    return Drafts(
        method="mtp" if options.has_drafts else options.speculative_config,
        has_several_modules=has_several_modules,
        has_own_sampling=differs or options.enable_trace_replay,
    )
