"""Fits the planner's constants of speed to published measurements, and prints their errors.

    python scripts/fit_speeds.py ../shared/planner [--write]

The folder holds measured.json, and the models' configs under models/. See docs/sizing.md.
"""

import argparse
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from hwplugin.api.question import Question
from hwplugin.topology.estimates import cost
from hwplugin.topology.estimates.cost import Roofline
from hwplugin.topology.estimates.load import Latency, Load
from hwplugin.topology.estimates.pace import PACE_FILE, Errors, Pace
from hwplugin.topology.serving.layout import Layout

# Where every fit starts, so that none has seen the rows that it is tested on.
GUESS = Pace(
    weights_reached=cost.BANDWIDTH_REACHED,
    cache_reached=0.6,
    widening_seconds=1e-13,
    compute_reached=cost.COMPUTE_REACHED,
    grouping=1.2,
    link_reached=cost.LINK_REACHED,
    collective_seconds=6e-6,
    layer_seconds=cost.LAUNCH_SECONDS,
    routing_seconds=25e-6,
    activation_passes=20,
    request_seconds=2e-5,
    issue_seconds=5e-4,
    expert_issue_seconds=5e-4,
    prepare_seconds=5e-3,
    front_end_seconds=1e-2,
    bunching=0.05,
)
SHARES = ("weights_reached", "cache_reached", "compute_reached", "link_reached")
# In this order. What a backend has too few rows to fit, it takes from the one before.
FITTED = {
    "cuda": tuple(name for name in asdict(GUESS) if name != "waits"),
    "ascend": ("request_seconds", "expert_issue_seconds", "prepare_seconds"),
}
TTFT_WEIGHT = 0.3  # it depends on how a benchmark starts its clients, which no row states
BURST_WEIGHT = 0.3  # a burst has no steady state, which is what the planner models
GUESS_WEIGHT = 0.1  # holds a constant that the rows say nothing about
OUTLIER = 0.1  # a larger error of the logarithm counts linearly
ROUNDS = 12
NUDGE = 1e-3
LARGEST_MOVE = 0.7
MOVE_SHARES = (1, 0.3, 0.1)
DIGITS = 3
ARRIVALS = re.compile(r"requests at (\d+) a second")


@dataclass(frozen=True)
class Row:
    pair: tuple[str, str]  # of model and device
    roofline: Roofline
    load: Load
    tpot_ms: float | None
    ttft_ms: float | None
    output_tokens_per_s: float | None

    def ratios(self, latency: Latency) -> tuple[float, float, float]:
        """Of estimated to measured TPOT, TTFT and time for all tokens. NaN where unmeasured."""
        return (
            latency.tpot_seconds * 1000 / (self.tpot_ms or math.nan),
            latency.ttft_seconds * 1000 / (self.ttft_ms or math.nan),
            (self.output_tokens_per_s or math.nan) / latency.output_tokens_per_s,
        )


def read_rows(folder: Path) -> list[Row]:
    rooflines: dict[tuple[object, ...], Roofline] = {}
    rows = []
    for row in json.loads((folder / "measured.json").read_bytes()):
        note = row["note"] or ""
        layout = Layout(row["tp"], row["pp"], row["dp"], row["dcp"], row["ep"])
        flags = flags_of(note, row["engine"])
        key = (row["config"], row["device"], layout, *flags)
        if key not in rooflines:
            rooflines[key] = roofline_of(folder, row["config"], row["device"], layout, flags)
        lengths = (row["input_len"], row["output_len"])
        load = Load(*lengths, max_concurrency=row["concurrency"])
        if row["load"] == "burst":
            rate = float(found[1]) if (found := ARRIVALS.search(note)) else math.inf
            load = Load(*lengths, request_rate=rate, prompts=row["concurrency"])
        measured = (row["tpot_ms"], row["ttft_ms"], row["output_tokens_per_s"])
        rows.append(Row((row["model"], row["device"]), rooflines[key], load, *measured))
    return rows


def flags_of(note: str, engine: str) -> list[str]:
    """A run of vllm-ascend counts as eager unless it says that whole decode steps were graphs."""
    flags = ["--language-model-only"]
    if "ascend" in engine and "graphs on" not in note:
        flags.append("--enforce-eager")
    if limit := re.search(r"--max-num-seqs \d+", note):
        flags += limit[0].split()
    if drafts := re.search(r"MTP with (\d+) drafts", note):
        flags += ["--spec-method", "mtp", "--spec-tokens", drafts[1]]
    return flags


