"""Runs kernels as serving does: captured once, and replayed on inputs that have changed since."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def replayed(
    launch: Callable[[], Result], change: Callable[[], object], device: torch.device, graph: bool
) -> Result:
    """The result of `launch` on its inputs as `change` leaves them.

    `launch` must have run before, so that nothing is compiled during the capture. Without `graph`
    or a GPU, it is simply called after the change.
    """
    if not graph or device.type != "cuda":
        change()
        return launch()
    captured = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, go on calling CUDA.
    with torch.cuda.device(device), torch.cuda.graph(captured, capture_error_mode="thread_local"):
        result = launch()
    change()
    captured.replay()
    torch.cuda.synchronize(device)
    return result
