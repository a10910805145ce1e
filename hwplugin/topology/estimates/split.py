"""The speed of replicas that only prefill or only decode, and of the transfer between them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from hwplugin.topology.case import Case
from hwplugin.topology.estimates.cache import paging
from hwplugin.topology.estimates.load import Latency, Load
from hwplugin.topology.estimates.queueing import PIPELINE_BUSY, ROUNDS, Replica, Steps, solve

# The bounds of a search for the ratio of a deployment's busy time to its idle time.
LEAST_ODDS, MOST_ODDS = 1e-7, 1e7


def prompt_bytes(case: Case, tokens: int) -> int:
    """Of one rank's part of a prompt's cache."""
    return max(paging(case, stage, 0).request_bytes(tokens) for stage in case.stages())


@dataclass(frozen=True)
class PrefillReplica(Replica):
    """Its steps hold prompts alone."""

    copy_seconds: float = 0  # of a prompt's cache to the host buffer, for which the engine waits

    @cached_property
    def _seconds_each(self) -> float:
        busy = PIPELINE_BUSY if self.step.case.layout.pp > 1 else 1
        # A step holds no more prompts than the cache and --max-num-seqs admit.
        admitted = max(1.0, min(self.cached_requests, self.most_requests))
        tokens = min(self.batch_tokens, int(admitted * self.load.input_len))
        return replace(self, batch_tokens=tokens)._prompt_work() / busy + self.copy_seconds

    @cached_property
    def seconds_alone(self) -> float:
        return self._prefill(1, 1) + self.copy_seconds

    def most_requests_per_s(self) -> float:
        return self.engines / self._seconds_each

    def seconds_at(self, rate: float) -> float:
        """Until a prompt's cache can be read. The rate is less than it can serve."""
        used = rate / self.most_requests_per_s()
        waiting = self._seconds_each * used / (2 * (1 - used))  # an M/D/1 queue
        # DP engines step together, so a prompt takes longer while the others are busy.
        working = self.seconds_alone + used * max(0.0, self._seconds_each - self.seconds_alone)
        pace = self.step.pace
        return pace.front_end_seconds + waiting * pace.waits + working


@dataclass(frozen=True)
class DecodeReplica(Replica):
    """A prompt costs it only the copy from the host buffer, and a step for its last token."""

    copy_seconds: float = 0

    @property
    def slots(self) -> float:
        return max(1.0, min(self.cached_requests, self.most_requests))

    @property
    def seconds_alone(self) -> float:
        return self.load.output_len * self.tpot(1, 1) + self.copy_seconds

    def _steps(self, running: float, engines: float) -> Steps:
        decode = self._decode(running, engines)
        arrivals = (running * engines - 1) * self.step.tokens_per_step / self.load.output_len
        with_copy = decode + self.copy_seconds * max(1.0, arrivals / engines)
        return Steps(decode, with_copy, min(1.0, arrivals))

    def _prefill(self, running: float, engines: float) -> float:
        return self._decode(running, engines) + self.copy_seconds

    def _prompt_work(self) -> float:
        return self.copy_seconds


@dataclass(frozen=True)
class Transfer:
    """Of one prompt's cache."""

    size: int  # in bytes, without the copies that several ranks hold
    link_seconds: float
    copy_seconds: float  # on both sides together
    most_per_s: float  # that the links of all replicas carry


@dataclass(frozen=True)
class Service:
    """Both roles' replicas. Loads and latencies are those of all together."""

    prefill: PrefillReplica
    prefills: int
    decode: DecodeReplica
    decodes: int
    transfer: Transfer

    @cached_property
    def _most_prompts_per_s(self) -> float:
        return min(self.prefill.most_requests_per_s() * self.prefills, self.transfer.most_per_s)

    @cached_property
    def most_requests_per_s(self) -> float:
        return min(self._most_prompts_per_s, self.decode.most_requests_per_s() * self.decodes)

    def latency(self, load: Load) -> Latency:
        rate, clients = load.request_rate, load.max_concurrency
        if rate is None:
            return self._with_clients(load, clients or 1)
        if clients:
            limited = self._with_clients(load, clients)
            if rate * load.output_len >= limited.output_tokens_per_s:
                return replace(limited, keeps_up=rate == math.inf)
        if rate >= self.most_requests_per_s:
            return self._overloaded(load, rate)
        return self._at_rate(load, rate)

    def before_decode(self, rate: float) -> float:
        return self.prefill.seconds_at(rate / self.prefills) + self.transfer.link_seconds

    def _at_rate(self, load: Load, rate: float) -> Latency:
        decoded = self.decode.at_rate(rate / self.decodes)
        return replace(
            decoded,
            load=load,
            ttft_seconds=self.before_decode(rate) + decoded.ttft_seconds,
            output_tokens_per_s=rate * load.output_len,
            running=decoded.running * self.decodes,
        )

    def _with_clients(self, load: Load, clients: int) -> Latency:
        """A request meets the other clients' requests, which by Little's law come at some rate."""
        most = self.most_requests_per_s

        def at(odds: float) -> Latency:
            return self._at_rate(load, most * odds / (1 + odds))

        def others(odds: float) -> float:
            return most * odds / (1 + odds) * at(odds).request_seconds

        met = at(solve(others, clients - 1, LEAST_ODDS, MOST_ODDS, ROUNDS))
        rate = min(most, clients / met.request_seconds)
        return replace(
            met,
            ttft_seconds=met.ttft_seconds + clients / rate - met.request_seconds,
            output_tokens_per_s=rate * load.output_len,
        )

    def _overloaded(self, load: Load, rate: float) -> Latency:
        """The means of a run that ends after the load's prompts."""
        most = self.most_requests_per_s
        slots = int(self.decode.slots * self.decode.engines * self.decodes)
        full = self._with_clients(load, min(load.prompts, slots))
        for_prefill = load.prompts / 2 * (1 / self._most_prompts_per_s - 1 / rate)
        for_a_slot = max(0, load.prompts - slots) / 2 * (1 / most - 1 / rate)
        unhindered = self._with_clients(load, 1).ttft_seconds
        return replace(
            full,
            ttft_seconds=unhindered + max(for_prefill, for_a_slot),
            keeps_up=rate == math.inf,
        )
