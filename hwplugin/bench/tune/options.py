"""What the user may ask of `hwplugin tune`. Imports neither torch nor Triton."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from hwplugin import envs
from hwplugin.errors import BadInputError

DEFAULT_SECONDS = 540
FEWEST_SECONDS = 20
MOST_SECONDS = 86_400
HELP = MappingProxyType(
    {
        "out": "The folder for the JSON file. By default, the one where the engine looks.",
        "rivals": "Take vLLM's kernels from this folder, which scripts/prepare_rivals.py fills.",
        "seconds": f"End within this time, from {FEWEST_SECONDS} to {MOST_SECONDS}.",
        "interpret": "Try the steps on the CPU, on small shapes. The times mean nothing.",
    }
)


@dataclass(frozen=True)
class Options:
    out: Path | None = None
    rivals: Path | None = None
    seconds: int = DEFAULT_SECONDS
    interpret: bool = False
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if not FEWEST_SECONDS <= self.seconds <= MOST_SECONDS:
            raise BadInputError(
                f"--seconds is {self.seconds}.", f"Give {FEWEST_SECONDS} to {MOST_SECONDS}."
            )
        if envs.TRITON_OVERRIDE_ARCH.get():
            raise BadInputError(
                "TRITON_OVERRIDE_ARCH is set, so the kernels timed would not be this card's.",
                "Unset it.",
            )