def roofline_of(
    folder: Path, config: str, device: str, layout: Layout, flags: list[str]
) -> Roofline:
    weights, _, name = config.rpartition(":")
    question = Question(folder / "models" / name, device, flags, weights=weights or None)
    judge = question.judge(question.files(), question.cluster())
    verdict = judge.judge(layout)
    if not verdict.memory:
        raise SystemExit(f"{config} at {layout} on {device}: {verdict.problems[0].message}")
    return judge.roofline(verdict)


def ratios(rows: Sequence[Row], pace: Pace) -> np.ndarray:
    paced = {roofline: roofline.at(pace) for roofline in {row.roofline for row in rows}}
    return np.array([row.ratios(paced[row.roofline].under(row.load).latency()) for row in rows])


def fit(rows: Sequence[Row], start: Pace, names: Sequence[str]) -> Pace:
    """By Gauss-Newton steps on the logarithms, with outliers weighted down."""
    trust = np.array([1 if row.load.max_concurrency else BURST_WEIGHT for row in rows])
    first = np.log([getattr(start, name) for name in names])
    most = np.array([0 if name in SHARES else np.inf for name in names])

    def pace_at(point: np.ndarray) -> Pace:
        return replace(start, **dict(zip(names, np.exp(point).tolist(), strict=True)))

    def residuals(point: np.ndarray) -> np.ndarray:
        tpot, ttft, throughput = np.log(ratios(rows, pace_at(point))).T * trust
        speed = np.where(np.isnan(tpot), throughput, tpot)
        return np.nan_to_num([*speed, *ttft * TTFT_WEIGHT, *(point - first) * GUESS_WEIGHT])

    def loss(errors: np.ndarray) -> float:
        return np.sqrt(1 + (errors / OUTLIER) ** 2).sum()

    point = first
    errors = residuals(point)
    for _ in range(ROUNDS):
        nudged = [residuals(point + nudge) for nudge in NUDGE * np.eye(len(names))]
        slopes = (np.array(nudged) - errors).T / NUDGE
        weights = (1 + (errors / OUTLIER) ** 2) ** -0.25
        move = np.linalg.lstsq(slopes * weights[:, None], -errors * weights)[0]
        move = np.clip(move, -LARGEST_MOVE, LARGEST_MOVE)
        for share in MOVE_SHARES:
            moved = np.minimum(point + share * move, most)
            if loss(after := residuals(moved)) < loss(errors):
                point, errors = moved, after
                break
        else:
            break
    rounded = {name: float(f"{value:.{DIGITS}g}") for name, value in asdict(pace_at(point)).items()}
    return Pace(**rounded)


def held_out(rows: Sequence[Row], start: Pace, names: Sequence[str]) -> Errors:
    found = []
    for pair in sorted({row.pair for row in rows}):
        pace = fit([row for row in rows if row.pair != pair], start, names)
        own = ratios([row for row in rows if row.pair == pair], pace)
        tpot, _, throughput = np.median(own, axis=0)
        ratio = throughput if np.isnan(tpot) else tpot
        print(f"  {' on '.join(pair)}: {len(own)} rows, estimated / measured {ratio:.2f}")
        found.append(own)
    return errors_of(np.concatenate(found))


def errors_of(found: np.ndarray) -> Errors:
    def percent(column: int, rank: int) -> int:
        errors = abs(found[:, column] - 1)
        errors = errors[~np.isnan(errors)]
        return math.ceil(100 * np.percentile(errors, rank))

    return Errors(
        rows=int((~np.isnan(found[:, 0])).sum()),
        tpot_median=percent(0, 50),
        tpot_nine_in_ten=percent(0, 90),
        ttft_median=percent(1, 50),
        ttft_nine_in_ten=percent(1, 90),
    )


def fit_backends(rows: Sequence[Row]) -> dict[str, dict[str, object]]:
    """The entries of pace.json."""
    entries: dict[str, dict[str, object]] = {}
    start = GUESS
    for backend, names in FITTED.items():
        own = [row for row in rows if row.roofline.case.backend == backend]
        start = replace(start, **{name: getattr(GUESS, name) for name in names})
        errors = held_out(own, start, names)
        print(f"{backend}, held out: {errors}")
        start = fit(own, start, names)
        print(f"{backend}, fitted on all: {errors_of(ratios(own, start))}")
        devices = sorted({row.pair[1] for row in own})
        entries[backend] = {"pace": asdict(start), "errors": asdict(errors), "devices": devices}
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help=f"update {PACE_FILE.name}")
    arguments = parser.parse_args()
    entries = fit_backends(read_rows(arguments.folder))
    if arguments.write:
        content = json.loads(PACE_FILE.read_bytes()) | entries
        PACE_FILE.write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    main()
