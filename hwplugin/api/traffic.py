"""The load that `check` and `plan` are asked about, and the run that calibrates their speeds."""

from dataclasses import dataclass, replace
from pathlib import Path

from hwplugin.api.question import as_path
from hwplugin.errors import BadInputError
from hwplugin.topology.estimates.calibration import Run, calibrate, read_run
from hwplugin.topology.estimates.load import Load
from hwplugin.topology.judge import Judge
from hwplugin.topology.planner import Wishes

USUAL_ERROR_FACTOR = 4  # hardly any published run is further from its estimate
_LENGTHS = ("input_len", "output_len")
_ARRIVALS = ("max_concurrency", "request_rate")
_LAYOUT_KEYS = ("tp", "pp", "dp", "dcp", "ep")


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Each field is a flag of the commands. The load is on one replica."""

    input_len: int | None = None
    output_len: int | None = None
    max_concurrency: int | None = None
    request_rate: float | None = None
    calibrate: str | Path | None = None

    def __post_init__(self) -> None:
        as_path("calibrate", self.calibrate)
        self._load(Load())

    def applied_to(self, judge: Judge, wishes: Wishes) -> Judge:
        if self.calibrate is not None:
            run = read_run(Path(self.calibrate))
            return replace(_calibrated(judge, wishes, run), load=self._load(run.load()))
        is_asked = any(getattr(self, name) is not None for name in (*_LENGTHS, *_ARRIVALS))
        return replace(judge, load=self._load(Load())) if is_asked else judge

    def _load(self, usual: Load) -> Load:
        given = {name: getattr(self, name) for name in (*_LENGTHS, *_ARRIVALS)}
        if any(given[name] is not None for name in _ARRIVALS):
            usual = replace(usual, max_concurrency=None, request_rate=None)
        return replace(usual, **{name: value for name, value in given.items() if value is not None})


def _calibrated(judge: Judge, wishes: Wishes, run: Run) -> Judge:
    """The run's layout is that of its own metadata, or else that of the flags."""
    named = {key: getattr(run, key) for key in _LAYOUT_KEYS if getattr(run, key) is not None}
    measured = Wishes(**named) if named else wishes
    span = None if named else judge.nodes_per_replica
    layout = measured.layout(measured.tp or 1, span, judge.cluster.devices_per_node)
    roomy = replace(judge.cluster, nodes=max(layout.devices, judge.cluster.nodes))
    alone = replace(judge, cluster=roomy, nodes_per_replica=span, replicas=1, load=run.load())
    verdict = alone.judge(layout)
    if not verdict.works:
        raise BadInputError(
            f"--calibrate takes the run to be of {layout}, which cannot have served it: "
            f"{verdict.problems[0].message}",
            "Give the measured layout's flags, or save the run with `--metadata tp=8 ep=true`.",
        )
    found = calibrate(alone.roofline(verdict), run)
    of_model = f" of {run.model_id!r:.80}" if run.model_id else ""
    note = (
        f"Calibrated with a run{of_model}, taken to be of {layout}, with {found.after.load}. It "
        f"measured {run.mean_tpot_ms:.1f} ms a token and {run.mean_ttft_ms:.0f} ms to the first. "
        f"The estimates for it were {found.before.tpot_seconds * 1000:.1f} and "
        f"{found.before.ttft_seconds * 1000:.0f}, and are now "
        f"{found.after.tpot_seconds * 1000:.1f} and {found.after.ttft_seconds * 1000:.0f}. "
        "The error grows with the distance from that load."
    )
    factor = found.after.tpot_seconds / found.before.tpot_seconds
    if not 1 / USUAL_ERROR_FACTOR < factor < USUAL_ERROR_FACTOR:
        note += " That is a large correction: make sure that the run is of this model and device."
    return replace(judge, calibrated=found.pace, calibration_note=note)
