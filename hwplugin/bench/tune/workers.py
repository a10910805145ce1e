"""Runs jobs in processes of their own, so that a crash or a hang costs one job and not the run."""

import contextlib
import os
import pickle
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from hwplugin import envs
from hwplugin.bench.tune.report import Row
from hwplugin.errors import HwpluginError
from hwplugin.harness.isolation import NoAnswerError, stream_isolated
from hwplugin.kernels.mla.check import describe_error

# Far longer than any job takes, with a process's start and a cold compile.
HANG_SECONDS = 120
LONGEST_FAILURE = 500  # characters


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[[], Row | None]
    """Is pickled, and runs in another process."""
    record: Callable[[Row], None] = lambda _: None
    """Runs here, with the result of work that succeeded."""
    withdraw: Callable[[], None] = lambda: None
    """Runs here if the work failed."""


@dataclass(frozen=True)
class Queue:
    """Jobs for one process after another, which start with these environment variables."""

    jobs: Sequence[Job]
    settings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    job: Job
    result: Row | None = None
    failure: str | None = None
    """If there is neither, the time ran out."""
    ran_seconds: float = 0
    """How long it had been running by then."""


def run_queues(queues: Sequence[Queue], deadline: float, report: Callable[[Outcome], None]) -> None:
    """Side by side, until the `time.monotonic` deadline. Every job is reported, one at a time."""
    stop, lock = threading.Event(), threading.Lock()

    def drain(queue: Queue) -> None:
        for outcome in _outcomes(queue, deadline, stop):
            with lock:
                report(outcome)

    with ThreadPoolExecutor(max(1, len(queues))) as pool:
        try:
            list(pool.map(drain, queues))
        finally:
            stop.set()  # after an interrupt, the other threads end their processes


def _outcomes(queue: Queue, deadline: float, stop: threading.Event) -> Iterator[Outcome]:
    waiting = deque(queue.jobs)

    def is_over() -> bool:
        return stop.is_set() or time.monotonic() >= deadline

    while waiting and not is_over():
        begun = time.monotonic()
        try:
            for answer in _answers(list(waiting), queue.settings, deadline, stop):
                yield Outcome(waiting.popleft(), answer.get("result"), answer.get("failure"))
                begun = time.monotonic()
        except NoAnswerError as error:
            if is_over():
                yield Outcome(waiting.popleft(), ran_seconds=time.monotonic() - begun)
            else:
                yield Outcome(waiting.popleft(), failure=error.cause)
    yield from map(Outcome, waiting)


def _answers(
    jobs: list[Job], settings: Mapping[str, str], deadline: float, stop: threading.Event
) -> Iterator[Row]:
    """From one process, until it has to be replaced."""
    # The package need not be installed: on a bare machine it is run from its checkout.
    path = [str(Path(envs.__file__).parent.parent), envs.PYTHONPATH.get()]
    settings = {envs.PYTHONPATH.name: os.pathsep.join(filter(None, path)), **settings}
    limits = (min(HANG_SECONDS, deadline - time.monotonic()) for _ in jobs)
    with tempfile.NamedTemporaryFile(prefix="hwplugin-") as file:
        pickle.dump([job.work for job in jobs], file)
        file.flush()
        answers = stream_isolated(
            f"{__name__}:work_through", file.name, limits=limits, settings=settings, stop=stop
        )
        with contextlib.closing(answers):
            for _, answer in zip(jobs, answers, strict=False):
                yield answer
                if answer.get("is_last"):
                    return


def work_through(path: str) -> Iterator[Row]:
    """Runs in the other process."""
    parent = os.getppid()
    for work in pickle.loads(Path(path).read_bytes()):
        if os.getppid() != parent:  # it was killed, and nobody wants the rest
            return
        try:
            yield {"result": work() or {}}
        except HwpluginError as error:
            yield {"failure": str(error).strip()}
        # After a fault on the device, no further kernel would run in this process.
        except Exception as error:
            yield {"failure": f"{describe_error(error)[-LONGEST_FAILURE:]}.", "is_last": True}
            return
