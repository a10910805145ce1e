"""What vLLM 0.35.0's NIXL connector asks of one engine, and of a prefill and a decode engine."""

from collections.abc import Iterator, Mapping

from hwplugin.topology.case import Case, Problem
from hwplugin.topology.models.model import CacheKind
from hwplugin.topology.serving.options import PLAIN_CACHES
from hwplugin.topology.serving.transfer import BLOCK_SIZE, uses_host_buffer

PULLING_CONNECTORS = ("NixlConnector", "NixlPullConnector")
NIXL_CONNECTORS = (*PULLING_CONNECTORS, "NixlPushConnector")
_EXTRA = "kv_connector_extra_config"
_WITHOUT_GROUPS = "--disable-hybrid-kv-cache-manager"
_DRAFTS_WITHOUT_CACHE = ("", "ngram", "ngram_gpu", "suffix")
_HASHED_DRAFT_KEYS = ("model", "revision", "code_revision")

Settings = Mapping[str, object]


def check_connector(case: Case) -> Iterator[Problem]:
    """What stops one engine from starting, whatever its peer."""
    layout, model = case.layout, case.model
    connectors = _connectors(case.options.kv_transfer_config or {})
    # A class from another module may have one of these names, and rules of its own.
    own = [
        one
        for one in connectors
        if one.get("kv_connector") in NIXL_CONNECTORS and not one.get("kv_connector_module_path")
    ]
    if layout.pp > 1 and own:
        faults = {
            "on the decode side": any(one.get("kv_role") != "kv_producer" for one in own),
            "with bidirectional_kv_xfer": any(
                _extra(one).get("bidirectional_kv_xfer") for one in own
            ),
            "for a model with linear attention": model.is_hybrid,
            "in pull mode for MLA with sliding windows": (
                model.is_mla
                and any(cache.window for cache in model.caches)
                and _has_groups(case)
                and any(map(_pulls, own))
            ),
        }
        if where := next((text for text, holds in faults.items() if holds), None):
            message = f"NIXL takes no pipeline {where}, and PP is {layout.pp}. Pass -pp 1."
            yield Problem("transfer_pipeline", message)
    if layout.dcp > 1 and any(one.get("kv_connector") in PULLING_CONNECTORS for one in connectors):
        if not model.is_mla:
            yield Problem("transfer_dcp", "NIXL takes DCP only with MLA. Pass -dcp 1.")
        elif layout.dcp != layout.tp:
            message = f"NIXL needs DCP {layout.dcp} to be 1 or to equal TP {layout.tp}."
            yield Problem("transfer_dcp", f"{message} Pass -dcp 1 or -dcp {layout.tp}.")


def _connectors(config: Settings) -> list[Settings]:
    if config.get("kv_connector") != "MultiConnector":
        return [config]
    children = _extra(config).get("connectors")
    return [one for one in children if isinstance(one, dict)] if isinstance(children, list) else []


def _pulls(config: Settings) -> bool:
    name = config.get("kv_connector")
    is_switched = name == "NixlConnector" and _extra(config).get("transfer_mode") == "push"
    return name in PULLING_CONNECTORS and not is_switched


def _extra(config: Settings) -> Settings:
    extra = config.get(_EXTRA)
    return extra if isinstance(extra, dict) else {}


def check_pair(prefill: Case, decode: Case) -> list[Problem]:
    """The broken rules and the warnings. Each case has the flags of its role's transfer."""
    found = [*check_connector(prefill), *check_connector(decode)]
    for rule in (_model, _types, _kernels, _ranks, _blocks, _drafts, _states):
        found += rule(prefill, decode)
    return list(dict.fromkeys(found))


def _unequal(rule: str, what: str, prefill: object, decode: object, remedy: str) -> list[Problem]:
    message = f"Both roles need the same {what}: prefill has {prefill}, and decode {decode}."
    return [Problem(rule, f"{message} {remedy}")] if prefill != decode else []


