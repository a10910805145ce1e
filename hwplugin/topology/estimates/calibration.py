"""Scales the estimates so that they give what one run of `vllm bench serve` measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from hwplugin.errors import BadInputError
from hwplugin.topology.estimates.cost import Roofline
from hwplugin.topology.estimates.load import MOST_CLIENTS, Latency, Load
from hwplugin.topology.estimates.pace import Pace
from hwplugin.topology.estimates.queueing import solve
from hwplugin.topology.files import read_json, validated
from hwplugin.topology.serving.layout import MAX_DEVICES

RESULT_FILE = "the file that `vllm bench serve --save-result` wrote for one run"
MOST_RESULT_MIB = 256  # --save-detailed keeps every answer
LEAST_TURNS = 3  # how many requests' times a run at a rate must last
MOST_FACTOR = 100
MOST_SPREAD = 8  # of the factors for a step's tokens and for waits, from that for any step
ROUNDS = 14  # of a search by halving
GRID_STEPS = 8
GRID_ROUNDS = 4
TTFT_WEIGHT = 0.2
PULL_TO_USUAL = 0.004  # decides where the run says nothing
MATCHES_WITHIN = 0.05

Positive = Annotated[float, Field(gt=0, lt=1e12)]
Count = Annotated[int, Field(gt=0, lt=10**12)]
Size = Annotated[int, Field(gt=0, le=MAX_DEVICES)]


class Run(BaseModel):
    """The layout's sizes are there only if `--metadata tp=8` and the like named them."""

    completed: Count
    total_input_tokens: Count
    total_output_tokens: Count
    mean_ttft_ms: Positive
    mean_tpot_ms: Positive
    median_itl_ms: Annotated[float, Field(ge=0, lt=1e12)] = 0
    request_rate: Annotated[float, Field(gt=0)] | Literal["inf"] = "inf"
    max_concurrency: Annotated[int, Field(gt=0, le=MOST_CLIENTS)] | None = None
    failed: int = 0
    model_id: str = ""
    ramp_up_strategy: str = ""
    tp: Size | None = None
    pp: Size | None = None
    dp: Size | None = None
    dcp: Size | None = None
    ep: bool | None = None

    def load(self) -> Load:
        return Load(
            input_len=max(1, round(self.total_input_tokens / self.completed)),
            output_len=max(1, round(self.total_output_tokens / self.completed)),
            max_concurrency=self.max_concurrency and min(self.max_concurrency, self.completed),
            request_rate=float(self.request_rate),
            prompts=self.completed,
        )


@dataclass(frozen=True)
class Calibration:
    pace: Pace
    before: Latency  # the run's own load, as it was estimated
    after: Latency


def read_run(path: Path) -> Run:
    content = read_json(path, RESULT_FILE, MOST_RESULT_MIB)
    again = "Measure again at one steady load that the server answers without errors."
    if content.get("completed") == 0:
        raise BadInputError(f"No request of the run in {path} was answered.", again)
    if content.get("mean_tpot_ms") == 0:
        raise BadInputError(
            f"The answers in {path} have one token each, so it has no time between tokens.",
            "Measure again with a larger --output-len and --ignore-eos.",
        )
    run = validated(Run, content, path, RESULT_FILE)
    if run.ramp_up_strategy:
        raise BadInputError(f"The rate changes during the run in {path}.", again)
    if run.failed > run.completed * MATCHES_WITHIN:
        raise BadInputError(f"{run.failed} requests of the run in {path} failed.", again)
    _require_a_steady_state(run, path)
    return run


def _require_a_steady_state(run: Run, path: Path) -> None:
    """A run at a rate that was mostly start and end would give wrong constants."""
    load = run.load()
    if load.request_rate == math.inf or load.max_concurrency:
        return
    sending = run.completed / float(run.request_rate)
    each = (run.mean_ttft_ms + run.mean_tpot_ms * (load.output_len - 1)) / 1000
    if each * LEAST_TURNS > sending:
        raise BadInputError(
            f"The run in {path} reached no steady state: a request took {each:.3g} s, and all "
            f"were sent within {sending:.3g} s.",
            "Measure again with a lower --request-rate or a larger --num-prompts.",
        )


def calibrate(roofline: Roofline, run: Run) -> Calibration:
    """TPOT sets the speed of the steps, and the median step how much of that grows with their
    tokens. TTFT helps with that, as it must where one request ran alone, and then sets the waits.
    """
    load = run.load()
    first = roofline.step.pace
    tpot = run.mean_tpot_ms / 1000
    ttft = run.mean_ttft_ms / 1000
    step = run.median_itl_ms / 1000

    def latency(pace: Pace) -> Latency:
        return roofline.at(pace).under(load).latency()

    def with_the_runs_tpot(pace: Pace) -> Pace:
        def at(factor: float) -> float:
            return latency(pace.slowed(factor, factor)).tpot_seconds

        factor = solve(at, tpot, 1 / MOST_FACTOR, MOST_FACTOR, ROUNDS)
        return pace.slowed(factor, factor)

    # The more requests run, the more of TTFT is waiting, which is modelled less well than a step.
    ttft_weight = TTFT_WEIGHT / max(1, latency(with_the_runs_tpot(first)).running)

    def misfit(spread: float) -> float:
        estimate = latency(with_the_runs_tpot(first.slowed(1, spread)))
        of_ttft = abs(math.log(estimate.ttft_seconds / ttft))
        of_step = abs(math.log(estimate.median_step_seconds / step)) if step else 0
        return of_step + ttft_weight * of_ttft + PULL_TO_USUAL * abs(math.log(spread))

    paced = with_the_runs_tpot(first.slowed(1, _least(misfit, 1 / MOST_SPREAD, MOST_SPREAD)))

    def ttft_at(waits: float) -> float:
        return latency(replace(paced, waits=waits)).ttft_seconds

    has_waits = ttft_at(MOST_SPREAD) > ttft_at(1) * (1 + MATCHES_WITHIN)
    waits = solve(ttft_at, ttft, 1 / MOST_SPREAD, MOST_SPREAD, ROUNDS) if has_waits else 1
    pace = replace(paced, waits=waits)
    found = Calibration(pace, latency(first), latency(pace))
    if not math.isclose(found.after.tpot_seconds, tpot, rel_tol=MATCHES_WITHIN):
        raise BadInputError(
            f"The run took {run.mean_tpot_ms:.4g} ms a token, and the estimate for it is "
            f"{found.before.tpot_seconds * 1000:.4g}: too far apart to calibrate.",
            "Name the model, the device and the layout that were measured.",
        )
    return found


def _least(misfit: Callable[[float], float], low: float, high: float) -> float:
    """On ever finer grids. TTFT can fall and then rise, as the CPU or the device sets the pace."""
    for _ in range(GRID_ROUNDS):
        step = (high / low) ** (1 / GRID_STEPS)
        best = min((low * step**index for index in range(GRID_STEPS + 1)), key=misfit)
        low = max(low, best / step)
        high = min(high, best * step)
    return best
