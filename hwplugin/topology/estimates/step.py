"""The time of one step of an engine: a roofline for each layer, and the links between ranks."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hwplugin.topology.case import Case
from hwplugin.topology.estimates.links import link_of
from hwplugin.topology.estimates.memory import Memory, dispatch_buffer
from hwplugin.topology.estimates.pace import Pace
from hwplugin.topology.estimates.weights import LayerWeights, head_bytes
from hwplugin.topology.estimates.work import FLOPS_PER_PRODUCT, LayerWork, layer_work
from hwplugin.topology.machines.cluster import Cluster
from hwplugin.topology.models.model import CacheKind
from hwplugin.topology.serving.placement import Placement
from hwplugin.topology.usage import DEFAULT_ALL_TO_ALL

DRAFT_ACCEPTANCE = 0.8  # assumed, of each MTP draft once those before it were accepted


class Batch(NamedTuple):
    """What the busiest engine of a replica does in a step."""

    requests: float  # that decode
    context: float  # of each of them
    prompt_tokens: float = 0
    prompt_len: float = 0  # of the prompts that those tokens belong to
    other_tokens: float = 0  # in the other DP engines together


class Issuing(NamedTuple):
    """The seconds that the CPU needs to issue one step's operators."""

    decode: float
    with_prompts: float  # such a step replays no graph


def issuing(case: Case, pace: Pace) -> Issuing:
    calls = case.hardware.host_calls
    eager_share = 1.0
    replayed_share = 0.0
    replays = case.hardware.has_vllms_kernels and case.options.replays_vllms_graphs
    if calls:
        eager_share = calls.fused_layer / calls.plain_layer if case.may_use_prolog else 1
        replayed_share = calls.replayed_layer / calls.plain_layer
        replays = case.replays_graphs
    model = case.model
    with_experts = sum(model.layers.count(n) for n, kind in enumerate(model.kinds) if kind.experts)
    layers = len(model.layers) * pace.issue_seconds + with_experts * pace.expert_issue_seconds
    eager = pace.prepare_seconds + layers * eager_share
    return Issuing(layers * replayed_share if replays else eager, eager)


