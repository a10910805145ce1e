"""A weight that keeps unsafe operands away from its batched matmul."""

from collections.abc import Callable
from typing import Any

import torch

from hwplugin.kernels import head_major


class GuardedWeight(torch.nn.Parameter):
    """In `torch.bmm(x, weight)`, an `x` whose heads interleave is first made head-major.

    vLLM's MLA layers call bmm from many places, some in the middle of a model's forward pass. The
    weight is the one thing that they all share.
    """

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            # Inductor lays out a compiled graph's operands as it sees fit.
            if function is torch.bmm and args and not torch.compiler.is_compiling():
                args = (head_major.as_disjoint(args[0]), *args[1:])
            return function(*args, **(kwargs or {}))


def guard(weight: torch.Tensor | None) -> None:
    """In place, so that the layer, its reloads and its other readers keep the same object."""
    if type(weight) is torch.nn.Parameter:
        weight.__class__ = GuardedWeight
