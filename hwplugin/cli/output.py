"""What the commands share: option types, printing and exit statuses."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


class Dtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, indent=2))


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are shown as they are, never read as markup, and wrap where they do not fit."""
    columns = (Column(header, overflow="fold") for header in headers[1:])
    table = Table(Column(headers[0], no_wrap=True), *columns, title=Text(title))
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console().print(table)


def markdown_of(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))


def report(message: str) -> None:
    """For commands that run for long. One write, since other threads print too."""
    with contextlib.suppress(OSError):  # a terminal that has hung up must not cut a stop short
        print(f"hwplugin: {message}\n", end="", flush=True)
