"""Follows one start of a replica from a thread: whether it serves, its load and its progress."""

import threading
import time
from dataclasses import dataclass, field
from http import HTTPStatus

from prometheus_client.samples import Sample

from hwplugin.launch.network import listens_on
from hwplugin.launch.service import client
from hwplugin.launch.service.gate import PROBE_HEADER
from hwplugin.launch.service.messages import Load

READINESS_SECONDS = 0.25
METRICS_SECONDS = 1
# An engine that has been quiet for this share of the stall timeout gets a request of ours.
QUIET_SHARE = 0.25
RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"
CACHE_USAGE = "vllm:kv_cache_usage_perc"
SLEEP_STATE = "vllm:engine_sleep_state"
# The cache fills while a long prompt is read, before either counter moves.
PROGRESS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total", CACHE_USAGE)
_TRIALS = (
    ("/v1/completions", {"prompt": [1], "max_tokens": 1}),
    ("/pooling", {"input": [1]}),
)


@dataclass
class _Engine:
    """One of a replica's data-parallel engines."""

    counts: list[float] = field(default_factory=list)
    moved_at: float = field(default_factory=time.monotonic)
    trial: threading.Thread | None = None


class Watch:
    def __init__(self, url: str, port: int, pid: int, stall_seconds: float | None) -> None:
        """Without `stall_seconds` it sends no request that an engine has to work on."""
        self.is_serving = False
        self.load: Load | None = None
        self._url = url
        self._stall_seconds = stall_seconds
        self._engines: dict[str, _Engine] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._follow, args=(port, pid), daemon=True).start()

    def is_frozen(self) -> bool:
        if self._stall_seconds is None:
            return False
        latest = time.monotonic() - self._stall_seconds
        return any(engine.moved_at < latest for engine in list(self._engines.values()))

    def close(self) -> None:
        self._closed.set()

    def _follow(self, port: int, pid: int) -> None:
        # Any server that took the port meanwhile would answer too.
        while not (self._answers() and listens_on(pid, port)):
            if self._closed.wait(READINESS_SECONDS):
                return
        self._read_metrics()
        self.is_serving = True
        while not self._closed.wait(METRICS_SECONDS):
            self._read_metrics()
            self._try_quiet_engines()

    def _answers(self) -> bool:
        answer = client.ask(f"{self._url}/health", headers={PROBE_HEADER: "1"})
        # With TLS it may want a client's certificate. Listening must do then.
        return answer.is_ok or (answer.status is None and self._url.startswith("https"))

    def _read_metrics(self) -> None:
        samples = client.metrics(self._url, RUNNING, WAITING, SLEEP_STATE, *PROGRESS)
        self.load = _load(samples)
        for name in {sample.labels.get("engine", "0") for sample in samples}:
            own = [sample for sample in samples if sample.labels.get("engine", "0") == name]
            engine = self._engines.setdefault(name, _Engine())
            counts = [sum(_values(own, metric)) for metric in PROGRESS]
            if counts != engine.counts or any(map(_says_asleep, own)):
                engine.counts = counts
                engine.moved_at = time.monotonic()

    def _try_quiet_engines(self) -> None:
        """A frozen engine reports no requests either, so only one of ours tells it from idle."""
        if self._stall_seconds is None:
            return
        for name, engine in self._engines.items():
            is_quiet = time.monotonic() - engine.moved_at > self._stall_seconds * QUIET_SHARE
            if is_quiet and not (engine.trial and engine.trial.is_alive()):
                arguments = (name, engine, self._stall_seconds)
                engine.trial = threading.Thread(target=self._try, args=arguments, daemon=True)
                engine.trial.start()

    def _try(self, name: str, engine: _Engine, seconds: float) -> None:
        """A refusal that blames the request counts too: then nothing better can be asked."""
        for path, body in _TRIALS:
            answer = client.ask(self._url + path, body, seconds, {"X-data-parallel-rank": name})
            if answer.status != HTTPStatus.NOT_FOUND:
                break
        if answer.status is None or answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return
        if answer.is_ok or not (self.load and self.load.running):
            engine.moved_at = time.monotonic()


def _values(samples: list[Sample], name: str) -> list[float]:
    return [sample.value for sample in samples if sample.name == name]


def _says_asleep(sample: Sample) -> bool:
    return sample.labels.get("sleep_state") == "awake" and not sample.value


def _load(samples: list[Sample]) -> Load | None:
    if not (running := _values(samples, RUNNING)):
        return None
    return Load(
        running=round(sum(running)),
        waiting=round(sum(_values(samples, WAITING))),
        cache_usage=max(_values(samples, CACHE_USAGE), default=0),
    )
