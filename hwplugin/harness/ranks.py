"""A process for each rank on this machine, kept alive to run functions in step."""

import contextlib
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from hwplugin.errors import CommunicationError, HwpluginError

CALL_SECONDS = 900
EXIT_SECONDS = 10


class RankPool:
    """Functions are named `package.module:function`, so that the caller need not import vLLM.

    `join(rank, world, rendezvous, **options)` is a context manager. What it yields is the first
    argument of every function that `run` is given.
    """

    def __init__(self, world: int, join: str, **options: Any) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hwplugin-ranks-")
        rendezvous = (Path(self._folder.name) / "store").as_uri()
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            place = (rank, world, rendezvous)
            process = context.Process(target=_serve, args=(theirs, join, place, options))
            process.daemon = True
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        self._collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return all(process.is_alive() for process in self._processes)

    def run(self, function: str, *arguments: Any) -> list[Any]:
        """Each rank's result. A failure closes the pool, since others may wait for that rank."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        return self._collect()

    def close(self, seconds: float = EXIT_SECONDS) -> None:
        """An idle rank leaves by itself once its pipe closes, and frees its shared memory."""
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(seconds)
            process.kill()
            process.join()
        self._folder.cleanup()

    def _collect(self) -> list[Any]:
        results: dict[int, Any] = {}
        try:
            while pending := [p for rank, p in enumerate(self._pipes) if rank not in results]:
                if not (ready := wait(pending, CALL_SECONDS)):
                    raise CommunicationError(
                        f"The ranks did not answer within {CALL_SECONDS} s.", "See their output."
                    )
                for rank, pipe in enumerate(self._pipes):
                    if pipe in ready:
                        results[rank] = _receive(pipe, rank)
        except BaseException:
            self.close(seconds=0)
            raise
        return [results[rank] for rank in sorted(results)]


def _receive(pipe: Connection, rank: int) -> Any:
    try:
        result, error = pipe.recv()
    except (EOFError, ConnectionError):
        raise CommunicationError(f"Rank {rank} has died.", "See its output.") from None
    if error:
        raise error
    return result


def _serve(
    pipe: Connection, join: str, place: tuple[int, int, str], options: Mapping[str, Any]
) -> None:
    # vLLM and gloo log to stdout, which the caller may need for JSON.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        with pkgutil.resolve_name(join)(*place, **options) as state:
            pipe.send((None, None))
            with contextlib.suppress(EOFError):  # the caller has closed the pool
                while True:
                    function, arguments = pipe.recv()
                    pipe.send((pkgutil.resolve_name(function)(state, *arguments), None))
    except HwpluginError as error:
        pipe.send((None, error))
    except Exception:
        pipe.send((None, HwpluginError(f"Rank {place[0]} failed:", f"\n{traceback.format_exc()}")))
