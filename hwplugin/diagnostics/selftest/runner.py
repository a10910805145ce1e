"""Runs the items in processes of their own, so that it outlives any that crashes or hangs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from hwplugin import envs
from hwplugin.diagnostics.finding import redact
from hwplugin.errors import BadInputError, HwpluginError
from hwplugin.hardware.catalogue import record_of
from hwplugin.harness import server
from hwplugin.harness.isolation import NoAnswerError, call_isolated, stream_isolated

STAGES = "hwplugin.diagnostics.selftest.stages"
DEFAULT_SECONDS = 300
START_SECONDS = 300
MAX_RANK_HANGS = 2  # a broken link would otherwise cost every collective its whole time limit
DETAIL_SHOWN = 600  # characters


class Outcome(StrEnum):
    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Result:
    name: str
    status: Outcome
    detail: str
    error: float | None = None  # None where there is no finite one
    tolerance: float | None = None


class SelfTest:
    def __init__(self, devices: int, only: Sequence[str], seconds: float) -> None:
        """`seconds` is the limit for each item."""
        self.devices, self.seconds = devices, seconds
        self._hangs: Counter[str] = Counter()
        try:
            self.backend, self.device, stages = call_isolated(
                f"{STAGES}:survey", devices, seconds=START_SECONDS
            )
        except NoAnswerError as error:
            cause = f"The device could not be opened. {redact(error.cause)}"
            raise HwpluginError(cause, "Run `hwplugin doctor`.") from None
        names = [name for items in stages.values() for name in items]
        for word in only:
            if not any(word in _aliases(name) for name in names):
                raise BadInputError(
                    f"The {self.backend} backend has no item {word!r}.",
                    f"Give --only one of: {', '.join(names)}.",
                )
        self.stages = {
            stage: [name for name in items if not only or _aliases(name) & set(only)]
            for stage, items in stages.items()
        }
        self.names = [name for items in self.stages.values() for name in items]

    def run(self, announce: Callable[[str], None]) -> Iterator[Result]:
        """Each result as it is known, ready to be shared. `announce` hears of each step."""
        for stage, names in self.stages.items():
            while names:  # a new process takes up after an item that ended the last one
                for result in self._until_failure(stage, names, announce):
                    names = names[1:]
                    yield replace(result, detail=_shorten(redact(result.detail)))

    def _until_failure(
        self, stage: str, names: list[str], announce: Callable[[str], None]
    ) -> Iterator[Result]:
        if stage == "ranks" and self.devices == 1:
            yield from (Result(name, Outcome.SKIPPED, "It needs --devices 2.") for name in names)
            return
        if stage == "ranks" and self._hangs[stage] >= MAX_RANK_HANGS:
            detail = f"{MAX_RANK_HANGS} collectives have hung. --only runs this one all the same."
            yield from (Result(name, Outcome.SKIPPED, detail) for name in names)
            return
        # A first start on a card compiles for minutes. The server's own limit quotes its log.
        seconds = self.seconds + server.START_SECONDS * (stage == "engine")
        answers = stream_isolated(
            f"{STAGES}:on_{stage}",
            self.backend,
            self.devices,
            names,
            limits=[START_SECONDS, *[seconds] * len(names)],
            settings=self._settings(stage),
        )
        at_stake, context = names, "Its process did not start. "
        try:
            announce(f"Starting the {stage} stage")
            next(answers)
            for name in names:
                at_stake, context = [name], ""
                announce(f"[{self.names.index(name) + 1}/{len(self.names)}] {name}")
                yield Result(name, **next(answers))
            next(answers, None)  # lets it stop what it started
        except HwpluginError as error:
            self._hangs[stage] += isinstance(error, NoAnswerError)
            yield from (Result(name, Outcome.FAILED, f"{context}{error}") for name in at_stake)
        finally:
            answers.close()

    def _settings(self, stage: str) -> dict[str, str]:
        settings = {
            envs.GLOO_SOCKET_IFNAME.name: "lo",
            envs.NCCL_SOCKET_IFNAME.name: "lo",
            envs.VLLM_HOST_IP.name: server.LOOPBACK,
            envs.VLLM_NO_USAGE_STATS.name: "1",
        }
        if stage == "device" and record_of(self.backend).is_cpu:
            settings[envs.TRITON_INTERPRET.name] = "1"
        return settings


def operators_of(name: str) -> set[str]:
    """An item is named `operator:variant`, and + joins operators that only run together."""
    return set(name.partition(":")[0].split("+"))


def _aliases(name: str) -> set[str]:
    return {name, *operators_of(name)}


def _shorten(text: str) -> str:
    """A compiler's error may give its cause at either end."""
    text = " ".join(text.split())
    half = DETAIL_SHOWN // 2
    return text if len(text) <= DETAIL_SHOWN else f"{text[:half]} ... {text[-half:]}"
