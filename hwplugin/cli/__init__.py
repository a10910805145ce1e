"""The `hwplugin` command."""

import pkgutil
import sys
from typing import Annotated

import typer

from hwplugin.cli.output import EXIT_BAD_INPUT, EXIT_FAILED
from hwplugin.errors import BadInputError, HwpluginError

# Each is a function in the module of that name, or for a benchmark in bench_NAME.
COMMANDS = (
    *("plan", "check", "size", "models", "topology", "devices"),
    *("export", "launch", "status", "restart", "router"),
    *("doctor", "selftest", "tune", "support", "env", "patches"),
)
BENCHMARKS = ("dcp", "mla", "plan", "serve")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from hwplugin.diagnostics.installation.release import describe_release

        print(describe_release())
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            help="Show the version, and the commit where it is known.",
        ),
    ] = False,
) -> None:
    """Having this callback also keeps a lone command a subcommand."""


def build_app(wanted: str | None = None) -> typer.Typer:
    """With only the `wanted` command, if that is one, since importing them all is slow."""
    app = typer.Typer(
        help="Plan, launch, inspect and measure deployments of vLLM.",
        callback=_common_options,
        no_args_is_help=True,
        add_completion=False,
        # A traceback with local variables could show a secret.
        pretty_exceptions_enable=False,
    )
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        command = pkgutil.resolve_name(f"{__name__}.{name}:{name}")
        app.command(cls=getattr(command, "command_class", None))(command)
    if wanted not in COMMANDS:
        bench = typer.Typer(help="Measure speed and memory.", no_args_is_help=True)
        for name in BENCHMARKS:
            bench.command()(pkgutil.resolve_name(f"{__name__}.bench_{name}:{name}"))
        app.add_typer(bench, name="bench")
    return app


def main() -> None:
    try:
        build_app(*sys.argv[1:2])()
    except HwpluginError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, BadInputError) else EXIT_FAILED)
