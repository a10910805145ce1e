"""How near each backend comes to its devices' peak figures, and what a step costs besides.

`scripts/fit_speeds.py` writes pace.json from published measurements. See docs/sizing.md.
"""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path

PACE_FILE = Path(__file__).with_name("pace.json")


@dataclass(frozen=True, kw_only=True)
class Pace:
    weights_reached: float  # the share of the memory's bandwidth, when weights are read
    cache_reached: float  # and when the cache is
    widening_seconds: float  # for a byte of 4-bit weights, where the device cannot multiply those
    compute_reached: float  # the share of the peak arithmetic
    grouping: float  # how much longer the arithmetic takes when it is grouped by experts
    link_reached: float  # the share of a link's bandwidth
    collective_seconds: float  # to start one between two devices of an island
    layer_seconds: float  # of a layer's small kernels, whatever the batch
    routing_seconds: float  # what a layer with experts adds to that
    activation_passes: float  # how often a layer reads or writes a token's hidden state
    request_seconds: float  # what sampling and scheduling cost a step for each request
    issue_seconds: float  # what the CPU needs to issue a layer with no graph and no fused path
    expert_issue_seconds: float  # what a layer with experts adds to that
    prepare_seconds: float  # what the CPU needs for the rest of such a step
    front_end_seconds: float  # from the socket to the scheduler, and back
    bunching: float  # the share of the clients whose prompts stand before that of one of them
    waits: float = 1  # a factor on the time that a prompt waits. Only a calibration sets it

    def slowed(self, fixed: float, growing: float) -> "Pace":
        """By one factor for what any step costs, and another for what grows with its tokens."""
        return replace(
            self,
            weights_reached=self.weights_reached / fixed,
            widening_seconds=self.widening_seconds * fixed,
            collective_seconds=self.collective_seconds * fixed,
            layer_seconds=self.layer_seconds * fixed,
            routing_seconds=self.routing_seconds * fixed,
            issue_seconds=self.issue_seconds * fixed,
            expert_issue_seconds=self.expert_issue_seconds * fixed,
            prepare_seconds=self.prepare_seconds * fixed,
            cache_reached=self.cache_reached / growing,
            compute_reached=self.compute_reached / growing,
            link_reached=self.link_reached / growing,
            activation_passes=self.activation_passes * growing,
            request_seconds=self.request_seconds * growing,
        )


@dataclass(frozen=True, kw_only=True)
class Errors:
    """In percent, with each pair of model and device held out of the fit in turn."""

    rows: int
    tpot_median: int
    tpot_nine_in_ten: int
    ttft_median: int
    ttft_nine_in_ten: int


@dataclass(frozen=True)
class Fit:
    pace: Pace
    errors: Errors | None  # None where the pace is assumed
    devices: tuple[str, ...]  # that were measured


@functools.cache
def fit_of(backend: str) -> Fit:
    entry = json.loads(PACE_FILE.read_bytes())[backend]
    errors = Errors(**entry["errors"]) if "errors" in entry else None
    return Fit(Pace(**entry["pace"]), errors, tuple(entry.get("devices", ())))
