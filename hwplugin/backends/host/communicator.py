"""Collectives between host workers, over gloo."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from hwplugin import envs
from hwplugin.common.parallel.communicator import Communicator
from hwplugin.kernels.dcp import peer
from hwplugin.kernels.dcp.partials import DcpKernels


class HostCommunicator(Communicator):
    def automatic_dcp_merges(self, manager: Any) -> Sequence[str]:
        return ("peer", "a2a")

    def matmul_reads_past_operands(self) -> bool:
        """It does not, but host is where the cure is proved."""
        return True

    def dcp_kernels(self) -> DcpKernels:
        if envs.MLA_BACKEND.get() != "triton":
            return super().dcp_kernels()
        from hwplugin.kernels.dcp import triton_ops as dcp_triton  # imports Triton

        return dcp_triton

    def peer_library(self, dtype: torch.dtype) -> ctypes.CDLL:
        return peer.host_library(dtype)
