"""What each rank of `hwplugin bench dcp` runs: vLLM's real groups, with no model."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm import distributed
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.ops.dcp import MLADCPManager

from hwplugin.bench.dcp import STOCK, STOCK_A2A, Workload
from hwplugin.common.parallel.dcp import LayerMerge
from hwplugin.common.parallel.dcp_merges import MERGES
from hwplugin.common.ranks import agreement
from hwplugin.errors import BadInputError, HwpluginError, UnsupportedError
from hwplugin.kernels.dcp import cases as dcp_cases
from hwplugin.kernels.dcp.partials import Partials

ROPE_DIM = 64
Combine = Callable[..., torch.Tensor]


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


def measure(rank: Rank, workload: Workload) -> dict[str, Any]:
    """Seconds a call, by token count, merge and round. The merges take turns within a round."""
    dtype = getattr(torch, workload.dtype)
    merges, skipped = _start_merges(rank, workload, dtype)
    seconds: dict[int, dict[str, list[float]]] = {}
    for tokens in workload.tokens:
        shape = (rank.group.world_size, tokens, workload.heads, workload.dim)
        case = _full_case(*shape, dtype, rank.device)
        for name, combine in merges.items():
            _check(rank, name, combine, case)
        seconds[tokens] = {name: [] for name in merges}
        for _ in range(workload.rounds):
            for name, combine in merges.items():
                seconds[tokens][name].append(_time(rank, combine, case, workload.calls))
    return {
        "backend": str(current_platform.hwplugin_backend),
        "device": current_platform.get_device_name(),
        "seconds": seconds,
        "skipped": skipped,
    }


def _start_merges(
    rank: Rank, workload: Workload, dtype: torch.dtype
) -> tuple[dict[str, Combine], dict[str, str]]:
    shape = (workload.heads, workload.dim, dtype)
    merges, skipped = {STOCK: rank.manager(*shape).combine}, {}
    if current_platform.is_cuda_alike():
        merges[STOCK_A2A] = rank.manager(*shape, backend="a2a").combine
    else:
        skipped[STOCK_A2A] = "Its kernels need a GPU."
    for name, kind in MERGES.items():
        try:
            merges[name] = LayerMerge(kind(rank.group, dtype, rank.device), True).combine
        except UnsupportedError as error:
            skipped[name] = error.cause
    return merges, skipped


def _full_case(
    world: int, tokens: int, heads: int, dim: int, dtype: torch.dtype, device: torch.device
) -> dcp_cases.MergeCase:
    """No row is empty, so no merge can skip work."""
    generator = torch.Generator().manual_seed(0)
    values = torch.empty(world, tokens, heads, dim, dtype=dtype).uniform_(
        -1, 1, generator=generator
    )
    lses = torch.randn(world, tokens, heads, generator=generator)
    starts = torch.arange(tokens + 1, dtype=torch.int32, device=device)
    return dcp_cases.MergeCase(
        [
            Partials(own.to(device), lse.to(device), starts.diff(), starts)
            for own, lse in zip(values, lses, strict=True)
        ],
        (lses.double().softmax(0)[..., None] * values).sum(0),
    )


def _arguments(rank: Rank, case: dcp_cases.MergeCase) -> tuple[Any, ...]:
    """Copies, because vLLM's default merge overwrites its inputs."""
    own = case.ranks[rank.group.rank_in_group]
    lengths = {"seq_lens": own.seq_lens, "query_start_loc": own.query_starts}
    return (own.values.clone(), own.lse.clone()), lengths


def _check(rank: Rank, name: str, combine: Combine, case: dcp_cases.MergeCase) -> None:
    def compare() -> None:
        partials, lengths = _arguments(rank, case)
        result = combine(*partials, **lengths)
        if mismatch := case.describe_mismatch(rank.group.rank_in_group, result):
            raise HwpluginError(f"The {name} merge is wrong: {mismatch}.", "Do not use it here.")

    agreement.on_all_ranks(compare, rank.group)


def _time(rank: Rank, combine: Combine, case: dcp_cases.MergeCase, calls: int) -> float:
    # Fresh inputs for each call: reused ones would shrink to denormals, which are slow.
    batches = [_arguments(rank, case) for _ in range(calls)]
    rank.synchronize()
    rank.group.barrier()
    start = time.perf_counter()
    for partials, lengths in batches:
        combine(*partials, **lengths)
    rank.synchronize()
    return (time.perf_counter() - start) / calls