class Step:
    def __init__(
        self,
        case: Case,
        cluster: Cluster,
        placement: Placement,
        weights: Sequence[LayerWeights],
        memory: Memory,
        pace: Pace,
    ) -> None:
        self.case = case
        self.pace = pace
        model = case.model
        layout = case.layout
        device = cluster.device
        self.drafts = case.options.draft_tokens * bool(
            case.options.has_drafts and model.draft_layers
        )
        self.tokens_per_step = sum(DRAFT_ACCEPTANCE**drafts for drafts in range(self.drafts + 1))

        work = [layer_work(case, *pair) for pair in zip(model.kinds, weights, strict=True)]
        self._layers = [(work[kind], count) for kind, count in Counter(model.layers).items()]
        self._draft_layer = work[model.draft_layers[0]] if self.drafts else None
        self._token_bytes = model.hidden * case.dtype_bytes
        self._head_bytes = head_bytes(case)
        self._head_flops = FLOPS_PER_PRODUCT * model.hidden * model.vocab / layout.tp

        self._bandwidth = device.memory_gb_per_s * 1e9
        self._flops = device.tflops * 1e12 * pace.compute_reached
        offloaded = memory.offloaded / memory.weights
        from_memory = (1 - offloaded) / (self._bandwidth * pace.weights_reached)
        from_cpu = offloaded / (device.pcie_gb_per_s * 1e9 * pace.link_reached)
        self._weight_read = from_memory + from_cpu
        self._cache_read = 1 / (self._bandwidth * pace.cache_reached)
        self._tp_link = link_of(cluster, placement, layout.tp, pace)
        self._dcp_link = link_of(cluster, placement, layout.dcp, pace)
        self._pp_link = link_of(cluster, placement, layout.engine_devices, pace)
        self._dp_link = link_of(cluster, placement, layout.devices, pace)
        self._most_dispatched = _most_dispatched(case, cluster)
        self._issuing = issuing(case, pace)

    def seconds(self, batch: Batch) -> float:
        """Through every stage of a pipeline, with the drafts for the next step."""
        queries = 1 + self.drafts
        tokens = batch.requests * queries + batch.prompt_tokens
        seconds = sum(count * self._layer(work, batch, queries) for work, count in self._layers)
        seconds += self._head(batch.requests * queries)
        seconds += (self.case.layout.pp - 1) * self._pp_link.shared_seconds(
            tokens * self._token_bytes
        )
        if draft := self._draft_layer:
            further = Batch(batch.requests, batch.context, 0, 0, batch.other_tokens / queries)
            seconds += self._layer(draft, batch, queries)
            seconds += (self.drafts - 1) * self._layer(draft, further, 1)
            seconds += self.drafts * self._head(batch.requests)
        on_cpu = self._issuing.with_prompts if batch.prompt_tokens else self._issuing.decode
        return max(seconds, on_cpu) + batch.requests * self.pace.request_seconds

    def _head(self, tokens: float) -> float:
        return self._matmul(self._head_bytes, tokens * self._head_flops)

    def _matmul(self, size: float, flops: float, is_widened: bool = False) -> float:
        """Reading and arithmetic overlap, least well where they take equally long."""
        reading = size * (self._weight_read + is_widened * self.pace.widening_seconds)
        return math.hypot(reading, flops / self._flops)

    def _layer(self, work: LayerWork, batch: Batch, queries: int) -> float:
        tokens = batch.requests * queries + batch.prompt_tokens
        size = tokens * self._token_bytes
        reduced = 2 * size * (1 - 1 / self.case.layout.tp)
        return (
            self.pace.layer_seconds
            + self.pace.activation_passes * size / self._bandwidth
            + self._matmul(work.dense_bytes, tokens * work.dense_flops, work.widens_dense)
            + self._attention(work, batch, queries)
            + self._experts(work, tokens, batch.other_tokens)
            + work.reductions * self._tp_link.shared_seconds(reduced)
        )

    def _attention(self, work: LayerWork, batch: Batch, queries: int) -> float:
        dcp = self.case.layout.dcp
        seconds = 0.0
        for reading in work.readings:
            is_sharded = dcp > 1 and reading.cache.kind is not CacheKind.STATE
            entries = batch.requests * reading.entries(batch.context) / (dcp if is_sharded else 1)
            seconds += entries * max(
                reading.entry_bytes * self._cache_read,
                queries * reading.decode_flops / self._flops,
            )
            if batch.prompt_tokens:  # a prompt's mean token sees half of it
                seen = batch.prompt_tokens * reading.entries(batch.prompt_len / 2)
                seconds += seen * reading.prompt_flops / self._flops
            if is_sharded:  # queries go out, and partial results come back
                merged = batch.requests * queries * reading.merged_bytes
                seconds += 2 * self._dcp_link.own_seconds(merged)
        return seconds

    def _experts(self, work: LayerWork, tokens: float, other_tokens: float) -> float:
        experts = work.experts
        if not experts:
            return 0
        local = work.local_experts
        routed = tokens + other_tokens
        touched = local * (1 - (1 - experts.active / experts.count) ** routed)
        if local < experts.count:  # the step waits for the busiest rank
            touched = min(local, touched + math.sqrt(touched * (1 - touched / local)))
        rows = routed * experts.active * local / experts.count
        size = touched * work.expert_bytes
        flops = rows * work.expert_flops * self.pace.grouping
        products = self._matmul(size, flops, work.widens_experts)
        exchange = self._exchange(tokens, other_tokens, experts.active)
        return self.pace.routing_seconds + products + exchange

    def _exchange(self, tokens: float, other_tokens: float, choices: int) -> float:
        """To the experts of the other DP engines, and back."""
        layout = self.case.layout
        if layout.dp == 1:
            return 0
        own = tokens / layout.tp
        one_way = self._dp_link.shared_seconds(max(tokens, other_tokens) * self._token_bytes)
        if own <= self._most_dispatched:  # assumed to be no slower than gathering
            copies = min(choices, layout.expert_ranks - 1)
            one_way = min(one_way, self._dp_link.own_seconds(own * copies * self._token_bytes))
        return 2 * one_way


def _most_dispatched(case: Case, cluster: Cluster) -> float:
    """The tokens that a rank may send straight to their experts. More are gathered by all."""
    if case.hardware.has_vllms_kernels:
        dispatches = case.layout.ep and case.options.all2all_backend != DEFAULT_ALL_TO_ALL
        return math.inf if dispatches else 0
    buffer = dispatch_buffer(case, cluster.device)
    return buffer.most_tokens if buffer else 0
