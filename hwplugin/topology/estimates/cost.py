"""A roofline and link model of one step. It ranks layouts, and promises no speed."""

from dataclasses import dataclass

from hwplugin.topology.case import Case
from hwplugin.topology.estimates.cache import entry_bytes
from hwplugin.topology.estimates.memory import USEFUL_CONTEXT, Memory
from hwplugin.topology.estimates.weights import LayerWeights, head_bytes
from hwplugin.topology.machines.cluster import Cluster, Reach
from hwplugin.topology.models.model import CacheKind, Layer, Split
from hwplugin.topology.serving.placement import Placement

# All assumed.
BANDWIDTH_REACHED, COMPUTE_REACHED, LINK_REACHED = 0.8, 0.5, 0.6
LAUNCH_SECONDS = 40e-6  # of one layer's kernels
COLLECTIVE_SECONDS = (6e-6, 15e-6, 20e-6, 40e-6)  # by Reach
ACROSS_NUMA_SHARE_OF_PCIE = 0.5
PIPELINE_BUSY = 0.85
PROMPT_TOKENS_PER_OUTPUT = 3
MOST_REQUESTS = 256  # in one engine


@dataclass(frozen=True)
class Speed:
    """In output tokens a second."""

    one_request: float
    cluster: float


@dataclass(frozen=True)
class _Link:
    latency: float
    bytes_per_second: float

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bytes_per_second


def _link(cluster: Cluster, reach: Reach) -> _Link:
    device = cluster.device
    gb_per_s = (
        device.island_gb_per_s,
        device.pcie_gb_per_s,
        device.pcie_gb_per_s * ACROSS_NUMA_SHARE_OF_PCIE,
        device.network_gb_per_s,
    )[reach]
    return _Link(COLLECTIVE_SECONDS[reach], gb_per_s * 1e9 * LINK_REACHED)


def issuing_seconds(case: Case) -> float:
    """What the CPU needs to issue one step's operators, where that can be the limit."""
    calls = case.hardware.host_calls
    if calls is None:
        return 0
    eager = calls.fused_layer if case.may_use_prolog else calls.plain_layer
    by_layer = calls.replayed_layer if case.replays_graphs else eager
    return len(case.model.layers) * by_layer * calls.seconds


class Roofline:
    def __init__(
        self,
        case: Case,
        cluster: Cluster,
        placement: Placement,
        weights: list[LayerWeights],
        memory: Memory,
    ) -> None:
        self.case, self.placement, self.weights, self.memory = case, placement, weights, memory
        device, layout = cluster.device, case.layout
        self.flops = device.tflops * 1e12 * COMPUTE_REACHED
        self.cache_read = 1 / (device.memory_gb_per_s * 1e9 * BANDWIDTH_REACHED)
        offloaded = memory.offloaded / memory.weights
        self.weight_read = (1 - offloaded) * self.cache_read + offloaded / (
            device.pcie_gb_per_s * 1e9 * LINK_REACHED
        )
        self.tp_link, self.dcp_link, self.pp_link, self.dp_link = (
            _link(cluster, cluster.reach(placement, ranks))
            for ranks in (layout.tp, layout.dcp, layout.engine_devices, layout.devices)
        )

    def speed(self) -> Speed:
        layout = self.case.layout
        requests = min(self.memory.workload_requests, MOST_REQUESTS)
        # Each stage works on a batch of its own.
        batches = max(1, min(layout.pp, requests))
        batch = max(1, requests / batches)
        seconds = self._step(batch, batch * (1 + PROMPT_TOKENS_PER_OUTPUT), layout.dp)
        engine = batches * batch / seconds * (PIPELINE_BUSY if layout.pp > 1 else 1)
        return Speed(1 / self._step(1, 1, 1), engine * layout.dp * self.placement.replicas)

    def _step(self, requests: float, tokens: float, engines: int) -> float:
        """Through every stage, with this batch in each of the busy engines."""
        case, model = self.case, self.case.model
        hops = (case.layout.pp - 1) * self.pp_link.seconds(tokens * self._token_bytes)
        on_device = (hops + head_bytes(case) * self.weight_read) + sum(
            model.layers.count(index)
            * (
                LAUNCH_SECONDS
                + self._matmuls(kind, self.weights[index], tokens, engines)
                + self._attention(kind, requests)
                + self._collectives(kind, tokens, engines)
            )
            for index, kind in enumerate(model.kinds)
        )
        return max(on_device, issuing_seconds(case))

    @property
    def _token_bytes(self) -> int:
        return self.case.model.hidden * self.case.dtype_bytes

    def _matmuls(self, layer: Layer, weights: LayerWeights, tokens: float, engines: int) -> float:
        seconds = max(
            weights.dense_bytes * self.weight_read,
            2 * weights.dense_parameters * tokens / self.flops,
        )
        if not (experts := layer.experts):
            return seconds
        local, routed = self.case.local_experts(experts), tokens * engines
        touched = local * (1 - (1 - experts.active / experts.count) ** routed)
        if local < experts.count:  # the step waits for the busiest rank
            touched = min(local, touched + (touched * (1 - touched / local)) ** 0.5)
        rows = routed * experts.active * local / experts.count
        return seconds + max(
            touched * weights.expert_bytes / local * self.weight_read,
            2 * weights.expert_parameters * rows / self.flops,
        )

    def _attention(self, layer: Layer, requests: float) -> float:
        case, dcp, seconds = self.case, self.case.layout.dcp, 0.0
        context = min(self.memory.context, USEFUL_CONTEXT)
        for cache in layer.caches:
            kept = min(context, cache.window or context, cache.entries_read or context)
            entries = 1 if cache.kind is CacheKind.STATE else kept / cache.tokens_per_entry / dcp
            seconds += requests * entries * entry_bytes(case, cache) * self.cache_read
            if dcp > 1 and cache.kind is not CacheKind.STATE:
                # Queries go out, and partial results come back. An indexer sends far less.
                heads = 0 if cache.kind is CacheKind.INDEX else case.model.heads / case.layout.tp
                size = requests * heads * (dcp - 1) * cache.width * case.dtype_bytes
                seconds += 2 * self.dcp_link.seconds(size)
        return seconds

    def _collectives(self, layer: Layer, tokens: float, engines: int) -> float:
        layout, size, seconds = self.case.layout, tokens * self._token_bytes, 0.0
        if layout.tp > 1:
            reductions = bool(layer.experts) + sum(
                matrix.split is Split.ROW and not matrix.is_shared_expert
                for matrix in layer.matrices
            )
            seconds += reductions * self.tp_link.seconds(2 * size * (1 - 1 / layout.tp))
        if layer.experts and layout.dp > 1:  # every engine's tokens are gathered, and scattered
            seconds += 2 * self.dp_link.seconds(size * max(1, engines - 1))
        return seconds
