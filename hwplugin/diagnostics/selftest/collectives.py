"""The items that every rank runs together, through the backend's own communicator.

Ranks share a seed, so each makes every rank's input. Small whole numbers sum exactly in any order.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch

from hwplugin.diagnostics.selftest import gaps
from hwplugin.diagnostics.selftest.gaps import Check, Gap
from hwplugin.diagnostics.selftest.problems import HIDDEN, LATENT, MLA_HEADS, TOKENS, normal
from hwplugin.kernels.dcp import cases as dcp_cases

# For each rank. Libraries choose an algorithm by the size of the message.
ROWS = (2, 64)
LARGEST_VALUE = 3


def _matmul(rank: Any, dtype: torch.dtype) -> Iterator[Gap]:
    x, weight = normal(dtype, TOKENS, HIDDEN), normal(dtype, HIDDEN, LATENT)
    actual = x.to(rank.device) @ weight.to(rank.device)
    yield gaps.relative("output", actual, x.float() @ weight.float(), dtype)


def _collective(name: str, rank: Any, dtype: torch.dtype) -> Iterator[Gap]:
    from vllm.distributed import get_tp_group  # on CUDA, it alone has vLLM's custom all-reduce

    link = get_tp_group().device_communicator
    place, world = link.rank_in_group, link.world_size
    for rows in ROWS:
        shape = (world, world * rows, HIDDEN)
        inputs = torch.randint(-LARGEST_VALUE, LARGEST_VALUE + 1, shape, dtype=dtype)
        actual, expected = _exchange(name, link, inputs[place].to(rank.device, copy=True), inputs)
        yield gaps.absolute(f"result for {world * rows} rows", actual, expected)


def _exchange(name: str, link: Any, own: torch.Tensor, inputs: torch.Tensor) -> tuple[Any, Any]:
    """What this rank gets, and what it should."""
    place, world = link.rank_in_group, link.world_size
    even = [len(own) // world] * world
    uneven = [even[0] - 1, *even[2:], even[0] + 1]
    match name:
        case "all_reduce":
            return link.all_reduce(own), inputs.sum(0)
        case "all_gather":
            return link.all_gather(own, 0), inputs.flatten(0, 1)
        case "all_gatherv":
            parts = [rows[:size] for rows, size in zip(inputs, uneven, strict=True)]
            return link.all_gatherv(own[: uneven[place]], 0, uneven), torch.cat(parts)
        case "reduce_scatter":
            return link.reduce_scatter(own, 0), inputs.sum(0).split(even)[place]
        case "reduce_scatterv":
            return link.reduce_scatterv(own, 0, uneven), inputs.sum(0).split(uneven)[place]
        case "all_to_all":
            return link.all_to_all_single(own), inputs.split(even, 1)[place].flatten(0, 1)
        case "broadcast":
            return link.broadcast(own, world - 1), inputs[-1]
    # Around a ring, which rank 0 starts.
    if place == 0:
        link.send(own)
    received = link.recv(own.shape, own.dtype)
    if place > 0:
        link.send(own)
    return received, inputs[place - 1]


def _merge(name: str, rank: Any, dtype: torch.dtype) -> Iterator[Gap]:
    from hwplugin.common.parallel.dcp_merges import CHECK_TOKENS, MERGES

    place, world = rank.group.rank_in_group, rank.group.world_size
    merge = MERGES[name](rank.group, dtype, rank.device)
    for tokens in CHECK_TOKENS:
        shape = (world, tokens, world * MLA_HEADS, LATENT)
        case = dcp_cases.make_case(*shape, dtype, rank.device, seed=tokens)
        actual, expected = merge(case.ranks[place]), case.merged.chunk(world, 1)[place]
        yield gaps.absolute("output", actual, expected, dcp_cases.allowed_error(dtype))


_COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "all_gatherv",
    "reduce_scatter",
    "reduce_scatterv",
    "all_to_all",
    "broadcast",
    "send+recv",
)
CHECKS: Mapping[str, Check] = MappingProxyType(
    {
        "matmul_on_each_device": _matmul,
        **{name: partial(_collective, name) for name in _COLLECTIVES},
        **{f"dcp_merge:{name}": partial(_merge, name) for name in ("a2a", "ag_rs", "peer")},
    }
)
