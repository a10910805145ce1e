"""The limits of MoE dispatch and combine, by chip and algorithm. Both pages give the same."""

import os
from collections.abc import Callable, Container
from dataclasses import dataclass

from tests.emulator import chips
from tests.emulator.operators.rules import require

PARAMETERS = "page, Parameters"
CONSTRAINTS = "page, Constraints"
BUFFER = "page, Constraints, HCCL buffer size"
HIERARCHY = "hierarchy"
MB = 2**20


@dataclass(frozen=True)
class Sizes:
    """What all ranks must agree on. `tokens` is the most that any of them may send."""

    ranks: int
    experts: int
    tokens: int
    hidden: int
    top_k: int

    @property
    def local_experts(self):
        return self.experts // self.ranks

    @property
    def rows(self):
        return self.tokens * self.ranks * min(self.local_experts, self.top_k)


def _up(size, step):
    return -(-size // step) * step


def _a2_fullmesh_bytes(sizes):
    return 2 * (sizes.rows * 2 * sizes.hidden + 2 * MB)


def _hierarchy_token_bytes(sizes):
    return sizes.tokens * (2 * sizes.hidden + 16 * _up(sizes.top_k, 8))


def _a2_hierarchy_bytes(sizes):
    return (sizes.experts + sizes.ranks // 4) * _up(_hierarchy_token_bytes(sizes), 512) + 8 * MB


def _a3_hierarchy_bytes(sizes):
    return sizes.experts * _hierarchy_token_bytes(sizes) + 404 * MB


def _a3_fullmesh_bytes(sizes, payload=512):
    """`payload` is how much of each 512 bytes holds data. The 1 is shared_expert_num's default."""
    sent = _up(_up(2 * sizes.hidden, 32) + 64, payload) // payload * 512
    returned = _up(2 * sizes.hidden, 512)
    return 2 * sizes.tokens * (sizes.experts * sent + (sizes.top_k + 1) * returned)


@dataclass(frozen=True)
class _Limits:
    ranks: Container
    tokens: int
    hidden: range
    buffer_bytes: Callable
    experts: int = 1024
    top_k: int = 16


_A3_HIDDEN = range(1024, 8193)
_A2 = {
    "fullmesh": _Limits(
        (*range(2, 9), 16, 32, 64, 128, 256), 256, range(32, 7169, 32), _a2_fullmesh_bytes
    ),
    HIERARCHY: _Limits((16, 32, 64), 512, range(32, 10241, 32), _a2_hierarchy_bytes),
}
_A3 = {
    "fullmesh_v1": _Limits(range(2, 769), 512, _A3_HIDDEN, _a3_fullmesh_bytes),
    "fullmesh_v2": _Limits(
        range(2, 769), 256, _A3_HIDDEN, lambda sizes: _a3_fullmesh_bytes(sizes, 480), top_k=12
    ),
    HIERARCHY: _Limits(range(16, 257, 16), 256, _A3_HIDDEN, _a3_hierarchy_bytes, experts=512),
}


def _table():
    """The pages do not list the 950. vllm-ascend treats it as an A3, so it gets those limits."""
    return _A2 if chips.current() is chips.A2 else _A3


def algorithm(comm_alg):
    if comm_alg:
        require(comm_alg in _table(), f"comm_alg must be in {('', *_table())}", PARAMETERS)
        return comm_alg
    if chips.current() is not chips.A2:
        return "fullmesh_v1"
    links = [os.environ.get(f"HCCL_INTRA_{link}_ENABLE") for link in ("PCIE", "ROCE")]
    return HIERARCHY if links == ["1", "0"] else "fullmesh"


def check(name, sizes, group_mb, variable_mb):
    """The sizes of the buffer are the communicator's own, and HCCL_BUFFSIZE when it was made."""
    limits = _table()[name]
    require(sizes.ranks in limits.ranks, f"{name} needs ranks in {limits.ranks}", PARAMETERS)
    fits = 0 < sizes.experts <= limits.experts and sizes.experts % sizes.ranks == 0
    require(fits, f"the ranks must share at most {limits.experts} experts equally", PARAMETERS)
    require(sizes.tokens <= limits.tokens, f"{name} takes BS up to {limits.tokens}", CONSTRAINTS)
    require(sizes.hidden in limits.hidden, f"{name} needs H in {limits.hidden}", CONSTRAINTS)
    most = min(limits.top_k, sizes.experts)
    require(0 < sizes.top_k <= most, f"K must be from 1 to {most}", CONSTRAINTS)
    by_variable = chips.current() is chips.A2 or name == HIERARCHY
    size = min(group_mb, variable_mb) if by_variable else group_mb
    needed = _up(limits.buffer_bytes(sizes), MB) // MB
    setting = "HCCL_BUFFSIZE" if by_variable else "HCCL_BUFFSIZE or hccl_buffer_size"
    require(size >= needed, f"{setting} must give the group {needed} MB, not {size}", BUFFER)
