"""A quantisation tool in an environment of its own, kept in the user's cache folder."""

import os
import subprocess
import sys
import zlib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from tests.environment import child_environment

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hwplugin-tests"


@dataclass(frozen=True)
class Tool:
    name: str
    version: str
    others: tuple[str, ...] = ()

    @property
    def home(self):
        return CACHE / f"{self.name}-{self.version}"

    def checkpoint(self, label, key, write):
        """The folder that `write(work, programs)` fills, which happens once for each key."""
        work = self.home / f"{label}-{zlib.crc32(key.encode()):x}"
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(self.home / "lock"):
            if not (work / "done").exists():
                write(work, self._programs())
                (work / "done").touch()
        return work / "quantised"

    def _programs(self):
        programs = self.home / "environment" / "bin"
        if not (self.home / "installed").exists():
            uv = (sys.executable, "-m", "uv")
            run(*uv, "venv", "--clear", "--python", sys.executable, programs.parent)
            torch = f"torch=={metadata.version('torch')}"  # which uv has in its cache
            packages = (torch, f"{self.name}=={self.version}", *self.others)
            run(*uv, "pip", "install", "-p", programs / "python", *packages)
            (self.home / "installed").touch()
        return programs


def run(*command):
    result = subprocess.run(
        list(map(str, command)),
        env=child_environment(PYTHONPATH=""),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]
