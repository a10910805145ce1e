"""From the time of a step to what clients see, when prompts and decoding share the steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from hwplugin.topology.estimates.load import Latency, Load
from hwplugin.topology.estimates.step import Batch, Step

PIPELINE_BUSY = 0.85  # assumed
STEPS_BEFORE_A_PROMPT = 1.5  # the rest of the running step, and the one already scheduled
MOST_PROMPT_SHARE = 0.99  # of the time; keeps the wait finite at the very limit
ROUNDS = 15  # of a search by halving


def solve(
    rising: Callable[[float], float], target: float, low: float, high: float, rounds: int
) -> float:
    """Where it reaches the target, or the bound that comes nearest. The bounds are positive."""
    for _ in range(rounds):
        middle = math.sqrt(low * high)
        if rising(middle) < target:
            low = middle
        else:
            high = middle
    return math.sqrt(low * high)


class Steps(NamedTuple):
    """The seconds of the steps that a request sees while it decodes."""

    plain: float
    with_prompt: float
    prompt_share: float

    @property
    def mean(self) -> float:
        return self.plain + self.prompt_share * (self.with_prompt - self.plain)

    @property
    def median(self) -> float:
        return self.plain if 2 * self.prompt_share < 1 else self.with_prompt


@dataclass(frozen=True)
class Replica:
    step: Step
    load: Load
    cached_requests: float  # of this load, in one engine
    most_requests: int  # --max-num-seqs
    batch_tokens: int  # --max-num-batched-tokens

    @property
    def engines(self) -> int:
        return self.step.case.layout.dp

    @property
    def slots(self) -> float:
        """The most requests that one engine decodes at a time."""
        load, step = self.load, self.step
        # More would end sooner than the steps' room for prompts could replace them.
        tokens_each = 1 + step.drafts + step.tokens_per_step * load.input_len / load.output_len
        fed = 1 + step.case.layout.pp * self.batch_tokens / tokens_each
        return max(1.0, min(self.cached_requests, self.most_requests, fed))

    def latency(self) -> Latency:
        rate = self.load.request_rate
        clients = self.load.max_concurrency
        if rate is None:
            return self._with_clients(clients or 1)
        if clients:
            limited = self._with_clients(clients)
            if rate * self.load.output_len >= limited.output_tokens_per_s:
                return replace(limited, keeps_up=rate == math.inf)
        return self.at_rate(rate)

    def most_requests_per_s(self) -> float:
        return self.engines * self._served(self.slots, self.engines)

    def tpot(self, running: float, engines: float) -> float:
        """With this many requests in each of the busy engines."""
        stages = min(self.step.case.layout.pp, running)
        bubbles = 1 + (1 / PIPELINE_BUSY - 1) * min(1.0, stages - 1)
        return self._steps(running, engines).mean * bubbles / self.step.tokens_per_step

    def _steps(self, running: float, engines: float) -> Steps:
        load, step = self.load, self.step
        stages = min(step.case.layout.pp, running)  # each works on a batch of its own
        requests = running / stages
        decode = self._decode(requests, engines)
        # No request waits for its own prompt. DP engines step together, so each waits for all.
        others = (running - 1 / engines) / stages
        prompt_tokens = others * step.tokens_per_step * load.input_len / load.output_len
        chunk = min(max(load.input_len, prompt_tokens), self.batch_tokens)
        share = min(1.0, prompt_tokens / chunk)  # of an engine's steps, which have a prompt
        share_of_any = 1 - (1 - share) ** engines
        if not share_of_any:
            return Steps(decode, decode, 0)
        elsewhere = chunk * max(0.0, share * engines / share_of_any - 1)
        return Steps(decode, self._mixed(requests, engines, chunk, elsewhere), share_of_any)

    def _decode(self, requests: float, engines: float) -> float:
        return self._mixed(requests, engines, 0, 0)

    def _mixed(self, requests: float, engines: float, chunk: float, elsewhere: float) -> float:
        load = self.load
        context = load.input_len + load.output_len / 2
        other_tokens = (engines - 1) * requests * (1 + self.step.drafts) + elsewhere
        return self.step.seconds(Batch(requests, context, chunk, load.input_len, other_tokens))

    def _prefill(self, running: float, engines: float) -> float:
        """The steps that hold one prompt, beside the other requests' decoding."""
        chunks = math.ceil(self.load.input_len / self.batch_tokens)
        others = (running - 1) / min(self.step.case.layout.pp, running)
        return chunks * self._mixed(others, engines, self.load.input_len / chunks, 0)

    def _prompt_work(self) -> float:
        """What a prompt adds to the time of an engine whose steps are full of prompts."""
        tokens = self.batch_tokens
        seconds = self._mixed(0, self.engines, tokens, tokens * (self.engines - 1))
        return seconds * self.load.input_len / tokens / self.step.case.layout.pp

    def _served(self, running: float, engines: float) -> float:
        """Requests a second, in one engine."""
        decoding = (self.load.output_len - 1) * self.tpot(running, engines)
        return running / (self._prefill(running, engines) + decoding)

    def _first_token(self, running: float, engines: float, queued: float) -> float:
        """Apart from a wait for a slot that follows from the speed alone."""
        is_busy = min(1.0, running * engines - 1)
        requests = running / min(self.step.case.layout.pp, running)
        before = STEPS_BEFORE_A_PROMPT * is_busy * self._decode(requests, engines)
        pace = self.step.pace
        waiting = (before + queued) * pace.waits
        return pace.front_end_seconds + waiting + self._prefill(running, engines)

    def _with_clients(self, clients: int) -> Latency:
        """Each sends its next request when the last one ends. They start together."""
        engines = min(self.engines, clients)
        each = clients / engines
        running = min(each, self.slots)
        served = self._served(running, engines)
        # With one other client, there is still half a chance that it came first.
        ahead = min(1.0, (running - 1) / 2) + self.step.pace.bunching * (running - 1)
        first_token = self._first_token(running, engines, ahead * self._prompt_work())
        return Latency(
            self.load,
            ttft_seconds=first_token + (each - running) / served,
            tpot_seconds=self.tpot(running, engines),
            median_step_seconds=self._steps(running, engines).median,
            output_tokens_per_s=engines * served * self.load.output_len,
            running=running * engines,
        )

    def at_rate(self, rate: float) -> Latency:
        most = self.most_requests_per_s()
        if rate >= most:
            return self._overloaded(rate, most)

        def excess(total: float) -> float:
            """A request meets itself, and by Little's law the rate times the time each stays."""
            running, engines = self._shared_out(total)
            stay = running / self._served(running, engines)
            return total - (1 + rate * stay)

        total = solve(excess, 0, 1.0, self.slots * self.engines + 1, ROUNDS)
        running, engines = self._shared_out(total)
        work = self._prompt_work()
        prompt_share = min(rate / self.engines * work, MOST_PROMPT_SHARE)
        behind_prompts = work * prompt_share / (2 * (1 - prompt_share))  # an M/D/1 queue
        # Sakasegawa's approximation, for a queue before `slots` servers of equal service times.
        used = rate / most
        exponent = math.sqrt(2 * (self.slots + 1)) - 1
        for_a_slot = used**exponent / (1 - used) * self.engines / most / 2
        return Latency(
            self.load,
            ttft_seconds=self._first_token(running, engines, max(behind_prompts, for_a_slot)),
            tpot_seconds=self.tpot(running, engines),
            median_step_seconds=self._steps(running, engines).median,
            output_tokens_per_s=rate * self.load.output_len,
            running=total - 1,
        )

    def _shared_out(self, total: float) -> tuple[float, float]:
        """The requests in each busy engine, and how many those are."""
        engines = min(self.engines, total)
        return min(total / engines, self.slots), engines

    def _overloaded(self, rate: float, most: float) -> Latency:
        """The means of a run that ends after the load's prompts."""
        prompts = self.load.prompts
        running, engines = self._shared_out(prompts)
        first = running * engines
        # The first ones wait only for each other's prompts, and the rest also for a slot.
        behind_prompts = max(0.0, first / 2 * (self._prompt_work() / engines - 1 / rate))
        for_a_slot = (prompts - first) / 2 * (1 / most - 1 / rate)
        return Latency(
            self.load,
            ttft_seconds=self._first_token(running, engines, behind_prompts) + for_a_slot,
            tpot_seconds=self.tpot(running, engines),
            median_step_seconds=self._steps(running, engines).median,
            output_tokens_per_s=engines * self._served(running, engines) * self.load.output_len,
            running=first,
            keeps_up=rate == math.inf,
        )
