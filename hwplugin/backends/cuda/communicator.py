"""Collectives between CUDA workers."""

from vllm.distributed.device_communicators import cuda_communicator


class CudaCommunicator(cuda_communicator.CudaCommunicator):
    """vLLM's NCCL and custom all-reduce paths, unchanged."""
