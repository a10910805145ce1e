"""The verdict on one layout: its rules, its place on the cluster, its memory and its speed."""

import math
from dataclasses import dataclass, field, replace

from hwplugin.topology import support
from hwplugin.topology.case import Case, Problem
from hwplugin.topology.checks.features import check_backend, check_merge
from hwplugin.topology.checks.rules import check_layout
from hwplugin.topology.estimates import caveats
from hwplugin.topology.estimates.cost import Roofline, Speed
from hwplugin.topology.estimates.load import Latency, Load
from hwplugin.topology.estimates.memory import (
    USEFUL_CONTEXT,
    Memory,
    dispatch_buffer,
    estimate_memory,
)
from hwplugin.topology.estimates.pace import Pace, fit_of
from hwplugin.topology.estimates.step import issuing
from hwplugin.topology.estimates.weights import LayerWeights, layer_weights
from hwplugin.topology.machines.cluster import Cluster, Reach
from hwplugin.topology.machines.devices import GIB
from hwplugin.topology.models.model import Model, Stage
from hwplugin.topology.models.quantisation import ceil_div
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.options import LONGEST_THAT_FITS, Options
from hwplugin.topology.serving.placement import Placement

TP_ACROSS_NODES, TP_ACROSS_LINKS = "tp_across_nodes", "tp_across_links"


@dataclass(frozen=True)
class Verdict:
    placement: Placement
    problems: tuple[Problem, ...]
    warnings: tuple[Problem, ...]
    memory: Memory | None = None  # where no rule is broken
    speed: Speed | None = None  # where it also fits
    offload_gb: int | None = None  # with which it would fit
    latency: Latency | None = None  # where it fits, and the judge has a load

    @property
    def layout(self) -> Layout:
        return self.placement.layout

    @property
    def is_valid(self) -> bool:
        return self.memory is not None

    @property
    def works(self) -> bool:
        return not self.problems


