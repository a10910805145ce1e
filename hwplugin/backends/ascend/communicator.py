"""Collectives between NPU workers, over HCCL, which takes contiguous tensors alone."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

from hwplugin import envs
from hwplugin.backends.ascend.chip import chip_in_use
from hwplugin.backends.ascend.fused.dispatcher import buffer_for
from hwplugin.common.parallel.communicator import Communicator
from hwplugin.hardware.dispatch import USUAL_BUFFER_MIB

_ON_VECTOR_CORES = 3


class AscendCommunicator(Communicator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """HCCL reads a group's settings at its first collective."""
        super().__init__(*args, **kwargs)
        if settings := self._settings():
            options = self.device_group._get_backend(self.device).options
            options.hccl_config = options.hccl_config | settings

    def _settings(self) -> dict[str, int]:
        settings = {}
        # HCCL calls the result unpredictable if several groups use the vector cores at once.
        is_first_choice = self.unique_name.partition(":")[0] == "tp"
        is_wanted = envs.ASCEND_VECTOR_COLLECTIVES.get() and not envs.HCCL_OP_EXPANSION_MODE.get()
        if is_first_choice and is_wanted and chip_in_use().has_vector_collectives:
            settings["hccl_op_expansion_mode"] = _ON_VECTOR_CORES
        # Every group would take the large buffer that only dispatch needs.
        config = get_current_vllm_config_or_none()
        if config and (buffer := buffer_for(config)) and buffer.mib > USUAL_BUFFER_MIB:
            settings["hccl_buffer_size"] = USUAL_BUFFER_MIB
        return settings

    def all_reduce(self, input_: Tensor) -> Tensor:
        return super().all_reduce(input_.contiguous())

    def send(self, tensor: Tensor, dst: int | None = None) -> None:
        super().send(tensor.contiguous(), dst)
