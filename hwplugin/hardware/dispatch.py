"""When a chip can send each token straight to its experts' ranks, and what buffer that takes.

The limits are from Huawei's page for npu_moe_distribute_dispatch_v2. Workers and the planner both
go by this module.
"""

import bisect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from hwplugin import envs

MIB = 1 << 20
MOST_EXPERTS = 1024
MOST_CHOICES = 16
USUAL_BUFFER_MIB = 200  # HCCL's default
# Unless HCCL_BUFFSIZE allows more, a step that needs more than this gathers its tokens instead.
MOST_BUFFER_MIB = 1024
BUFFER_COPIES = 2  # HCCL keeps one for sending and one for receiving
VALUE_BYTES = 2
ROW_ALIGNMENT = 512
ROW_HEADER_BYTES = 64
MESH_SPARE_BYTES = 2 * MIB
# An A2 dispatches over the network, even inside a node. vllm-ascend draws the line here.
MESH_LEAST_RANKS = 16
MESH_MOST_LOCAL_EXPERTS = 24


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Of one expert layer."""

    ranks: int
    experts: int  # with EPLB's copies
    choices: int  # of one token
    hidden: int

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks


@dataclass(frozen=True)
class Buffer:
    mib: int  # the value of HCCL_BUFFSIZE
    most_tokens: int  # that a rank may send through it in one step

    @property
    def device_bytes(self) -> int:
        return BUFFER_COPIES * self.mib * MIB


@dataclass(frozen=True, kw_only=True)
class Dispatch:
    """What one chip's dispatch and combine operators take."""

    algorithm: str
    ranks: Collection[int]
    hidden: Collection[int]
    most_tokens: int
    buffer_bytes: Callable[[Traffic, int], int]
    pays: Callable[[Traffic], bool] = lambda traffic: True
    carries_weights: bool = False  # the routing weights travel with the tokens

    def takes(self, traffic: Traffic) -> bool:
        return (
            traffic.ranks in self.ranks
            and traffic.hidden in self.hidden
            and 0 < traffic.choices <= MOST_CHOICES
            and 0 < traffic.experts <= MOST_EXPERTS
            and traffic.experts % traffic.ranks == 0
        )

    def buffer_for(
        self, traffic: Traffic, step_tokens: int, overrides: Mapping[str, str] = envs.NO_OVERRIDES
    ) -> Buffer | None:
        """For decode steps of up to `step_tokens` on a rank. None where nothing is dispatched."""
        switch = envs.ASCEND_DISPATCH.under(overrides)
        if not (switch.get() and self.takes(traffic) and (switch.is_forced or self.pays(traffic))):
            return None

        def mib(tokens: int) -> int:
            return math.ceil(self.buffer_bytes(traffic, tokens) / MIB)

        wanted = max(USUAL_BUFFER_MIB, mib(min(step_tokens, self.most_tokens)))
        size = envs.HCCL_BUFFSIZE.under(overrides).get() or min(wanted, MOST_BUFFER_MIB)
        fitting = bisect.bisect(range(1, self.most_tokens + 1), size, key=mib)
        return Buffer(size, fitting) if fitting else None


def _aligned(size: int) -> int:
    return math.ceil(size / ROW_ALIGNMENT) * ROW_ALIGNMENT


def _mesh_bytes(traffic: Traffic, tokens: int) -> int:
    rows = tokens * traffic.ranks * min(traffic.local_experts, traffic.choices)
    return 2 * (rows * traffic.hidden * VALUE_BYTES + MESH_SPARE_BYTES)


def _mesh_pays(traffic: Traffic) -> bool:
    return traffic.ranks >= MESH_LEAST_RANKS and traffic.local_experts <= MESH_MOST_LOCAL_EXPERTS


def _shared_memory_bytes(traffic: Traffic, tokens: int) -> int:
    row = traffic.hidden * VALUE_BYTES
    arriving = traffic.experts * _aligned(row + ROW_HEADER_BYTES)
    returning = (traffic.choices + 1) * _aligned(row)
    return 2 * tokens * (arriving + returning)


ON_A2 = Dispatch(
    algorithm="fullmesh",
    ranks=(*range(2, 9), 16, 32, 64, 128, 256),
    hidden=range(32, 7169, 32),
    most_tokens=256,
    buffer_bytes=_mesh_bytes,
    pays=_mesh_pays,
    carries_weights=True,
)
ON_A3 = Dispatch(
    algorithm="",
    ranks=range(2, 769),
    hidden=range(1024, 8193, 16),
    most_tokens=512,
    buffer_bytes=_shared_memory_bytes,
)
