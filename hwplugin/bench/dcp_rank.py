"""What each rank of `hwplugin bench dcp` runs: vLLM's real groups, with no model."""

import time
from collections.abc import Callable
from typing import Any

import torch
from vllm.platforms import current_platform

from hwplugin.bench.dcp import STOCK, STOCK_A2A, Workload
from hwplugin.common.parallel.dcp import LayerMerge
from hwplugin.common.parallel.dcp_merges import MERGES
from hwplugin.common.ranks import agreement
from hwplugin.errors import HwpluginError, UnsupportedError
from hwplugin.harness.dcp_group import ROPE_DIM as ROPE_DIM
from hwplugin.harness.dcp_group import Rank
from hwplugin.harness.dcp_group import join as join
from hwplugin.kernels.dcp import cases as dcp_cases
from hwplugin.kernels.dcp.partials import Partials

Combine = Callable[..., torch.Tensor]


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
