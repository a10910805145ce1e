"""The options that `launch` has, and that `export` passes on to it."""

from pathlib import Path
from typing import Annotated

import typer

from hwplugin.launch.fleet.guarded_router import EXPOSING_FLAG
from hwplugin.launch.plan import MAX_PORT

PlanFile = Annotated[Path, typer.Argument(help="A file from `hwplugin plan --output`.")]
RouterPort = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_PORT, help="Put a router on this port, before all replicas."),
]
StopTimeout = Annotated[
    int, typer.Option(min=0, help="Seconds that requests get to finish before vLLM is killed.")
]
ExposeRouter = Annotated[
    bool,
    typer.Option(
        EXPOSING_FLAG,
        help="Let anyone on the network use the model and change the router's workers.",
    ),
]
