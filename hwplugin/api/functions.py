"""`hwplugin.check` and `hwplugin.plan`. They import neither torch nor vLLM, and print nothing."""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from hwplugin.api.answers import judge_layout, rank_layouts
from hwplugin.api.pasted import with_line
from hwplugin.api.question import Question, as_path
from hwplugin.api.results import CheckResult, PlanResult
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import DEFAULT_PORT
from hwplugin.topology.planner import Objective


def check(
    model: str | Path,
    device: str | Path,
    *,
    verify: bool = False,
    trust_remote_code: bool = False,
    **options: object,
) -> CheckResult:
    """Judge one layout, as `hwplugin check` does.

    Args:
        model: a hub id, a model folder or a config.json.
        device: a name from `hwplugin devices`, or a device file.
        verify: also have vLLM build the model without weights, in another process.
        trust_remote_code: let that build run the model's own code.
        options: the command's other flags, such as `tp=8`, `ep=True`, `nodes=2` or
            `max_model_len=32768`. `arguments` is a list of further words for `vllm serve`.

    A layout that does not work is a result. Bad input raises `hwplugin.errors.BadInputError`.
    """
    return judge_layout(_question(model, device, options), verify, trust_remote_code).result()


def plan(
    model: str | Path,
    device: str | Path,
    *,
    objective: str = Objective.THROUGHPUT,
    output: str | Path | None = None,
    port: int = DEFAULT_PORT,
    **options: object,
) -> PlanResult:
    """Rank the layouts that work, as `hwplugin plan` does.

    Args:
        model: a hub id, a model folder or a config.json.
        device: a name from `hwplugin devices`, or a device file.
        objective: throughput, latency or capacity.
        output: where to save the best layout, for `hwplugin launch`.
        port: of the first replica's API on a node, in the saved plan.
        options: as for `check`.
    """
    if objective not in list(Objective):
        raise BadInputError(f"objective is {objective!r}.", f"Give {' or '.join(Objective)}.")
    if type(port) is not int:
        raise BadInputError(f"port is {port!r}.", "Give an int.")
    question = _question(model, device, options)
    path = as_path("output", output)
    return rank_layouts(question, Objective(objective), path, port).result()


def _question(model: str | Path, device: str | Path, options: Mapping[str, object]) -> Question:
    known = [field.name for field in fields(Question) if field.name != "line"]
    for name in sorted(options.keys() - known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise BadInputError(
            f"There is no option {name!r}.",
            f"{hint}A layout is tp, pp, dp, dcp and ep. Give vLLM's other flags as a list in "
            "`arguments`.",
        )
    return with_line(Question(model, device, **options))  # type: ignore[arg-type]  # it checks them
