"""The worker of the Ascend backend. Memory profiling, warm-up and capture are vLLM's own."""

import torch
import torch_npu
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker.utils import request_memory

from hwplugin import envs, moved
from hwplugin.backends.ascend import affinity
from hwplugin.backends.ascend.model_runner import NPUModelRunner
from hwplugin.errors import BadInputError
from hwplugin.hardware.ascend import RECORD
from hwplugin.hardware.records import Chip
from hwplugin.portable.worker import PortableWorker

logger = init_logger(f"vllm.{__name__}")

__getattr__ = moved.old_names(__name__)


class AscendWorker(PortableWorker):
    local_rank: int
    chip: Chip

    def init_device(self) -> None:
        # Unlike on CUDA, a data-parallel engine is assigned only its own share of the devices.
        if (assigned := self.parallel_config.assigned_physical_gpu_ids) is not None:
            set_assigned_physical_gpu_ids(assigned)
        else:
            self.local_rank = self.parallel_config.get_local_gpu_index(self.local_rank)
        device = _claim_device(self.local_rank)
        self.chip = _chip_of(device)
        if envs.ASCEND_BIND_CPUS.get():
            affinity.bind_to_npu(current_platform.device_id_to_physical_device_id(self.local_rank))
        self.local_rank = device.index  # off CUDA, vLLM's groups take it for the device's index
        self.join_ranks(device)

        # The roll call's all-reduce has made HCCL take those groups' buffers.
        torch.accelerator.empty_cache()
        self.init_snapshot = MemorySnapshot(device=device)
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        self._init_workspace_and_model_runner()

    def determine_available_memory(self) -> int:
        available = super().determine_available_memory()
        elements = self.chip.limits.most_cache_elements
        if elements is None:
            return available
        # Linear layers share the memory of those that attend.
        layers = self.model_config.get_num_layers_by_block_type(self.parallel_config) or 1
        most = layers * elements * self.model_config.dtype.itemsize
        if available > most:
            logger.info(
                "hwplugin keeps each layer's cache under the 4 GiB that attention can index."
            )
        return min(available, most)

    def _make_model_runner(self) -> NPUModelRunner:
        return NPUModelRunner(self.vllm_config, self.device)


def _claim_device(local_rank: int) -> torch.device:
    visible = torch_npu.npu.device_count()
    try:
        index = current_platform.logical_device_id_to_visible_device_id(local_rank)
    except IndexError:
        index = local_rank
    if max(index, local_rank) >= visible:
        raise BadInputError(
            f"A worker needs NPU {index} of this node for its own, but {visible} are visible.",
            "Use a smaller layout, or check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES.",
        )
    device = torch.device("npu", index)
    torch_npu.npu.set_device(device)
    return device


def _chip_of(device: torch.device) -> Chip:
    soc = torch_npu.npu.get_soc_version()
    for chip in RECORD.chips:
        if soc in chip.soc_versions:
            return chip
    raise RECORD.refusal_of_chip(f"{torch_npu.npu.get_device_name(device.index)} (SoC {soc})")
