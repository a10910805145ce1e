"""Where a device's memory goes, and how much context the rest holds."""

import bisect
import math
from dataclasses import dataclass

from hwplugin import moved
from hwplugin.hardware.dispatch import Buffer
from hwplugin.topology.case import Case
from hwplugin.topology.estimates import scratch
from hwplugin.topology.estimates.cache import Paging, paging
from hwplugin.topology.estimates.overhead import overhead_bytes
from hwplugin.topology.estimates.weights import LayerWeights, stage_bytes
from hwplugin.topology.machines.devices import GIB, Device
from hwplugin.topology.models.model import Stage
from hwplugin.topology.serving.options import LONGEST_THAT_FITS

USEFUL_CONTEXT = 4096  # a layout that holds less does not fit, unless less was asked for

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
    factor = case.options.default_batch_factor
    if device.memory_gib >= 160:
        return factor * 16_384
    return factor * (8192 if _has_large_batches(device) else 2048)


def batch_requests(case: Case, device: Device) -> int:
    """Likewise."""
    usual = 1024 if _has_large_batches(device) else 256
    return case.options.max_num_seqs or case.options.default_batch_factor * usual


def _has_large_batches(device: Device) -> bool:
    return device.memory_gib >= 70 and "a100" not in device.name


def dispatch_buffer(case: Case, device: Device) -> Buffer | None:
    return scratch.dispatch_buffer(case, batch_requests(case, device))


def most_context(case: Case) -> int:
    context = case.model.context
    if case.allows_long_context:
        context = max(context, case.options.max_model_len or 0)
    if most := case.chip.limits.most_context:
        return min(context, most * case.layout.dcp)
    return context


def estimate_memory(
    case: Case, device: Device, stages: list[Stage], layers: list[LayerWeights], workers: int
) -> Memory:
    """`workers` are all those of a node, which on host share its memory."""
    total = int(device.memory_gib * GIB) // (workers if case.hardware.memory.is_shared else 1)
    tokens = batch_tokens(case, device)
    offload = int(case.options.cpu_offload_gb * GIB)
    budget = _budget(case, total)
    buffer = dispatch_buffer(case, device)
    overhead = overhead_bytes(case, device, tokens, min(tokens, batch_requests(case, device)))
    overhead += buffer.device_bytes if buffer else 0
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
