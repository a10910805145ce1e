"""`hwplugin tune`: check, tune and time our kernels on the card at hand."""

from pathlib import Path
from typing import Annotated

import typer

from hwplugin.bench.tune.options import DEFAULT_SECONDS, HELP, Options
from hwplugin.cli.output import JsonFlag


def tune(
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help=HELP["out"])] = None,
    rivals: Annotated[Path | None, typer.Option(metavar="FOLDER", help=HELP["rivals"])] = None,
    seconds: Annotated[int, typer.Option(help=HELP["seconds"])] = DEFAULT_SECONDS,
    interpret: Annotated[bool, typer.Option("--interpret", help=HELP["interpret"])] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check, tune and time our kernels on this GPU. The engine then uses the best tilings."""
    options = Options(out, rivals, seconds, interpret)
    from hwplugin.bench.tune.command import run_command  # imports torch and Triton

    raise typer.Exit(run_command(options, as_json))
