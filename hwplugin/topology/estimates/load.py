"""The requests that a replica is sent, and how it fares with them."""

import math
from dataclasses import dataclass

from hwplugin.errors import BadInputError

# The defaults of `vllm bench serve`.
DEFAULT_INPUT_LEN = 1024
DEFAULT_OUTPUT_LEN = 128
DEFAULT_PROMPTS = 1000
MOST_TOKENS = 100_000_000
MOST_CLIENTS = 1_000_000
LEAST_RATE = 1e-6


@dataclass(frozen=True)
class Load:
    """With neither a concurrency nor a rate, requests come one at a time."""

    input_len: int = DEFAULT_INPUT_LEN
    output_len: int = DEFAULT_OUTPUT_LEN
    max_concurrency: int | None = None
    request_rate: float | None = None  # a second, at random times; infinite for all at once
    prompts: int = DEFAULT_PROMPTS  # of a run. It matters only where the queue keeps growing

    def __post_init__(self) -> None:
        require_count("input_len", self.input_len, MOST_TOKENS)
        require_count("output_len", self.output_len, MOST_TOKENS)
        if self.max_concurrency is not None:
            require_count("max_concurrency", self.max_concurrency, MOST_CLIENTS)
        if self.request_rate not in (None, math.inf):
            require_amount("request_rate", self.request_rate)

    @property
    def tokens(self) -> int:
        return self.input_len + self.output_len

    def __str__(self) -> str:
        arrivals = []
        if self.request_rate == math.inf and not self.max_concurrency:
            arrivals.append(f"{self.prompts:,} requests at once")
        elif self.request_rate and self.request_rate < math.inf:
            arrivals.append(f"{self.request_rate:.4g} request(s) a second")
        if self.max_concurrency or not arrivals:
            arrivals.append(f"up to {self.max_concurrency or 1:,} request(s) at a time")
        return f"{', '.join(arrivals)}, of {self.input_len:,} tokens in and {self.output_len:,} out"


@dataclass(frozen=True)
class Latency:
    """Means, for one replica."""

    load: Load
    ttft_seconds: float
    tpot_seconds: float
    median_step_seconds: float
    output_tokens_per_s: float
    running: float  # the requests that it works on at a time
    keeps_up: bool = True  # False where a steady rate is more than it can serve

    @property
    def request_seconds(self) -> float:
        return self.ttft_seconds + (self.load.output_len - 1) * self.tpot_seconds


def require_count(name: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise BadInputError(f"{name} is {value!r}.", f"Give a whole number from 1 to {most:,}.")


def require_amount(name: str, value: object) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and LEAST_RATE <= value <= MOST_TOKENS):  # type: ignore[operator]
        raise BadInputError(
            f"{name} is {value!r}.", f"Give a number from {LEAST_RATE:f} to {MOST_TOKENS:,}."
        )
