"""Lets a torch function stand where vLLM expects a Triton kernel."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

# Triton's launcher consumes these itself; a kernel never sees them.
_LAUNCH_OPTIONS = frozenset({"num_warps", "num_stages", "num_ctas", "launch_pdl"})


class TorchKernel:
    """A torch form with the launch protocol of a Triton kernel.

    The form takes the kernel's parameters, under the same names, and does the work of the whole
    grid at once. Each `*_ptr` arrives as a tensor, so most strides and tile sizes go unused. A form
    that needs the grid declares a keyword-only parameter `grid`.

    `register_kernels` installs an object with this protocol as it is. Its own adapter would copy
    `constexprs` from the kernel, which has none where vLLM runs without Triton.
    """

    constexprs: tuple[int, ...] = ()

    def __init__(self, form: Callable[..., None]) -> None:
        parameters = inspect.signature(form).parameters
        self.form = form
        self.arg_names = [name for name in parameters if name != "grid"]
        self._takes_grid = "grid" in parameters

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self.run, grid=grid)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.run(*args, **kwargs)

    def run(self, *args: Any, grid: Any = None, **kwargs: Any) -> None:
        arguments = {name: value for name, value in kwargs.items() if name not in _LAUNCH_OPTIONS}
        if self._takes_grid:
            arguments["grid"] = grid
        self.form(*args, **arguments)

    def warmup(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to compile."""
