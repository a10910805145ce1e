"""Collectives between CUDA workers."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed.device_communicators import cuda_communicator
from vllm.platforms import current_platform

from hwplugin.common.parallel.communicator import Communicator
from hwplugin.kernels.dcp import peer
from hwplugin.kernels.dcp import triton_ops as dcp_triton
from hwplugin.kernels.dcp.partials import DcpKernels

# The cards on which cuBLAS reads past a token-major operand.
OVER_READING_MAJOR_CAPABILITY = 12


def card_reads_past_operands() -> bool:
    return bool(current_platform.get_device_capability().major == OVER_READING_MAJOR_CAPABILITY)


class CudaCommunicator(cuda_communicator.CudaCommunicator, Communicator):
    """vLLM's NCCL, all-reduce and expert paths, unchanged. The base stands in without PyNCCL."""

    makes_all2all_manager = False

    def automatic_dcp_merges(self, manager: Any) -> Sequence[str]:
        # vLLM's symmetric-memory merge needs no collective, so NCCL's all-to-all would be slower.
        if manager.direct_a2a and not self.matmul_reads_past_operands():
            return ("vllm",)
        # Sleep releases the buffers of PyNCCL alone, and it has no all-to-all.
        if get_current_vllm_config().model_config.enable_nccl_comm_suspend and not manager.use_a2a:
            return ("ag_rs", "vllm")
        return super().automatic_dcp_merges(manager)

    def matmul_reads_past_operands(self) -> bool:
        return card_reads_past_operands()

    def dcp_kernels(self) -> DcpKernels:
        return dcp_triton

    def peer_library(self, dtype: torch.dtype) -> ctypes.CDLL:
        return peer.cuda_library(dtype, [current_platform.get_device_capability().to_int()])

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if self._has_pynccl():
            return super().all_gatherv(input_, dim, sizes)
        return Communicator.all_gatherv(self, input_, dim, sizes)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if self._has_pynccl():
            return super().reduce_scatterv(input_, dim, sizes)
        return Communicator.reduce_scatterv(self, input_, dim, sizes)

    def _reduce_scatter_into(self, output: Tensor, input_: Tensor) -> None:
        if self._has_pynccl():
            self.pynccl_comm.reduce_scatter(output, input_)
        else:
            super()._reduce_scatter_into(output, input_)

    def _has_pynccl(self) -> bool:
        return self.pynccl_comm is not None and not self.pynccl_comm.disabled
