"""A card and fellow ranks that are not there. Only the meta-device check's process uses them."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from hwplugin.topology.machines.devices import GIB, Device
from hwplugin.topology.serving.layout import MAX_DEVICES

FAKE_BACKEND = "fake"  # torch's process group whose collectives do nothing
COMMUNICATOR = (
    "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
)
# An H100's. They size workspaces, which are not counted.
MULTIPROCESSORS = 132
SHARED_MEMORY_BYTES = 227 << 10


class GpuTensorsOnMeta(TorchFunctionMode):
    """For the layers that name their device, which the default device does not reach."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "meta"
        if function is torch.Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], "meta", *args[2:])
        return function(*args, **kwargs)


def _is_gpu(device: Any) -> bool:
    return isinstance(device, int) or (
        isinstance(device, str | torch.device) and "cuda" in str(device)
    )


@contextlib.contextmanager
def absent_card(device: Device) -> Iterator[None]:
    """Enter before vLLM is imported. Without NVML, it learns about the card from torch."""
    # The stand-in for the driver has none of the functions that vLLM's extensions name.
    sys.setdlopenflags(os.RTLD_LAZY)
    # Humming calls the driver and starts a compiler when imported. vLLM has other kernels.
    sys.modules["humming"] = None  # type: ignore[assignment]
    major, minor = divmod(device.capability or 0, 10)
    properties = SimpleNamespace(
        name=device.name.upper(),
        major=major,
        minor=minor,
        total_memory=int(device.memory_gib * GIB),
        multi_processor_count=MULTIPROCESSORS,
        shared_memory_per_block_optin=SHARED_MEMORY_BYTES,
        is_integrated=False,
    )
    with (
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda device=None: properties,
            current_device=lambda: 0,
            Stream=mock.Mock,
            Event=mock.Mock,
        ),
        mock.patch("torch.accelerator.current_device_index", return_value=0),
        GpuTensorsOnMeta(),
    ):
        from vllm.platforms import current_platform

        with mock.patch.object(
            type(current_platform), "device_count", return_value=MAX_DEVICES, create=True
        ):
            yield


@contextlib.contextmanager
def as_rank(rank: int, config: Any, communicator: str = COMMUNICATOR) -> Iterator[None]:
    """vLLM forms its own groups, over a backend that opens no socket and waits for nobody."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.platforms import current_platform
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    init_workspace_manager(torch.device("meta"))
    parallel, new_group = config.parallel_config, torch.distributed.new_group
    torch.distributed.init_process_group(
        FAKE_BACKEND, store=FakeStore(), rank=rank, world_size=parallel.world_size_across_dp
    )
    try:
        with (
            mock.patch("torch.distributed.new_group", lambda ranks, **_: new_group(ranks)),
            mock.patch.object(MessageQueue, "create_from_process_group", return_value=None),
            mock.patch.object(parallel_state, "in_the_same_node_as", _all_on_one_node),
            mock.patch.object(
                type(current_platform), "get_device_communicator_cls", return_value=communicator
            ),
        ):
            parallel_state.init_distributed_environment(
                parallel.world_size, rank, "", 0, FAKE_BACKEND
            )
            parallel_state.initialize_model_parallel(
                parallel.tensor_parallel_size,
                parallel.pipeline_parallel_size,
                parallel.prefill_context_parallel_size,
                parallel.decode_context_parallel_size,
            )
            yield
    finally:
        reset_workspace_manager()
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()


def _all_on_one_node(group: Any, source_rank: int = 0) -> list[bool]:
    return [True] * group.size()
