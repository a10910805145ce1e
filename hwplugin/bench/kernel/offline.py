"""Compile the Triton kernels that a launcher would run, for a card that need not be present."""

import contextlib
import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from hwplugin.bench.kernel.machine_code import WARP_SIZE, product_loop, shared_bytes


@dataclass(frozen=True)
class Resources:
    """What one compiled kernel takes from a card, and which instructions it is made of."""

    name: str
    warps: int
    registers: int
    shared_bytes: int
    spill_bytes: int
    tensor_core_instructions: int
    async_copies: int
    loop_shared_bytes: int = 0
    """What a program moves to and from shared memory in one pass of its loop of products."""


@dataclass(frozen=True)
class _AbsentDriver:
    """As much of a Triton driver as compiling asks for."""

    capability: int

    def get_current_device(self) -> str:
        # Triton keeps compiled kernels per device, so each target has to look like a new one.
        return f"absent-sm{self.capability}"

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, WARP_SIZE)


@contextlib.contextmanager
def compile_launches(capability: int) -> Iterator[list[Any]]:
    """Turn every Triton launch into a compilation, and collect the compiled kernels.

    Going through the real launcher keeps the alignment facts that Triton draws from the
    arguments; without them the same source compiles to a very different kernel.
    """
    kernels: list[Any] = []
    run = JITFunction.run

    def compile_only(function: Any, *args: Any, **kwargs: Any) -> Any:
        kernels.append(run(function, *args, **{**kwargs, "warmup": True}))
        return kernels[-1]

    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentDriver(capability)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels


def dump_binary(kernel: Any, *options: str) -> str:
    """The output of the cuobjdump that ships with Triton."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *options, binary.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@functools.cache
def read_resources(kernel: Any) -> Resources:
    dump = dump_binary(kernel, "--dump-resource-usage", "--dump-sass")
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", dump)}
    return Resources(
        name=kernel.name,
        warps=kernel.metadata.num_warps,
        registers=usage["REG"],
        shared_bytes=kernel.metadata.shared,
        spill_bytes=usage["STACK"] + usage["LOCAL"],
        tensor_core_instructions=len(re.findall(r"\bHG?MMA\b", dump)),
        async_copies=len(re.findall(r"\bLDGSTS\b", dump)),
        loop_shared_bytes=kernel.metadata.num_warps * sum(map(shared_bytes, product_loop(dump))),
    )
