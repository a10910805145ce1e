"""Finds and reads the file in which `hwplugin tune` leaves a card's tilings."""

import contextlib
import functools
import hashlib
import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from hwplugin import envs
from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.kernels.mla.candidates import WORKLOADS, candidates
from hwplugin.kernels.mla.tiling import Card, Tiling, Workload, card_of
from hwplugin.kernels.native import cache_folder

FORMAT = 1
MAX_BYTES = 8 << 20
KERNELS = Path(__file__).parent.parent
PACKAGED = KERNELS / "tuned"
_TUNE_AGAIN = "Run `hwplugin tune` on this card, or remove the file."

Tuned = tuple[tuple[Workload, Tiling], ...]


@dataclass(frozen=True)
class Tuning:
    """What the search for a card's tune file found."""

    card: Card
    path: Path | None = None
    warnings: tuple[str, ...] = ()


@functools.cache
def kernel_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(KERNELS.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_properties(device).name if device.type == "cuda" else "interpreter"


def file_name(name: str) -> str:
    return f"tune-{'-'.join(re.findall('[a-z0-9]+', name.lower()))}.json"


def identity(name: str, card: Card) -> dict[str, object]:
    """The keys that must all match for a file to be used."""
    return {
        "format": FORMAT,
        "card": {"name": name, "capability": card.capability, "shared_bytes": card.shared_bytes},
        "kernel_hash": kernel_hash(),
    }


def entry(workload: Workload, tiling: Tiling) -> dict[str, object]:
    """One item of the file's `tilings`."""
    return {"workload": asdict(workload), "tiling": asdict(tiling)}


def read_tilings(path: Path, name: str, card: Card) -> Tuned:
    """Only the tuner's own candidates are taken, so no damage can reach a kernel."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES >> 20} MiB")
        report = json.loads(path.read_bytes())
        for key, expected in identity(name, card).items():
            if report[key] != expected:
                found = f"its {key} is {report[key]!r:.200}, and here that is {expected!r}"
                raise BadInputError(f"{path} is stale: {found}.", _TUNE_AGAIN)
        return tuple(_known_candidate(item, card) for item in report["tilings"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise BadInputError(f"{path} is damaged or unreadable: {cause}.", _TUNE_AGAIN) from None


def _known_candidate(item: object, card: Card) -> tuple[Workload, Tiling]:
    for workload in WORKLOADS:
        for tiling in candidates(card, workload):
            if item == entry(workload, tiling):
                return workload, tiling
    raise ValueError(f"the tuner never picks {item!r:.300}")


@functools.cache
def _search(name: str, card: Card) -> Tuning:
    """Once in a process, because the workspace is sized for what was found."""
    folders = [PACKAGED]
    # With no home folder there is no cache, and so no file of the user's.
    with contextlib.suppress(UnsupportedError):
        folders.insert(0, cache_folder())
    warnings: list[str] = []
    for path in (folder / file_name(name) for folder in folders):
        try:
            if path.exists():
                tuned = replace(card, tuned=read_tilings(path, name, card))
                return Tuning(tuned, path, tuple(warnings))
        except (BadInputError, OSError) as error:
            warnings.append(str(error))
    return Tuning(card, None, tuple(warnings))


def find_tuning(device: torch.device) -> Tuning:
    """The user's own file goes before one that ships with the package."""
    card = card_of(device)
    return _search(card_name(device), card) if envs.TUNED_TILINGS.get() else Tuning(card)


def tuned_card(device: torch.device) -> Card:
    return find_tuning(device).card
