"""How a plan is to be run, beyond what the plan itself says."""

from dataclasses import dataclass
from enum import StrEnum

JOIN_SECONDS = 600
STOP_SECONDS = 30
# Longer than a step, or than a kernel that is compiled for a first request, should take.
STALL_SECONDS = 120


class Policy(StrEnum):
    """Those of vllm-router's policies that need no further settings."""

    POWER_OF_TWO = "power_of_two"
    ROUND_ROBIN = "round_robin"
    CONSISTENT_HASH = "consistent_hash"
    CACHE_AWARE = "cache_aware"


@dataclass(frozen=True)
class RouterOptions:
    port: int
    host: str | None = None  # None leaves the choice to whether there is a key
    policy: Policy | None = None  # None leaves the choice to whether there are roles
    metrics_port: int | None = None  # None for any that is free
    is_exposed_without_key: bool = False


@dataclass(frozen=True)
class Service:
    restarts: bool = False
    stall_seconds: float = STALL_SECONDS
    router: RouterOptions | None = None