def _model(prefill: Case, decode: Case) -> Iterator[Problem]:
    model, other = prefill.model, decode.model
    if model.is_pooling or model.is_encoder_decoder or prefill.options.runner == "pooling":
        message = "Only a decoder that writes tokens can hand its cache over. Serve plain replicas."
        yield Problem("pair_model", message)
    if (len(model.layers), set(model.caches)) != (len(other.layers), set(other.caches)):
        message = "The roles' layers or caches differ. Give both the same --hf-overrides."
        yield Problem("pair_model", message)


def _types(prefill: Case, decode: Case) -> Iterator[Problem]:
    """The handshake hashes them as they are spelled, so `auto` does not equal `bfloat16`."""
    yield from _unequal("pair_dtype", "dtype", prefill.dtype, decode.dtype, "Pass one --dtype.")
    caches = (prefill.cache_dtype, decode.cache_dtype)
    yield from _unequal("pair_cache", "cache type", *caches, "Pass one --kv-cache-dtype.")
    if prefill.hardware is decode.hardware:
        return
    between = f"between {prefill.backend} and {decode.backend}"
    if quantised := [cache for cache in caches if cache not in PLAIN_CACHES]:
        message = f"A cache of {quantised[0]} cannot pass {between}, which scale it differently."
        yield Problem("pair_cache", f"{message} Pass --kv-cache-dtype {prefill.dtype}.")
    if prefill.model.is_sparse:
        message = f"Sparse MLA's cache cannot pass {between}, whose indexers keep other formats."
        yield Problem("pair_cache", f"{message} Put both roles on one vendor's devices.")


def _kernels(prefill: Case, decode: Case) -> Iterator[Problem]:
    """The handshake hashes the attention backend's name, except in our own block format."""
    if uses_host_buffer(prefill.backend, decode.backend):
        return
    names = {case.options.attention_backend.upper() for case in (prefill, decode)}
    remedy = "Pass one --attention-backend that both cards have."
    if "AUTO" in names and (len(names) > 1 or prefill.generation != decode.generation):
        message = "The roles may choose different attention backends, which NIXL refuses."
        yield Problem("pair_attention", f"{message} {remedy}", is_warning=True)
    elif len(names) > 1:
        given = (prefill.options.attention_backend, decode.options.attention_backend)
        yield from _unequal("pair_attention", "attention backend", *given, remedy)


def _ranks(prefill: Case, decode: Case) -> Iterator[Problem]:
    sends, takes = prefill.layout.tp, decode.layout.tp
    sizes = f"prefill has TP {sends}, and decode TP {takes}"
    wider, narrower = max(sends, takes), min(sends, takes)
    if wider % narrower:
        message = f"One role's TP must divide the other's: {sizes}"
        remainder = f"{wider} % {narrower} = {wider % narrower}"
        yield Problem("pair_tp", f"{message} ({remainder}). Change one -tp.")
    if prefill.layout.pp > 1 and max(prefill.layout.dcp, decode.layout.dcp) > 1:
        message = f"NIXL cannot read from prefill's PP {prefill.layout.pp} if either role has DCP."
        yield Problem("pair_pipeline", f"{message} Give prefill -pp 1, or both -dcp 1.")
    model = prefill.model
    heads = max((c.heads for c in model.caches if c.kind is CacheKind.KEYS_AND_VALUES), default=0)
    if model.is_mla or not heads:
        return
    if sends > max(takes, heads) and not model.is_hybrid:
        message = f"NIXL cannot gather from ranks that hold copies of the {heads} KV heads: {sizes}"
        yield Problem("pair_tp", f"{message}. Give prefill at most -tp {max(takes, heads)}.")
    if decode.cache_dtype.startswith("nvfp4") and min(sends, heads) != min(takes, heads):
        message = f"Most kernels' NVFP4 cache cannot be split by head: {sizes}. Give both one -tp."
        yield Problem("pair_tp", message, is_warning=True)


