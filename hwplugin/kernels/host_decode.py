"""Builds and calls the C form of decode attention, for the CPU that this process runs on."""

import ctypes
import functools
from typing import Any

import torch

from hwplugin.errors import UnsupportedError
from hwplugin.kernels import native
from hwplugin.kernels.paged_attention import Tile

DTYPES = (torch.bfloat16, torch.float32)
_ARGUMENT_TYPES: tuple[Any, ...] = (
    *[ctypes.c_void_p] * 5,
    *[ctypes.c_int64] * 4,
    *[ctypes.c_float] * 2,
    ctypes.c_int,
)


@functools.cache
def build(dtype: torch.dtype, dim: int) -> Any:
    if dtype not in DTYPES:
        raise UnsupportedError(f"The C decode kernel has no {dtype} form.", "Use bfloat16.")
    # gcc's OpenMP library is also torch's, so both use one pool of threads.
    flags = ["-fopenmp", f"-DDIM={dim}", f"-DBF16={int(dtype == torch.bfloat16)}"]
    function = native.load(native.gcc(), "host_decode.c", flags).decode
    function.argtypes, function.restype = _ARGUMENT_TYPES, None
    return function


def attend_one_query(
    query: torch.Tensor, cache_rows: torch.Tensor, tile: Tile, scale: float, soft_cap: float | None
) -> torch.Tensor:
    """Takes the place of `paged_attention.attend_one_query`."""
    requests, heads, dim = query.shape
    kv_heads = cache_rows.shape[1]
    # C sees addresses alone, so what it assumes is checked here.
    if not (cache_rows.is_cpu and cache_rows.is_contiguous() and cache_rows.dtype == query.dtype):
        raise UnsupportedError(
            "The C decode kernel needs a contiguous CPU cache of the queries' dtype.",
            "Set HWPLUGIN_HOST_C_DECODE=0.",
        )
    inputs = (
        query.contiguous(),
        cache_rows,
        tile.slots.contiguous(),
        tile.bias.to(query.dtype).contiguous(),
    )
    output = query.new_empty(query.shape)
    build(query.dtype, dim)(
        *(tensor.data_ptr() for tensor in (*inputs, output)),
        requests,
        tile.slots.shape[1],
        kv_heads,
        heads // kv_heads,
        scale,
        soft_cap or 0,
        torch.get_num_threads(),
    )
    return output
