"""The flags that describe a load, spelled as `vllm bench serve` spells them."""

from pathlib import Path
from typing import Annotated

import typer

PANEL = "Load on one replica"

InputLen = Annotated[
    int | None,
    typer.Option(
        "--input-len", "--random-input-len", help="Tokens in a prompt.", rich_help_panel=PANEL
    ),
]
OutputLen = Annotated[
    int | None,
    typer.Option(
        "--output-len", "--random-output-len", help="Tokens in an answer.", rich_help_panel=PANEL
    ),
]
MaxConcurrency = Annotated[
    int | None,
    typer.Option(help="Clients, each with one request at a time.", rich_help_panel=PANEL),
]
RequestRate = Annotated[
    float | None, typer.Option(help="Requests a second, or inf.", rich_help_panel=PANEL)
]
Calibrate = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="A result of `vllm bench serve --save-result`.", rich_help_panel=PANEL
    ),
]
