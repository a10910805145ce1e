"""The speed of a layout that fits, under a usual load or under the user's."""

from dataclasses import dataclass

from hwplugin import moved
from hwplugin.topology.case import Case
from hwplugin.topology.estimates.cache import paging
from hwplugin.topology.estimates.load import Load
from hwplugin.topology.estimates.memory import USEFUL_CONTEXT, Memory, batch_requests, batch_tokens
from hwplugin.topology.estimates.pace import Pace, fit_of
from hwplugin.topology.estimates.queueing import Replica
from hwplugin.topology.estimates.step import Step
from hwplugin.topology.estimates.weights import LayerWeights
from hwplugin.topology.machines.cluster import Cluster
from hwplugin.topology.serving.placement import Placement

# The usual load.
PROMPT_TOKENS_PER_OUTPUT = 3
MOST_REQUESTS = 256  # in one engine
# Where a fit of the pace starts. The estimates use the fitted values in pace.json.
BANDWIDTH_REACHED = 0.8
COMPUTE_REACHED = 0.5
LINK_REACHED = 0.6
LAUNCH_SECONDS = 40e-6

__getattr__ = moved.old_names(__name__)


@dataclass(frozen=True)
class Speed:
    """In output tokens a second."""

    one_request: float
    cluster: float  # with every replica full


def usual_load(context: int) -> Load:
    tokens = min(context, USEFUL_CONTEXT)
    output_len = max(1, tokens // (1 + PROMPT_TOKENS_PER_OUTPUT))
    return Load(max(1, tokens - output_len), output_len)


class Roofline:
    def __init__(
        self,
        case: Case,
        cluster: Cluster,
        placement: Placement,
        weights: list[LayerWeights],
        memory: Memory,
        pace: Pace | None = None,
    ) -> None:
        self.case = case
        self.cluster = cluster
        self.placement = placement
        self.weights = weights
        self.memory = memory
        pace = pace or fit_of(case.backend).pace
        self.step = Step(case, cluster, placement, weights, memory, pace)

    def at(self, pace: Pace) -> "Roofline":
        return Roofline(self.case, self.cluster, self.placement, self.weights, self.memory, pace)

    def speed(self) -> Speed:
        load = usual_load(self.memory.context)
        replica = self._replica(load, min(self.memory.workload_requests, MOST_REQUESTS))
        requests_per_s = replica.most_requests_per_s() * self.placement.replicas
        return Speed(1 / replica.tpot(1, 1), requests_per_s * load.output_len)

    def under(self, load: Load) -> Replica:
        case = self.case
        stage = case.stages()[0]
        pages = paging(case, stage, batch_tokens(case, self.cluster.device))
        # vLLM admits a request once its prompt fits, and the mean one is half way through.
        mean_bytes = pages.request_bytes(load.input_len + load.output_len // 2)
        cache_bytes = self.memory.requests * pages.request_bytes(self.memory.context)
        return self._replica(load, cache_bytes / mean_bytes if mean_bytes else self.memory.requests)

    def _replica(self, load: Load, cached_requests: float) -> Replica:
        device = self.cluster.device
        requests = batch_requests(self.case, device)
        active = min(requests, self.case.options.max_num_active_seqs or requests)
        limits = (active, batch_tokens(self.case, device))
        return Replica(self.step, load, cached_requests, *limits)
