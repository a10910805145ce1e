"""Every collective that vLLM or the DCP merges ask of a communicator, on torch.distributed."""

import ctypes
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, distributed
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.kernels import head_major
from hwplugin.kernels.dcp import torch_ops as dcp_torch
from hwplugin.kernels.dcp.partials import DcpKernels


class Communicator(DeviceCommunicatorBase):
    """All-reduce, send, receive, broadcast and all-to-all are vLLM's own.

    A backend that also extends one of vLLM's communicators lists that one first.
    """

    makes_all2all_manager: ClassVar[bool] = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all and self.makes_all2all_manager:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def automatic_dcp_merges(self, manager: Any) -> Sequence[str]:
        """What HWPLUGIN_DCP_MERGE=auto tries, in order, in place of this vLLM manager's merge."""
        return ("a2a", "vllm")

    def matmul_reads_past_operands(self) -> bool:
        """Whether it is worth a copy to keep interleaved heads from a batched matmul."""
        return False

    def dcp_kernels(self) -> DcpKernels:
        return dcp_torch

    def peer_library(self, dtype: torch.dtype) -> ctypes.CDLL:
        raise UnsupportedError("This backend has no peer merge.", "Set HWPLUGIN_DCP_MERGE=a2a.")

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return super().all_gather(input_.contiguous(), dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, Tensor):
            return self._gather_sizes(input_, dim, sizes)
        return [self._gather_sizes(tensor, dim, sizes) for tensor in input_]

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self._scatter_sums(input_, dim, None)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        return self._scatter_sums(input_, dim, sizes)

    def reduce_scatter_head_major(self, input_: Tensor) -> Tensor:
        """Sum [tokens, heads, dim] over the ranks, and keep this rank's heads, stored head-major.

        A packed head-major input is sent as it lies, and the result is never copied.
        """
        tokens, heads, dim = input_.shape
        output = head_major.empty(tokens, self._sizes(heads, None)[0], dim, input_)
        self._reduce_scatter_into(output.transpose(0, 1), input_.transpose(0, 1).contiguous())
        return output

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch_router_logits(*args, **kwargs)

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch(*args, **kwargs)

    def combine(self, hidden_states: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        return self.all2all_manager.combine(hidden_states, is_sequence_parallel)

    def _reduce_scatter_into(self, output: Tensor, input_: Tensor) -> None:
        distributed.reduce_scatter_single(output, input_, group=self.device_group)

    def _gather_sizes(self, tensor: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        place, own = self.rank_in_group, tensor.shape[dim]
        if sizes is not None and (len(sizes) != self.world_size or sizes[place] != own):
            raise BadInputError(
                f"Rank {place} of {self.world_size} has {own} rows, but sizes are {sizes}.",
                "Give each rank's size.",
            )
        if sizes is None or len(set(sizes)) == 1:
            return self.all_gather(tensor, dim)
        # Neither gloo nor HCCL gathers unequal sizes, but both exchange them.
        copies = torch.cat([tensor.movedim(dim, 0)] * self.world_size)
        return self.all_to_all_single(copies, sizes, [own] * self.world_size).movedim(0, dim)

    def _scatter_sums(self, tensor: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        rows = tensor.movedim(dim, 0).contiguous()
        sizes = self._sizes(rows.shape[0], sizes)
        own = sizes[self.rank_in_group]
        if len(set(sizes)) == 1:
            sums = rows.new_empty(own, *rows.shape[1:])
            self._reduce_scatter_into(sums, rows)
        else:
            parts = self.all_to_all_single(rows, [own] * self.world_size, sizes)
            sums = parts.unflatten(0, (self.world_size, own)).sum(0, dtype=parts.dtype)
        return sums.movedim(0, dim).contiguous()

    def _sizes(self, total: int, given: list[int] | None) -> list[int]:
        sizes = [total // self.world_size] * self.world_size if given is None else given
        if len(sizes) != self.world_size or sum(sizes) != total:
            raise BadInputError(
                f"{total} rows cannot be cut into {sizes} for {self.world_size} ranks.",
                "Give sizes that add up, or rows that divide evenly.",
            )
        return sizes
