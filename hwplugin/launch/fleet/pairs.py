"""Sends one request through each pair of a prefill and a decode replica.

Two engines that cannot exchange a cache both start, stay healthy, and then fail every request.
"""

import itertools
import json
import random
import threading
from collections import Counter
from collections.abc import Sequence

from hwplugin.launch.service import client
from hwplugin.launch.service.messages import ReplicaStatus, State
from hwplugin.launch.service.steps import Deadline, Report
from hwplugin.topology.serving.roles import Role

PROMPT_TOKENS = 24
COMMON_TOKENS = range(10, 100)  # in any vocabulary
REQUEST_SECONDS = 120
IDLE_SECONDS = 0.2
# One of the two may have died meanwhile, which its launcher has yet to tell.
TRIES = 3
RETRY_SECONDS = 2
AFTER_FAILURE_SECONDS = 30
QUOTED_CHARACTERS = 300
_BY_SOURCE = "vllm:prompt_tokens_by_source_total"

_Runs = tuple[str, str]


class Pairs:
    def __init__(self, report: Report) -> None:
        self.replicas: Sequence[ReplicaStatus] = ()
        self._report = report
        self._passed: set[_Runs] = set()
        self._failures: dict[_Runs, str] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._keep_trying, daemon=True).start()

    def paired(self) -> frozenset[str]:
        """The runs that have passed with every replica of the other role that now answers."""
        pairs = [(prefill.run, decode.run) for prefill, decode in self._pairs()]
        waiting = {run for pair in pairs if pair not in self._passed for run in pair}
        return frozenset(itertools.chain(*pairs)) - waiting

    def failures(self) -> list[str]:
        found = (self._failures.get((prefill.run, decode.run)) for prefill, decode in self._pairs())
        return list(filter(None, found))

    def close(self) -> None:
        self._closed.set()

    def _pairs(self) -> list[tuple[ReplicaStatus, ReplicaStatus]]:
        serving = [one for one in self.replicas if one.state in (State.UNPAIRED, State.READY)]
        prefills, decodes = ([one for one in serving if one.role is role] for role in Role)
        return list(itertools.product(prefills, decodes))

    def _keep_trying(self) -> None:
        tries: Counter[_Runs] = Counter()
        next_try: dict[_Runs, Deadline] = {}
        while not self._closed.wait(IDLE_SECONDS):
            for prefill, decode in self._pairs():
                runs = (prefill.run, decode.run)
                if runs in self._passed or not next_try.get(runs, Deadline(0)).has_passed():
                    continue
                tries[runs] += 1
                if (fault := _try_pair(prefill, decode)) is None:
                    self._report(f"{prefill.name} to {decode.name}: a request went through")
                    self._failures.pop(runs, None)
                    self._passed.add(runs)
                elif tries[runs] < TRIES:
                    next_try[runs] = Deadline(RETRY_SECONDS)
                else:
                    next_try[runs] = Deadline(AFTER_FAILURE_SECONDS)
                    cause = f"A request from {prefill.name} to {decode.name} failed: {fault}"
                    self._failures[runs] = cause
                    self._report(cause)


def _try_pair(prefill: ReplicaStatus, decode: ReplicaStatus) -> str | None:
    # A new prompt each time, which no prefix cache has.
    request = {"prompt": random.choices(COMMON_TOKENS, k=PROMPT_TOKENS), "max_tokens": 1}
    first = _complete(prefill, request, {"do_remote_decode": True})
    if not first.is_ok:
        return _refusal(prefill, first)
    if not (where := json.loads(first.text).get("kv_transfer_params")):
        return f"{prefill.name} offers no cache. It may lack --kv-transfer-config."
    before = _tokens_taken_over(decode)
    second = _complete(decode, request, where)
    if not second.is_ok:
        return _refusal(decode, second)
    if before is not None and _tokens_taken_over(decode) == before:
        return f"{decode.name} computed the prompt itself, and took no cache over."
    return None


def _complete(replica: ReplicaStatus, request: dict[str, object], where: object) -> client.Answer:
    body = request | {"kv_transfer_params": where}
    return client.ask(f"{replica.url}/v1/completions", body, REQUEST_SECONDS)


def _refusal(replica: ReplicaStatus, answer: client.Answer) -> str:
    how = f"answered with status {answer.status}" if answer.status else "did not answer"
    return f"{replica.name} {how} ({' '.join(answer.text.split())[:QUOTED_CHARACTERS]})."


def _tokens_taken_over(replica: ReplicaStatus) -> float | None:
    """None where it keeps no statistics."""
    samples = client.metrics(replica.url or "", _BY_SOURCE)
    counts = [one.value for one in samples if one.labels.get("source") == "external_kv_transfer"]
    return sum(counts) if counts else None
