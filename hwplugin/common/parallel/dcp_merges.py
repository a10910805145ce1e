"""The three ways to merge the ranks' partial outputs. Each leaves its result head-major."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from vllm.distributed.parallel_state import in_the_same_node_as

from hwplugin import envs
from hwplugin.common.ranks import agreement
from hwplugin.errors import UnsupportedError
from hwplugin.kernels import head_major
from hwplugin.kernels.dcp import cases as dcp_cases
from hwplugin.kernels.dcp import peer
from hwplugin.kernels.dcp import wire as dcp_wire
from hwplugin.kernels.dcp.partials import Partials

CHECK_TOKENS = (7, 1, 16)  # more rounds than the peer merge has slots
# Sparse MLA merges whole prefills, and vLLM's memory profiling leaves the merge's buffers out.
MAX_EXCHANGE_BYTES = 64 * 1024 * 1024
_USE_ANOTHER = "Choose another with HWPLUGIN_DCP_MERGE."


class Merge(ABC):
    """Every rank of the DCP group makes the same calls, the constructor's included."""

    def __init__(self, group: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.group, self.dtype, self.device = group, dtype, device
        self.communicator = group.device_communicator
        self.kernels = self.communicator.dcp_kernels()

    def __call__(self, partials: Partials, out: torch.Tensor | None = None) -> torch.Tensor:
        """[tokens, this rank's heads, dim]: in `out`, or else in head-major storage."""
        tokens, heads, dim = partials.values.shape
        if heads % self.group.world_size:
            raise UnsupportedError(
                f"{heads} heads do not divide among {self.group.world_size} ranks.", "Lower -dcp."
            )
        if not tokens:
            return partials.values.new_empty(0, heads // self.group.world_size, dim)
        step = max(1, MAX_EXCHANGE_BYTES // (heads * dim * partials.values.element_size()))
        if tokens <= step:
            return self._merge(partials, out)
        out = self._new_output(partials) if out is None else out
        for first in range(0, tokens, step):
            self._merge(partials.rows(first, first + step), out[first : first + step])
        return out

    @abstractmethod
    def _merge(self, partials: Partials, out: torch.Tensor | None) -> torch.Tensor: ...

    def _new_output(self, partials: Partials) -> torch.Tensor:
        tokens, heads, dim = partials.values.shape
        return head_major.empty(tokens, heads // self.group.world_size, dim, partials.values)

    def check(self, heads: int, dim: int) -> None:
        """Compare with the reference on these very devices. All ranks raise, or none."""
        world, rank = self.group.world_size, self.group.rank_in_group
        cases = [
            dcp_cases.make_case(world, tokens, heads, dim, self.dtype, self.device, seed=tokens)
            for tokens in CHECK_TOKENS
        ]

        def compare(results: list[torch.Tensor]) -> None:
            for case, result in zip(cases, results, strict=False):
                if mismatch := case.describe_mismatch(rank, result):
                    raise UnsupportedError(f"In the start-up check, {mismatch}.", _USE_ANOTHER)

        # A kernel that cannot launch must show before any rank waits in a collective.
        agreement.on_all_ranks(
            lambda: compare([dcp_cases.merge_alone(self.kernels, cases[0], rank)]), self.group
        )
        agreement.on_all_ranks(
            lambda: compare([self(case.ranks[rank]) for case in cases]), self.group
        )


class AllToAllMerge(Merge):
    def _merge(self, partials: Partials, out: torch.Tensor | None) -> torch.Tensor:
        received = self.communicator.all_to_all_single(dcp_wire.pack(self.kernels, partials))
        out = self._new_output(partials) if out is None else out
        dcp_wire.merge(self.kernels, received, out)
        return out


class GatherScatterMerge(Merge):
    def _merge(self, partials: Partials, out: torch.Tensor | None) -> torch.Tensor:
        values = partials.values.transpose(0, 1)
        own_lses = values.new_empty((1, *values.shape[:2]), dtype=torch.float32)
        self.kernels.pack(partials, None, own_lses[0])
        lses = self.communicator.all_gather(own_lses, dim=0)
        weighted = values.new_empty(values.shape)
        self.kernels.merge(values[None], lses, weighted, self.group.rank_in_group)
        merged = self.communicator.reduce_scatter_head_major(weighted.transpose(0, 1))
        return merged if out is None else out.copy_(merged)


class PeerMerge(Merge):
    def __init__(self, group: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(group, dtype, device)
        if not all(in_the_same_node_as(group.cpu_group)):
            raise UnsupportedError(
                f"The DCP group of {agreement.name_ranks(group.ranks)} spans nodes.", _USE_ANOTHER
            )
        self.pools = agreement.on_all_ranks(self._create_pools, group)
        handles = agreement.gather(self.pools.handle, group)
        try:
            agreement.on_all_ranks(lambda: self.pools.attach(handles), group)
        except UnsupportedError:
            self.pools.close()
            raise

    def _create_pools(self) -> peer.PeerPools:
        return peer.PeerPools(
            self.communicator.peer_library(self.dtype),
            self.dtype,
            self.device,
            self.group.rank_in_group,
            self.group.world_size,
            envs.RANK_TIMEOUT.get(),
        )

    def _merge(self, partials: Partials, out: torch.Tensor | None) -> torch.Tensor:
        out = self._new_output(partials) if out is None else out
        self.pools.merge(partials, out)
        return out


MERGES: Mapping[str, type[Merge]] = MappingProxyType(
    {"a2a": AllToAllMerge, "ag_rs": GatherScatterMerge, "peer": PeerMerge}
)