@dataclass(frozen=True)
class Judge:
    model: Model
    options: Options
    cluster: Cluster
    nodes_per_replica: int | None = None  # by default, the fewest
    replicas: int | None = None  # by default, the most
    _stages: dict[int, list[Stage]] = field(default_factory=dict, compare=False)
    _weights: dict[Layout, list[LayerWeights]] = field(default_factory=dict, compare=False)
    load: Load | None = None  # on each replica
    calibrated: Pace | None = None
    calibration_note: str = ""
    estimates_speed: bool = True

    @property
    def pace(self) -> Pace:
        return self.calibrated or fit_of(self.cluster.device.backend).pace

    def place(self, layout: Layout) -> Placement:
        cluster = self.cluster
        fewest = ceil_div(layout.devices, cluster.devices_per_node)
        spans = [self.nodes_per_replica or fewest]
        if not self.nodes_per_replica and fewest > 1:
            # More nodes, each less full, may keep every TP group inside a node.
            fitting = range(min(cluster.devices_per_node, layout.devices), 0, -1)
            shares = [share for share in fitting if layout.devices % share == 0]
            shares.sort(key=lambda share: share % layout.tp != 0)
            spans = [layout.devices // share for share in shares] + spans
        for span in spans:
            placement = Placement(layout, cluster.nodes, cluster.device_order, span, 1)
            if not placement.objection():
                return replace(placement, replicas=self.replicas or placement.most_replicas)
        return placement

    def case(self, layout: Layout) -> Case:
        device = self.cluster.device
        return Case(
            self.model, layout, self.options, device.backend, device.capability, device.chip
        )

    def judge(self, layout: Layout) -> Verdict:
        device = self.cluster.device
        placement = self.place(layout)
        case = self.case(layout)
        found = check_layout(case) + check_backend(case)
        found += self._geometry(placement) or check_merge(case, placement.share_size)
        problems = tuple(problem for problem in found if not problem.is_warning)
        warnings = tuple(problem for problem in found if problem.is_warning)
        if problems:
            return Verdict(placement, problems, warnings)

        if layout.pp not in self._stages:
            self._stages[layout.pp] = case.stages()
        weights = self._layer_weights(case)
        workers = placement.share_size * min(placement.replicas, placement.side_by_side)
        memory = estimate_memory(case, device, self._stages[layout.pp], weights, workers)
        warnings += self._link_warnings(placement)
        if not memory.fits:
            offload = _offload_gb(case, memory)
            problem = _shortfall(case, memory, offload)
            return Verdict(placement, (problem,), warnings, memory, offload_gb=offload)
        if self.options.max_model_len is None and memory.longest_context < self.model.context:
            message = (
                f"It holds {memory.longest_context:,} of the model's {self.model.context:,} "
                "tokens of context, so it needs --max-model-len, which a saved plan sets."
            )
            warnings += (Problem("context", message, is_warning=True),)
        if self.load and (too_long := _too_long(case, memory, self.load)):
            return Verdict(placement, (too_long,), warnings, memory)
        if not self.estimates_speed:
            return Verdict(placement, (), warnings, memory)
        roofline = Roofline(case, self.cluster, placement, weights, memory, self.pace)
        latency = roofline.under(self.load).latency() if self.load else None
        return Verdict(placement, (), warnings, memory, roofline.speed(), latency=latency)

    def roofline(self, verdict: Verdict) -> Roofline:
        """For other loads on a layout that works."""
        assert verdict.memory
        case = self.case(verdict.layout)
        weights = self._layer_weights(case)
        return Roofline(case, self.cluster, verdict.placement, weights, verdict.memory, self.pace)

    def notes(self, layout: Layout) -> list[str]:
        """What its memory and its speed rest on, where the backend has a choice."""
        case, notes = self.case(layout), []
        if buffer := dispatch_buffer(case, self.cluster.device):
            notes.append(
                f"Steps of up to {buffer.most_tokens} tokens a rank dispatch them to their "
                f"experts. The workers use HCCL_BUFFSIZE={buffer.mib} for that, which is counted."
            )
        if case.hardware.host_calls and not case.replays_graphs:
            milliseconds = issuing(case, self.pace).decode * 1000
            notes.append(
                f"Without graphs, the CPU needs about {milliseconds:.0f} ms to "
                "issue a step's operators, and the speeds are no better than that allows."
            )
        return notes

    def speed_notes(self, verdict: Verdict) -> list[str]:
        """How far the speeds of a layout that works can be trusted."""
        device = self.cluster.device
        notes = [self.calibration_note] if self.calibrated else caveats.on_error(device)
        if verdict.latency and not verdict.latency.keeps_up:
            notes.insert(0, caveats.on_overload(verdict.latency))
        return [*notes, *caveats.left_out(self.case(verdict.layout)), *caveats.on_device(device)]

    def _layer_weights(self, case: Case) -> list[LayerWeights]:
        """Neither DCP nor a pipeline's depth changes a layer's shards."""
        alike = replace(case.layout, pp=min(case.layout.pp, 2), dcp=1)
        if alike not in self._weights:
            self._weights[alike] = [layer_weights(case, kind) for kind in self.model.kinds]
        return self._weights[alike]

    def _geometry(self, placement: Placement) -> list[Problem]:
        layout, message = placement.layout, placement.objection()
        if message and layout.pp == self.nodes_per_replica and layout.pp > 1:
            message += " With -pp 1, TP may span the nodes."
        is_dense_dp = layout.dp > 1 and not self.model.experts
        if not message and is_dense_dp and layout.engine_devices > placement.share_size:
            message = "A dense model's DP engines that span nodes share one port. Use --replicas."
        return [Problem("geometry", message)] if message else []

    def _link_warnings(self, placement: Placement) -> tuple[Problem, ...]:
        tp = placement.layout.tp
        reach = self.cluster.reach(placement, tp)
        if reach is Reach.NETWORK:
            message = f"TP {tp} spans nodes, so every layer waits for the network."
            return (Problem(TP_ACROSS_NODES, message, is_warning=True),)
        if reach > self.cluster.closest:
            what = "NVLink or HCCS island" if self.cluster.fabric.islands else "NUMA node"
            return (Problem(TP_ACROSS_LINKS, f"TP {tp} does not stay in one {what}.", True),)
        return ()


def _too_long(case: Case, memory: Memory, load: Load) -> Problem | None:
    if load.tokens <= memory.context:
        return None
    if load.tokens <= memory.longest_context:
        limit = "--max-model-len allows"
    else:
        limit = "the model takes" if memory.context == case.model.context else "this layout holds"
    message = (
        f"A request of {load.input_len:,} + {load.output_len:,} tokens is longer than the "
        f"{memory.context:,} that {limit}."
    )
    return Problem("load", message)


def _offload_gb(case: Case, memory: Memory) -> int | None:
    needed = memory.offloaded + memory.shortfall
    if support.WEIGHT_OFFLOAD.is_refused_by(case.chip) or case.options.kv_cache_memory_bytes:
        return None
    return math.ceil(needed / GIB) if needed < memory.weights else None


def _shortfall(case: Case, memory: Memory, offload_gb: int | None) -> Problem:
    asked = case.options.max_model_len
    context = min(memory.context, USEFUL_CONTEXT) if asked in (None, LONGEST_THAT_FITS) else asked
    message = (
        f"A device is {memory.shortfall / GIB:.1f} GiB short: its budget of "
        f"{memory.budget / GIB:.1f} GiB must hold {(memory.weights - memory.offloaded) / GIB:.1f} "
        f"of weights, about {memory.overhead / GIB:.1f} of overhead and one request of "
        f"{context:,} tokens."
    )
    if memory.longest_context:
        message += f" --max-model-len {memory.longest_context} would fit."
    if offload_gb:
        message += f" It would fit with --cpu-offload-gb {offload_gb}."
    return Problem("memory", message)
