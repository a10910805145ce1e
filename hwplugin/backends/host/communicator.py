"""Collectives between host workers."""

from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class HostCommunicator(DeviceCommunicatorBase):
    """vLLM's torch.distributed collectives, over gloo."""
