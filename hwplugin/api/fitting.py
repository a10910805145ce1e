"""How `models` is answered: which well-known models a cluster holds."""

from collections.abc import Mapping, Sequence

from hwplugin.api.question import Question
from hwplugin.api.size_results import ModelFit, ModelsResult, Unfit
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.topology import planner
from hwplugin.topology.estimates import caveats
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.machines.devices import GIB
from hwplugin.topology.models.reader import read_model
from hwplugin.topology.planner import Objective
from hwplugin.topology.shapes import shapes

NOT_PUBLISHED = "A precision with * is not the hub id's own: find such a checkpoint, or make one."


def fit_models(question: Question, objective: Objective) -> ModelsResult:
    """The question's own model is not read."""
    cluster = question.cluster()
    options = question.options()
    hardware = RECORDS[cluster.device.backend]
    fits: list[ModelFit] = []
    unfit: list[Unfit] = []
    for shape in shapes():
        rejected: dict[str, list[Verdict]] = {}
        for precision in shape.precisions:
            judge = Judge(read_model(shape.config(precision, hardware)), options, cluster)
            surveyed = planner.survey(judge, planner.Wishes())
            if ranked := planner.rank(surveyed, objective):
                fit = ModelFit.of_verdict(
                    ranked[0],
                    model=shape.name,
                    hub_id=shape.hub_id,
                    precision=precision,
                    is_published=precision == shape.published,
                )
                fits.append(fit)
            else:
                rejected[precision] = surveyed
        if len(rejected) == len(shape.precisions):
            unfit.append(Unfit(shape.name, shape.hub_id, _reason(rejected)))
    notes = [NOT_PUBLISHED] if any(not fit.is_published for fit in fits) else []
    notes += [*caveats.on_error(cluster.device), *caveats.on_device(cluster.device)]
    notes += cluster.fabric.warnings
    return ModelsResult(models=tuple(fits), rejected=tuple(unfit), notes=tuple(notes))


def _reason(rejected: Mapping[str, Sequence[Verdict]]) -> str:
    shortfalls = [
        (verdict.memory.shortfall, precision)
        for precision, verdicts in rejected.items()
        for verdict in verdicts
        if verdict.memory
    ]
    if shortfalls:
        shortfall, precision = min(shortfalls)
        return f"Each device is at least {shortfall / GIB:.1f} GiB short, in {precision}."
    return next(iter(rejected.values()))[0].problems[0].message
