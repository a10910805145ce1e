"""What a token and a request cost in one device's cache, by vLLM's paging."""

from collections import Counter
from dataclasses import dataclass

from hwplugin.topology.case import HOPPER, WORKSTATION_BLACKWELL, Case, round_up
from hwplugin.topology.models.model import SCALE_BYTES, Cache, CacheKind, Stage
from hwplugin.topology.models.quantisation import ceil_div
from hwplugin.topology.serving.options import PACKED_ON_SM120, PLAIN_CACHES, SPARSE_NVFP4_CACHE
from hwplugin.topology.usage import INT8_CACHE

DEFAULT_BLOCK_SIZE = 64
HYBRID_MLA_BLOCK_MULTIPLE = 128
PACKED_FP8_BYTES, PACKED_NVFP4_BYTES = 656, 352  # of fp8_ds_mla or int8, and of nvfp4_ds_mla
STATE_PAGES = 2  # of a request, with prefix caching. Each draft token takes one more
PADS_TO_THE_LARGER_GROUP_BELOW = 1.5


def entry_bytes(case: Case, cache: Cache) -> int:
    """Of one token, compressed entry or state, in one layer."""
    dtype, tp = case.cache_dtype, case.layout.tp
    if cache.kind is CacheKind.PACKED:
        return cache.width
    if cache.kind is CacheKind.INDEX:
        is_plain = not case.hardware.has_fp8_caches or case.dtype_bytes > 2
        return cache.width * case.dtype_bytes if is_plain else cache.width + SCALE_BYTES
    if cache.kind is CacheKind.STATE:
        return ceil_div(cache.width, tp)
    if cache.entries_read:  # sparse MLA, whose backend chooses the format
        if dtype == SPARSE_NVFP4_CACHE:
            return PACKED_NVFP4_BYTES
        if (
            dtype in ("fp8_ds_mla", INT8_CACHE)
            or (case.generation == WORKSTATION_BLACKWELL and dtype in PACKED_ON_SM120)
            or (case.generation == HOPPER and dtype == "fp8")
        ):
            return PACKED_FP8_BYTES
    value_bytes = 1 if dtype not in PLAIN_CACHES else case.dtype_bytes if dtype == "auto" else 2
    return max(1, cache.heads // tp) * cache.width * value_bytes


@dataclass(frozen=True)
class Group:
    """Layers whose blocks a request takes together."""

    block_bytes: int
    block_tokens: int  # 0 for states
    window: int


@dataclass(frozen=True)
class Paging:
    """Of one pipeline stage."""

    token_bytes: int
    groups: tuple[Group, ...]
    pool_block_bytes: int
    dcp: int
    tokens_in_flight: int
    draft_tokens: int = 0

    def request_bytes(self, tokens: int) -> int:
        return sum(group.block_bytes * self._blocks(group, tokens) for group in self.groups)

    def _blocks(self, group: Group, tokens: int) -> int:
        if not group.block_tokens:
            return STATE_PAGES + self.draft_tokens
        if group.window:
            kept = min(group.window - 1 + self.tokens_in_flight, tokens)
            return ceil_div(kept, group.block_tokens) + 1
        return ceil_div(ceil_div(tokens, self.dcp), group.block_tokens)


def paging(case: Case, stage: Stage, batch_tokens: int) -> Paging:
    model = case.model
    frees_windows = case.has_cache_groups and not model.has_chunked_attention
    block = case.options.block_size or case.chip.limits.block_size or DEFAULT_BLOCK_SIZE
    layers: Counter[tuple[float, int]] = Counter()  # by bytes of a token and window
    states: Counter[int] = Counter()
    for kind, count in stage.layers:
        for cache in model.kinds[kind].caches:
            size = entry_bytes(case, cache)
            if cache.kind is CacheKind.STATE:
                states[size] += count
            else:
                layers[size / cache.tokens_per_entry, cache.window * frees_windows] += count
    token_bytes = int(sum(size * count for (size, _), count in layers.items()))
    is_packed = any(cache.kind is CacheKind.PACKED for cache in model.caches)
    if is_packed or len({window for _, window in layers}) + len(states) < 2:
        groups = [Group(int(size * n * block), block, w) for (size, w), n in layers.items()]
        groups += [Group(size * count, 0, 0) for size, count in states.items()]
        pool_block = sum(group.block_bytes for group in groups if not group.window)
    else:
        multiple = max(block, HYBRID_MLA_BLOCK_MULTIPLE) if model.is_mla else block
        groups, pool_block = _equal_pages(layers, states, multiple)
    in_flight = (case.layout.pp + 1) * batch_tokens
    drafts = case.options.draft_tokens
    return Paging(token_bytes, tuple(groups), pool_block or 1, case.layout.dcp, in_flight, drafts)


def _equal_pages(
    layers: Counter[tuple[float, int]], states: Counter[int], block: int
) -> tuple[list[Group], int]:
    """Unlike layers share a pool by having pages of one size, in groups of as many layers."""
    widest = int(max(size for size, _ in layers))
    page = round_up(max(states, default=1), widest * block)
    counts = [*layers.values(), *states.values()]
    is_close = max(counts) < min(counts) * PADS_TO_THE_LARGER_GROUP_BELOW
    group_size = max(counts) if is_close else min(counts)
    groups = [Group(page * round_up(count, group_size), 0, 0) for count in states.values()]
    for (size, window), count in layers.items():
        tokens = page // (int(size) if widest % size == 0 else widest)
        groups.append(Group(page * round_up(count, group_size), tokens, window))
    return groups, page * group_size
