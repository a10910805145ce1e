"""The bytes and the arithmetic that a layer asks of one device."""

from dataclasses import dataclass

from hwplugin.topology.case import BLACKWELL, BYTE_BITS, FP8_TRITON_CAPABILITY, Case
from hwplugin.topology.estimates.cache import entry_bytes
from hwplugin.topology.estimates.weights import LayerWeights
from hwplugin.topology.models.model import Cache, CacheKind, Experts, Layer, Split
from hwplugin.topology.models.quantisation import Format, Scheme

FLOPS_PER_PRODUCT = 2
EXPANDED_MLA_WIDTH = 320  # of a head's key and value, as dense MLA expands them for a prompt
INDEX_QUERIES = "indexer.wq_b"
_FP8_FORMATS = (Format.FP8, Format.BLOCK_FP8, Format.MXFP8)
_INT8_FORMATS = (Format.DYNAMIC_W8A8, Format.W4A8)


@dataclass(frozen=True)
class Reading:
    """What one query does with one cache of one layer."""

    cache: Cache
    entry_bytes: int
    decode_flops: float  # for each entry
    prompt_flops: float
    merged_bytes: float  # that DCP sends each way

    def entries(self, context: float) -> float:
        cache = self.cache
        if cache.kind is CacheKind.STATE:
            return 1
        kept = min(context, cache.window or context, cache.entries_read or context)
        return kept / cache.tokens_per_entry


@dataclass(frozen=True)
class LayerWork:
    """Arithmetic is in operations at the 16-bit rate, so a product in 8 bits counts half."""

    dense_bytes: int
    dense_flops: float  # of one token
    widens_dense: bool
    experts: Experts | None
    widens_experts: bool
    local_experts: int
    expert_bytes: float  # of one expert
    expert_flops: float  # of one token in one expert
    readings: tuple[Reading, ...]
    reductions: int  # over the TP ranks


def layer_work(case: Case, layer: Layer, weights: LayerWeights) -> LayerWork:
    experts = layer.experts
    local = case.local_experts(experts) if experts else 0
    of_experts = case.as_held(experts.scheme) if experts else None
    rows = sum(one.split is Split.ROW and not one.is_shared_expert for one in layer.matrices)
    return LayerWork(
        dense_bytes=weights.dense_bytes,
        dense_flops=FLOPS_PER_PRODUCT
        * sum(count / speed_up(case, scheme) for scheme, count in weights.by_scheme),
        widens_dense=any(_is_widened(case, scheme) for scheme, _ in weights.by_scheme),
        experts=experts,
        widens_experts=_is_widened(case, of_experts),
        local_experts=local,
        expert_bytes=weights.expert_bytes / (local or 1),
        expert_flops=FLOPS_PER_PRODUCT * weights.expert_parameters / speed_up(case, of_experts),
        readings=tuple(_reading(case, layer, cache) for cache in layer.caches),
        reductions=(rows + bool(experts)) * (case.layout.tp > 1),
    )


def speed_up(case: Case, held: Scheme | None) -> int:
    """Of a product over one in 16 bits. Weights that the device must widen first give none."""
    if held is None:
        return 1
    if held.format in _INT8_FORMATS:
        return 2
    if held.format in _FP8_FORMATS:
        return 2 if (case.capability or 0) >= FP8_TRITON_CAPABILITY else 1
    if (case.generation or 0) < BLACKWELL:
        return 1
    # MXFP4 weights meet activations in 8 bits.
    return {Format.NVFP4: 4, Format.MXFP4: 2}.get(held.format, 1)


def _is_widened(case: Case, held: Scheme | None) -> bool:
    return held is not None and held.bits < BYTE_BITS and speed_up(case, held) == 1


def _reading(case: Case, layer: Layer, cache: Cache) -> Reading:
    layout = case.layout
    heads = case.model.heads / layout.tp
    decode = prompt = heads * cache.width
    merged = heads * (layout.dcp - 1) * cache.width * case.dtype_bytes
    if cache.kind is CacheKind.LATENT:
        decode *= 2  # an entry is both key and value
        prompt = decode if cache.entries_read else heads * EXPANDED_MLA_WIDTH
    elif cache.kind is CacheKind.INDEX:
        # Every rank scores a decode step's rows, and its own share of a prompt's.
        decode = sum(one.outputs for one in layer.matrices if one.name.endswith(INDEX_QUERIES))
        prompt = decode / layout.tp
        merged = 0
    elif cache.kind is CacheKind.STATE:
        decode = prompt = cache.width / layout.tp
        merged = 0
    return Reading(
        cache,
        entry_bytes(case, cache),
        decode_flops=FLOPS_PER_PRODUCT * decode * layout.dcp,
        prompt_flops=FLOPS_PER_PRODUCT * prompt,
        merged_bytes=merged,
    )
