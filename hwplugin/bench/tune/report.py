"""The tuner's JSON file. It is whole after every item, and the engine can use it at any point."""

import contextlib
import json
import os
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import triton

from hwplugin.bench.kernel.timing import TARGETS, judge
from hwplugin.errors import BadInputError
from hwplugin.kernels.mla import tune_file
from hwplugin.kernels.mla.tiling import Card, Tiling, Workload

Row = dict[str, Any]  # a JSON object


@dataclass
class Findings:
    """Each field is a key of the file."""

    compiled: list[Row] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    tuning: list[Row] = field(default_factory=list)
    results: list[Row] = field(default_factory=list)
    prefill: list[Row] = field(default_factory=list)
    failures: list[Row] = field(default_factory=list)
    skipped: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    finished: bool = False


class Report:
    def __init__(self, folder: Path, name: str, card: Card) -> None:
        self.path = folder / tune_file.file_name(name)
        self.name = name
        self.card = card
        self.findings = Findings()
        # An earlier run's tilings stay until this one has judged them, so that none is lost.
        self.tilings: dict[Workload, Tiling] = {}
        with contextlib.suppress(BadInputError):
            self.tilings.update(tune_file.read_tilings(self.path, name, card))

    def content(self) -> Row:
        # The interpreter's times say nothing about any target.
        timed = [] if self.card.is_interpreter else self.findings.results
        return {
            **tune_file.identity(self.name, self.card),
            "versions": _versions(),
            "tilings": [tune_file.entry(*item) for item in self.tilings.items()],
            "targets": [judge(target, timed) for target in TARGETS],
            **asdict(self.findings),
        }

    def save(self) -> None:
        draft = self.path.with_suffix(f".{os.getpid()}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(self.content(), indent=1) + "\n")
            draft.replace(self.path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise BadInputError(
                f"{self.path} cannot be written: {error.strerror}.",
                "Give --out a folder that can be written.",
            ) from None


def _versions() -> Row:
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
    }