def _blocks(prefill: Case, decode: Case) -> Iterator[Problem]:
    if _has_groups(prefill) != _has_groups(decode):
        message = f"Only one role has a hybrid cache manager. Pass {_WITHOUT_GROUPS} to both."
        yield Problem("pair_blocks", message)
    has_buffer = uses_host_buffer(prefill.backend, decode.backend)
    usual = BLOCK_SIZE if has_buffer else None
    sent, taken = (case.options.block_size or usual for case in (prefill, decode))
    remedy = "Give both one --block-size."
    if sent == taken:
        return
    if not (sent and taken):
        message = "One role's kernel chooses its block size, which NIXL may not map to the other's."
        yield Problem("pair_blocks", f"{message} {remedy}", is_warning=True)
        return
    faults = {
        "through a host buffer": has_buffer,
        "under DCP": prefill.layout.dcp > 1 or decode.layout.dcp > 1,
        "unless decode's is a multiple of prefill's": taken % sent,
        "from a wider TP": prefill.layout.tp > decode.layout.tp and not prefill.model.is_mla,
    }
    if where := next((text for text, holds in faults.items() if holds), None):
        message = f"NIXL cannot turn blocks of {sent} tokens into blocks of {taken} {where}."
        yield Problem("pair_blocks", f"{message} {remedy}")


def _has_groups(case: Case) -> bool:
    return case.has_cache_groups and _WITHOUT_GROUPS not in case.options.flags


def _drafts(prefill: Case, decode: Case) -> Iterator[Problem]:
    """A draft model's layers are sent with the others. The number of drafts may differ."""
    remedy = "Give both one --speculative-config; only num_speculative_tokens may differ."
    yield from _unequal("pair_drafts", "draft model", _drafter(prefill), _drafter(decode), remedy)
    is_resharded = (
        prefill.layout.tp > decode.layout.tp or max(prefill.layout.dcp, decode.layout.dcp) > 1
    )
    has_own_drafter = _drafter(decode) != "none" and not decode.options.has_drafts
    if decode.model.is_mla and has_own_drafter and is_resharded:
        message = (
            "Unless the draft model has MLA too, NIXL refuses it under DCP and from a wider TP. "
            "Pass -dcp 1, and give decode at least prefill's -tp."
        )
        yield Problem("pair_drafts", message, is_warning=True)


def _drafter(case: Case) -> str:
    options = case.options
    if options.speculative_config in _DRAFTS_WITHOUT_CACHE:
        return "none"
    method = "mtp" if options.has_drafts else options.speculative_config
    given = [options.draft_options.get(key) for key in _HASHED_DRAFT_KEYS]
    if (cache := options.draft_options.get("kv_cache_dtype")) != options.kv_cache_dtype:
        given.append(cache)
    return " ".join([method, *(str(value) for value in given if value)])


def _states(prefill: Case, decode: Case) -> Iterator[Problem]:
    if not prefill.model.is_hybrid:
        return
    remedy = "With linear attention, give both one -dcp."
    yield from _unequal("pair_states", "DCP", prefill.layout.dcp, decode.layout.dcp, remedy)
    if not (_has_groups(prefill) and _has_groups(decode)):
        message = (
            "Linear attention's states are sent only by vLLM's hybrid cache manager, which a role "
            f"lacks. Serve plain replicas, or use a backend that has it, without {_WITHOUT_GROUPS}."
        )
        yield Problem("pair_states", message)
    message = "NIXL sends linear attention's states only with VLLM_SSM_CONV_STATE_LAYOUT=DS."
    yield Problem("pair_states", f"{message} Set it on every node.", is_warning=True)
    if prefill.layout.tp != decode.layout.tp:
        message = "With unequal TP, the pages of linear attention differ, and NIXL may refuse them."
        yield Problem("pair_tp", f"{message} Pass --no-enable-prefix-caching.", is_warning=True)
