"""The job that compiles a variant. It opens no GPU, and leaves the binary in Triton's cache."""

import torch

from hwplugin.bench.kernel.compile import ATTENTION_KERNELS, broken_limits, describe_kernels
from hwplugin.bench.kernel.offline import compile_launches
from hwplugin.bench.tune import launches
from hwplugin.bench.tune.report import Row
from hwplugin.bench.tune.subject import KV_DTYPES, Variant, make_problem
from hwplugin.kernels.mla.tiling import Card

_BATCH = 8
_CONTEXT = 4096


def compile_variant(
    variant: Variant, card: Card, capability: int, kv_dtype: str | None = None
) -> Row:
    """The resources of `card`'s kernel as a binary for `capability`, and the limits it breaks."""
    kv_dtype = kv_dtype or KV_DTYPES[variant.cache_format]
    problem = make_problem(kv_dtype, variant.tiling.queries, _BATCH, _CONTEXT)
    given = launches.arguments(variant.family, problem, torch.device("meta"))
    with compile_launches(capability) as kernels:
        launches.kernel(variant.family, card, variant.tiling)(**given)
    setting = {
        "target": f"sm{card.capability}",
        "kv_dtype": kv_dtype,
        "heads": problem.heads,
        "shared_limit_bytes": card.shared_bytes,
    }
    attention = [kernel for kernel in kernels if kernel.name in ATTENTION_KERNELS]
    [row] = describe_kernels(attention, setting, variant.tiling)
    return row | {"problems": broken_limits(row)}
