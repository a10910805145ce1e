"""Where a device's memory goes, and how much context the rest holds."""

import bisect
import math
from dataclasses import dataclass

from hwplugin import moved
from hwplugin.hardware.dispatch import Buffer
from hwplugin.topology.case import Case
from hwplugin.topology.estimates import scratch
from hwplugin.topology.estimates.cache import Paging, paging
from hwplugin.topology.estimates.weights import LayerWeights, stage_bytes
from hwplugin.topology.machines.devices import GIB, Device
from hwplugin.topology.models.model import Stage
from hwplugin.topology.serving.options import LONGEST_THAT_FITS

USEFUL_CONTEXT = 4096  # a layout that holds less does not fit, unless less was asked for

# Rounded from published start-up logs. See docs/planner.md.
RUNTIME_GIB = 0.6
ACTIVATIONS_GIB, ACTIVATIONS_AT_TOKENS = 1.6, 8192
COLLECTIVES_GIB = 1.8
EXPERT_WORKSPACE_GIB = 3.4
GRAPHS_GIB = 0.3  # assumed, where graphs are ours. The figures above hold those of vLLM.
GATHERED_COPIES = 4  # of the other engines' tokens, in an expert layer under DP
LEAST_OVERHEAD, MOST_OVERHEAD = 0.4, 1.5  # of the typical figure

__getattr__ = moved.old_names(__name__)


@dataclass(frozen=True)
class Memory:
    """In bytes. The cache is that of the stage which holds the fewest requests."""

    total: int
    budget: int  # what vLLM may use of it
    weights: int  # of the fullest stage, offloaded ones included
    offloaded: int
    overhead: int
    cache: int
    token_bytes: int
    context: int  # that the figures below are for
    requests: float
    longest_context: int
    workload_requests: float  # of USEFUL_CONTEXT tokens
    shortfall: int  # above 0 where it does not fit

    @property
    def fits(self) -> bool:
        return self.shortfall <= 0

    @property
    def tokens(self) -> int:
        return int(self.requests * self.context)

    @property
    def overhead_range(self) -> tuple[float, float]:
        return self.overhead * LEAST_OVERHEAD, self.overhead * MOST_OVERHEAD


@dataclass(frozen=True)
class _Pool:
    weights: int
    free: int  # below 0 where the weights do not fit
    paging: Paging

    def requests(self, context: int) -> float:
        usable = max(0, self.free - self.free % self.paging.pool_block_bytes)
        needed = self.paging.request_bytes(context)
        return usable / needed if needed else math.inf

    def shortfall(self, context: int) -> int:
        # One block of the pool is never given out.
        return self.paging.request_bytes(context) + self.paging.pool_block_bytes - self.free


def batch_tokens(case: Case, device: Device) -> int:
    """vLLM's default for a server, unless the options name one."""
    if case.options.max_num_batched_tokens:
        return case.options.max_num_batched_tokens
    if device.memory_gib >= 160:
        return 16_384
    return 8192 if device.memory_gib >= 70 and "a100" not in device.name else 2048


def dispatch_buffer(case: Case, device: Device) -> Buffer | None:
    """For as many requests as vLLM allows a server by default, unless the options say."""
    return scratch.dispatch_buffer(
        case, case.options.max_num_seqs or (1024 if device.memory_gib >= 70 else 256)
    )


def most_context(case: Case) -> int:
    if most := case.chip.limits.most_context:
        return min(case.model.context, most * case.layout.dcp)
    return case.model.context


def estimate_memory(
    case: Case, device: Device, stages: list[Stage], layers: list[LayerWeights], workers: int
) -> Memory:
    """`workers` are all those of a node, which on host share its memory."""
    total = int(device.memory_gib * GIB) // (workers if case.hardware.memory.is_shared else 1)
    tokens = batch_tokens(case, device)
    offload = int(case.options.cpu_offload_gb * GIB)
    budget = _budget(case, total)
    buffer = dispatch_buffer(case, device)
    overhead = _overhead(case, tokens) + (buffer.device_bytes if buffer else 0)
    room = budget - overhead
    pools = []
    for stage in stages:
        weights = stage_bytes(case, stage, layers)
        free = _cache_bytes(case, stage, room - max(0, weights - offload), workers)
        pools.append(_Pool(weights, free, paging(case, stage, tokens)))

    def shortfall(context: int) -> int:
        return max(pool.shortfall(context) for pool in pools)

    longest = most = most_context(case)
    if shortfall(most) > 0:
        longest = bisect.bisect(range(1, most), 0, key=shortfall) if shortfall(1) <= 0 else 0
    asked = case.options.max_model_len
    if asked in (None, LONGEST_THAT_FITS):
        asked = None
    context = asked or longest or most
    tightest = min(pools, key=lambda pool: (pool.requests(context), pool.free))
    fullest = max(pools, key=lambda pool: pool.weights)
    return Memory(
        total=total,
        budget=budget,
        weights=fullest.weights,
        offloaded=min(offload, fullest.weights),
        overhead=overhead,
        cache=max(0, tightest.free),
        token_bytes=fullest.paging.token_bytes,
        context=context,
        requests=min(tightest.requests(context), total),
        longest_context=longest,
        workload_requests=min(pool.requests(min(context, USEFUL_CONTEXT)) for pool in pools),
        shortfall=shortfall(asked or min(most, USEFUL_CONTEXT)),
    )


def _budget(case: Case, total: int) -> int:
    use = case.hardware.memory
    if use.default_utilization is None or case.options.kv_cache_memory_bytes:
        return total
    utilization = case.options.gpu_memory_utilization or use.default_utilization
    return min(int(total * utilization), total - int(use.reserve_gib * GIB))


def _overhead(case: Case, tokens: int) -> int:
    if fixed_gib := case.hardware.memory.fixed_overhead_gib:
        return int(fixed_gib * GIB)
    has_experts = bool(case.model.experts)
    layout = case.layout
    has_vllms_workspace = has_experts and case.hardware.memory.expert_slice_tokens is None
    growing = ACTIVATIONS_GIB + EXPERT_WORKSPACE_GIB * has_vllms_workspace
    collectives = COLLECTIVES_GIB * (layout.tp > 1 or (has_experts and layout.dp > 1))
    gathered = has_experts * (layout.dp - 1) * tokens * case.model.hidden * case.dtype_bytes
    size_gib = RUNTIME_GIB + growing * tokens / ACTIVATIONS_AT_TOKENS + collectives
    size_gib += GRAPHS_GIB * case.wants_graphs
    # Attention and the experts take turns at the same memory.
    own_scratch = max(scratch.of_experts(case, tokens * layout.dp), scratch.of_prompts(case))
    return int(size_gib * GIB) + GATHERED_COPIES * gathered + own_scratch


def _cache_bytes(case: Case, stage: Stage, free: int, workers: int) -> int:
    if asked := case.options.kv_cache_memory_bytes:
        return asked if asked <= free else free - asked
    use = case.hardware.memory
    bounds = [free, int(free * use.cache_share)]
    if use.most_cache_bytes:
        bounds.append(use.most_cache_bytes // workers)
    if elements := case.chip.limits.most_cache_elements:
        layers = max(1, sum(n for kind, n in stage.layers if not case.model.kinds[kind].is_linear))
        bounds.append(layers * elements * case.dtype_bytes)
    return min(bounds)
