"""`hwplugin router`: the router alone, as in a pod of its own."""

from typing import Annotated

import typer

from hwplugin.cli.service_options import ExposeRouter
from hwplugin.launch.fleet.guarded_router import run_router


def router(
    arguments: Annotated[
        list[str] | None, typer.Argument(help="For vllm-router, after a `--`.")
    ] = None,
    expose_router_without_key: ExposeRouter = False,
) -> None:
    """Run vllm-router, with VLLM_API_KEY demanded on every route."""
    run_router(arguments or [], expose_router_without_key)
