"""What the layers of one forward pass share, so that only the first of them works it out."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

Value = TypeVar("Value")


def once_a_step(key: Hashable, make: Callable[[], Value]) -> Value:
    shared = get_forward_context().additional_kwargs.setdefault(__name__, {})
    if key not in shared:
        shared[key] = make()
    return shared[key]


def is_captured() -> bool:
    """Whether this pass is being recorded, in which case more operators cost the CPU nothing."""
    return get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.FULL


def take_padding() -> Tensor | None:
    """Which of the step's tokens are padding, if that is known.

    vLLM's routers no longer see it afterwards. They would give such tokens the expert -1, which
    neither sorting nor dispatch allows.
    """

    def take() -> Tensor | None:
        context = get_forward_context()
        marks = context.is_padding
        is_padding = None if marks is None else get_moe_padding_mask(len(marks))
        context.is_padding = None
        return is_padding

    return once_a_step("padding", take)
