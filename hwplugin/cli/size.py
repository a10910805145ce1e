"""`hwplugin size`: the cheapest deployments that carry a load within targets of latency."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from hwplugin.api.roles import NO_ROLES, Roles, When
from hwplugin.api.size_results import SIZE_HEADERS, SizeResult
from hwplugin.api.sizing import size_deployments
from hwplugin.cli import verdicts
from hwplugin.cli.bench_plot import PlotFlag
from hwplugin.cli.output import EXIT_FAILED, JsonFlag, print_json
from hwplugin.cli.question import Question, asks_a_question
from hwplugin.cli.roles import print_split, takes_roles
from hwplugin.cli.size_plot import save_cost_plot
from hwplugin.cli.traffic import Calibrate
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import DEFAULT_PORT, MAX_PORT
from hwplugin.topology.sizing import Demand

_DEMAND = "Load on all replicas together, and targets"


def _option(help: str, *names: str) -> object:
    return typer.Option(*names, help=help, rich_help_panel=_DEMAND)


@asks_a_question
@takes_roles
def size(
    question: Question,
    *,
    device: Annotated[
        list[str], typer.Option(help="A name from `hwplugin devices`, or a file. Repeat it.")
    ],
    request_rate: Annotated[float, _option("Requests a second.")],
    input_len: Annotated[int, _option("Tokens in a prompt.", "--input-len", "--random-input-len")],
    output_len: Annotated[
        int, _option("Tokens in an answer.", "--output-len", "--random-output-len")
    ],
    ttft_ms: Annotated[float | None, _option("The longest mean time to the first token.")] = None,
    tpot_ms: Annotated[float | None, _option("The longest mean time for each further one.")] = None,
    price: Annotated[
        list[str] | None,
        typer.Option(metavar="DEVICE=PRICE", help="What one device costs for an hour. Repeat it."),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Save the cheapest as a plan.")] = None,
    port: Annotated[
        int, typer.Option(min=1, max=MAX_PORT, help="Of the first replica's API on a node.")
    ] = DEFAULT_PORT,
    calibrate: Calibrate = None,
    plot: PlotFlag = None,
    as_json: JsonFlag = False,
    roles: Roles = NO_ROLES,
) -> None:
    """Find the cheapest deployments that meet targets. --nodes is the most, by default 128."""
    demand = Demand(request_rate, input_len, output_len, ttft_ms, tpot_ms)
    prices = _prices(price or ())
    result = size_deployments(
        question, device, demand, prices, output, port, bool(plot), calibrate, roles
    )
    is_split = bool(result.split and result.split.chosen)
    is_plain = not is_split and roles.when is not When.ALWAYS
    if as_json:
        print_json(result.to_dict())
    else:
        _print(result, demand, output if is_plain else None)
        if result.split:
            print()
            print_split(result.split, roles, output)
    if plot:
        save_cost_plot(plot, result, demand)
    if not (result.options if is_plain else is_split):
        raise typer.Exit(EXIT_FAILED)


def _prices(words: Sequence[str]) -> dict[str, float]:
    prices: dict[str, float] = {}
    for word in words:
        name, _, amount = word.rpartition("=")
        try:
            price = float(amount if name else "")
        except ValueError:
            raise BadInputError(
                f"--price is {word!r}.", "Give a device and a plain number, such as h200=3.5."
            ) from None
        if prices.setdefault(name, price) != price and not math.isnan(price):
            raise BadInputError(f"{name} has two prices.", "Keep one of them.")
    return prices


def _print(result: SizeResult, demand: Demand, output: Path | None) -> None:
    if result.options:
        print(f"For {demand}, the cheapest first:\n")
        verdicts.print_columns([SIZE_HEADERS, *(option.cells() for option in result.options)])
        print("\nTTFT and TPOT are the mean times to the first token and for each further one.")
    else:
        print(f"Nothing serves {demand}.")
    for option in result.options:
        for warning in option.warnings:
            print(f"! {option.name} on {option.device}: {warning.message}")
    for miss in result.misses:
        print(f"{miss.device}: {miss.message}")
    for note in result.notes:
        print(note)
    if result.options and output:
        best = result.options[0]
        print(f"Saved {best.name} on {best.nodes} node(s) of {best.device} to {output}.")
