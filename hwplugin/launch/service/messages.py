"""What launchers tell each other, and `hwplugin status`."""

from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, Field

from hwplugin.topology.serving.roles import Role


class State(StrEnum):
    DOWN = "down"  # it has no process
    STARTING = "starting"
    UNPAIRED = "unpaired"  # it answers, and no transfer to or from it has been tried yet
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"
    UNKNOWN = "unknown"  # its head does not report


class Load(BaseModel, frozen=True):
    running: int
    waiting: int
    cache_usage: float  # from 0 to 1, of the fullest engine


class ReplicaStatus(BaseModel, frozen=True):
    name: str
    role: Role | None = None
    node: int  # its head
    url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    state: State
    run: str = ""  # names this start of it, among all starts on all nodes
    pid: int | None = None
    restarts: int = 0
    last_failure: str | None = None
    routed: bool | None = None  # whether the router sends it requests; None without a router
    load: Load | None = None
    kernels: tuple[str, ...] = ()


class RouterStatus(BaseModel, frozen=True):
    state: State
    url: str
    metrics_url: str | None  # once it has started
    pid: int | None
    restarts: int


class Status(BaseModel, frozen=True):
    node: int  # whose launcher answers
    is_whole: bool  # whether it knows of every replica of the plan
    replicas: tuple[ReplicaStatus, ...]
    router: RouterStatus | None = None


class Orders(BaseModel, frozen=True):
    """From the first node to a head. Each is a set of runs, so none can be obeyed twice."""

    to_restart: frozenset[str] = frozenset()
    paired: frozenset[str] = frozenset()
    routed: frozenset[str] | None = None  # None where there is no router to ask


class ShareState(BaseModel, frozen=True):
    """One replica's process on one node."""

    state: State
    starts: int
    failure: str | None = None  # of this start


class NodeState(BaseModel, frozen=True):
    """Between a head and its followers."""

    shares: tuple[ShareState, ...]  # by slot
    restarts: bool
    is_leaving: bool = False
