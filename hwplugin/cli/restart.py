"""`hwplugin restart`: a launched plan's replicas, one at a time."""

from typing import Annotated

import typer

from hwplugin.cli.output import report
from hwplugin.cli.service_options import PlanFile
from hwplugin.launch.fleet.rolling import restart_in_turn
from hwplugin.launch.plan import load_plan

RETURN_SECONDS = 3600


def restart(
    plan: PlanFile,
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds that each replica gets to come back.")
    ] = RETURN_SECONDS,
) -> None:
    """Drain and restart the replicas one at a time, while the others serve."""
    restart_in_turn(load_plan(plan), timeout, report)
