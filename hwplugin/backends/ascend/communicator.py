"""Collectives between NPU workers, over HCCL, which takes contiguous tensors alone."""

from torch import Tensor

from hwplugin.common.parallel.communicator import Communicator


class AscendCommunicator(Communicator):
    def all_reduce(self, input_: Tensor) -> Tensor:
        return super().all_reduce(input_.contiguous())

    def send(self, tensor: Tensor, dst: int | None = None) -> None:
        super().send(tensor.contiguous(), dst)
