"""The two collectives that HCCL lacks on a 310P, made from its all-gather."""

import torch
from torch import Tensor

from hwplugin.backends.ascend.communicator import AscendCommunicator


class Atlas310PCommunicator(AscendCommunicator):
    def all_reduce(self, input_: Tensor) -> Tensor:
        if input_.dtype == torch.int64:
            return self.all_gather(input_[None], 0).sum(0)
        return super().all_reduce(input_)

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        return tensor.copy_(self.all_gather(tensor[None], 0)[src])
