"""Joins the ranks of a `RankPool` in vLLM's real DCP group, with no model."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm import distributed
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.ops.dcp import MLADCPManager

from hwplugin.errors import BadInputError

ROPE_DIM = 64


@dataclass(frozen=True)
class Rank:
    config: VllmConfig
    device: torch.device
    group: Any  # the DCP group, which holds every rank

    def manager(self, heads: int, dim: int, dtype: torch.dtype, backend: str = "ag_rs") -> Any:
        """vLLM's own, as an MLA layer builds it. `heads` are the whole group's."""
        config = copy.copy(self.config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.dcp_comm_backend = backend
        return MLADCPManager(
            config,
            self.device,
            num_heads=heads // self.group.world_size,
            query_head_dim=dim + ROPE_DIM,
            output_head_dim=dim,
            query_dtype=dtype,
            output_dtype=dtype,
            padded_num_heads=None,
            is_lse_base_on_e=True,
            use_pcp=False,
        )

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()


@contextlib.contextmanager
def join(rank: int, world: int, rendezvous: str) -> Iterator[Rank]:
    if not hasattr(type(current_platform), "hwplugin_backend"):
        raise BadInputError("hwplugin is not vLLM's platform here.", "Unset HWPLUGIN_BACKEND.")
    device = torch.device(current_platform.device_type)
    if device.type != "cpu":
        if world > (present := current_platform.device_count()):
            raise BadInputError(
                f"{world} ranks need {world} devices, but {present} are visible.",
                "Lower --ranks, or set HWPLUGIN_BACKEND=host.",
            )
        device = torch.device(device.type, rank)
        current_platform.set_device(device)
    torch.set_num_threads(1)
    load_general_plugins()
    current_platform.register_triton_kernel_overrides()
    parallel = ParallelConfig(tensor_parallel_size=world, decode_context_parallel_size=world)
    config = VllmConfig(parallel_config=parallel)
    config.kernel_config.enable_jit_warmup = False
    with set_current_vllm_config(config), torch.inference_mode():
        distributed.init_distributed_environment(
            world, rank, rendezvous, rank, current_platform.dist_backend
        )
        distributed.initialize_model_parallel(world, decode_context_model_parallel_size=world)
        yield Rank(config, device, distributed.get_dcp_group())
        distributed.destroy_model_parallel()
