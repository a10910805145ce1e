"""Builds and calls the C form of decode attention, for the CPU that this process runs on."""

import ctypes
import functools
import platform
import subprocess
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from hwplugin.errors import UnsupportedError
from hwplugin.kernels.paged_attention import Tile

DTYPES = (torch.bfloat16, torch.float32)
BUILD_SECONDS = 120
# gcc's OpenMP library is also torch's, so both use one pool of threads.
_COMPILE = ("gcc", "-O3", "-march=native", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC")
_X86_FLAGS = ("-mprefer-vector-width=512",)
_ARGUMENT_TYPES: tuple[Any, ...] = (
    *[ctypes.c_void_p] * 5,
    *[ctypes.c_int64] * 4,
    *[ctypes.c_float] * 2,
    ctypes.c_int,
)


@functools.cache
def build(dtype: torch.dtype, dim: int) -> Any:
    """Takes under a second, so nothing is kept on disk, where another CPU might find it."""
    if dtype not in DTYPES:
        raise UnsupportedError(f"The C decode kernel has no {dtype} form.", "Use bfloat16.")
    source = resources.files("hwplugin") / "csrc" / "host_decode.c"
    flags = [f"-DDIM={dim}", f"-DBF16={int(dtype == torch.bfloat16)}"]
    if platform.machine() == "x86_64":
        flags += _X86_FLAGS
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = str(Path(folder, "host_decode.so"))
            command = [*_COMPILE, *flags, str(source), "-o", library, "-lm"]
            subprocess.run(
                command, check=True, capture_output=True, text=True, timeout=BUILD_SECONDS
            )
            function = ctypes.CDLL(library).decode
    except (OSError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip()
        raise UnsupportedError(
            f"The C decode kernel could not be built: {cause}.", "Install gcc for faster decoding."
        ) from None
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
