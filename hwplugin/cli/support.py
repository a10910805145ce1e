"""`hwplugin support`: what each backend serves, and on what evidence."""

from typing import Annotated

import typer

from hwplugin.cli.output import JsonFlag, markdown_of, print_json, print_table
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.topology.known_models import KnownModel, answer_for, known_models
from hwplugin.topology.support import BACKENDS, FEATURES

HEADERS = ("Feature", *BACKENDS)
MODEL_HEADERS = ("Model", *BACKENDS, "What stands in the way")
CHIPS = tuple(chip for record in RECORDS.values() if record.chips[1:] for chip in record.chips)
CHIP_NAMES = tuple(chip.name for chip in CHIPS)


def support(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the manual's table.")] = False,
    as_json: JsonFlag = False,
    models: Annotated[
        bool, typer.Option("--models", help="List well-known models instead of features.")
    ] = False,
    chips: Annotated[
        bool, typer.Option("--chips", help="List the features in which a backend's chips differ.")
    ] = False,
) -> None:
    """List what each backend serves or refuses, with the evidence for it."""
    if models:
        _print_models(markdown, as_json)
    elif chips:
        _print_chips(markdown, as_json)
    elif as_json:
        print_json(
            {"features": [dict(zip(("name", *BACKENDS), row, strict=True)) for row in _rows()]}
        )
    elif markdown:
        print(markdown_table())
    else:
        print_table(
            "Support", (*BACKENDS, HEADERS[0]), ((*cells, name) for name, *cells in _rows())
        )


def markdown_table() -> str:
    return markdown_of(HEADERS, _rows())


def _rows() -> list[tuple[str, ...]]:
    return [(feature.name, *feature.levels) for feature in FEATURES]


def markdown_chip_table() -> str:
    return markdown_of((HEADERS[0], *CHIP_NAMES), _chip_rows())


def _chip_rows() -> list[tuple[str, ...]]:
    rows = (
        (feature.name, *(chip.level(feature.ability) for chip in CHIPS))
        for feature in FEATURES
        if feature.ability
    )
    return [row for row in rows if len(set(row[1:])) > 1]


def _print_chips(markdown: bool, as_json: bool) -> None:
    if as_json:
        keys = ("name", *CHIP_NAMES)
        print_json({"features": [dict(zip(keys, row, strict=True)) for row in _chip_rows()]})
    elif markdown:
        print(markdown_chip_table())
    else:
        rows = ((*cells, name) for name, *cells in _chip_rows())
        print_table("Chips", (*CHIP_NAMES, HEADERS[0]), rows)


def markdown_model_table() -> str:
    return markdown_of(MODEL_HEADERS, map(_model_row, known_models()))


def _print_models(markdown: bool, as_json: bool) -> None:
    rows = [_model_row(model) for model in known_models()]
    if as_json:
        keys = ("name", *BACKENDS, "obstacles")
        print_json({"models": [dict(zip(keys, row, strict=True)) for row in rows]})
    elif markdown:
        print(markdown_model_table())
    else:
        print_table("Models", (*BACKENDS, "Model"), ((*row[1:-1], row[0]) for row in rows))


def _model_row(model: KnownModel) -> tuple[str, ...]:
    answers = [answer_for(model, record.chip()) for record in RECORDS.values()]
    obstacles = dict.fromkeys(one.name for answer in answers for one in answer.obstacles)
    cells = ("no" if answer.obstacles else f"yes ({answer.level})" for answer in answers)
    return (model.name, *cells, "; ".join(obstacles) or "nothing")
