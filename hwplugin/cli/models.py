"""`hwplugin models`: which well-known models fit on a cluster."""

from pathlib import Path
from typing import Annotated

import typer

from hwplugin.api import functions
from hwplugin.api.size_results import MODEL_HEADERS, ModelsResult
from hwplugin.cli import verdicts
from hwplugin.cli.output import EXIT_FAILED, JsonFlag, print_json
from hwplugin.topology.planner import Objective


def models(
    device: Annotated[str, typer.Option(help="A name from `hwplugin devices`, or a device file.")],
    nodes: Annotated[int | None, typer.Option(help="By default, one.")] = None,
    devices_per_node: Annotated[
        int | None, typer.Option(help="By default, the device's usual number.")
    ] = None,
    topology: Annotated[
        Path | None, typer.Option(help="A node's output of nvidia-smi topo -m or npu-smi.")
    ] = None,
    max_model_len: Annotated[
        str | None, typer.Option(help="One request of this length must fit.")
    ] = None,
    objective: Annotated[
        Objective, typer.Option(help="What to choose each layout by.")
    ] = Objective.THROUGHPUT,
    as_json: JsonFlag = False,
) -> None:
    """List the well-known models that fit, at which precision and layout. It needs no network."""
    result = functions.models(
        device,
        nodes=nodes,
        devices_per_node=devices_per_node,
        topology=topology,
        max_model_len=max_model_len,
        objective=objective,
    )
    if as_json:
        print_json(result.to_dict())
    else:
        _print(result)
    if not result.models:
        raise typer.Exit(EXIT_FAILED)


def _print(result: ModelsResult) -> None:
    if result.models:
        verdicts.print_columns([MODEL_HEADERS, *(fit.cells() for fit in result.models)])
        print(f"\nThe speed is estimated for one request alone, with {verdicts.USUAL_LOAD}.")
    if result.rejected:
        print("These do not work:")
    for unfit in result.rejected:
        print(f"  {unfit.model}: {unfit.reason}")
    for note in result.notes:
        print(note)
