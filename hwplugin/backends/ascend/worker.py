"""The worker of the Ascend backend. Memory profiling, warm-up and capture are vLLM's own."""

from functools import partial

import torch
import torch_npu
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker.utils import request_memory
from vllm.v1.worker.worker_base import CompilationTimes

from hwplugin import envs, moved
from hwplugin.backends.ascend import affinity, allocator
from hwplugin.backends.ascend.chip import chip_in_use
from hwplugin.backends.ascend.fused import dispatcher
from hwplugin.backends.ascend.model_runner import NPUModelRunner
from hwplugin.backends.ascend.speedups import replay, trial
from hwplugin.common.checks.usage import refuse_unsupported_config
from hwplugin.common.ranks import agreement
from hwplugin.errors import BadInputError
from hwplugin.hardware.ascend import RECORD
from hwplugin.hardware.records import Chip
from hwplugin.portable.worker import PortableWorker

logger = init_logger(f"vllm.{__name__}")

__getattr__ = moved.old_names(__name__)


class AscendWorker(PortableWorker):
    local_rank: int
    chip: Chip
    available_kv_cache_memory_bytes: int

    def init_device(self) -> None:
        # Unlike on CUDA, a data-parallel engine is assigned only its own share of the devices.
        if (assigned := self.parallel_config.assigned_physical_gpu_ids) is not None:
            set_assigned_physical_gpu_ids(assigned)
        else:
            self.local_rank = self.parallel_config.get_local_gpu_index(self.local_rank)
        allocator.prefer_expandable_segments()  # a worker under Ray inherits no environment
        device = _claim_device(self.local_rank)
        self.chip = chip_in_use()
        # Without npu-smi, the front end has had to guess the chip.
        refuse_unsupported_config(self.vllm_config, RECORD.name, self.chip)
        if buffer := dispatcher.buffer_for(self.vllm_config):
            envs.HCCL_BUFFSIZE.set(str(buffer.mib))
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
        if not self.cache_config.kv_cache_memory_bytes:  # vLLM does this for CUDA alone
            self.cudagraph_memory_estimate = self.model_runner.profile_cudagraph_memory()
            self.available_kv_cache_memory_bytes -= self.cudagraph_memory_estimate
            available -= self.cudagraph_memory_estimate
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

    def compile_or_warm_up_model(self) -> CompilationTimes:
        runner = self.model_runner
        with runner.eagerly():  # so that the first replay is that of the check
            times = super().compile_or_warm_up_model()
        if any(agreement.gather(bool(runner.cudagraph_manager.graphs), get_world_group())):
            what = "graphs with a second stream" if envs.ASCEND_SHARED_STREAM.get() else "graphs"
            if not trial.passes(envs.ASCEND_GRAPHS, what, partial(replay.gap_to_eager, self)):
                runner.drop_graphs()
        return times

    def _make_model_runner(self) -> NPUModelRunner:
        path = self.chip.model_runner
        runner_class = resolve_obj_by_qualname(path) if path else NPUModelRunner
        return runner_class(self.vllm_config, self.device)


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
    torch_npu.npu.set_compile_mode(jit_compile=False)  # a 310P would compile for each new shape
    return device
