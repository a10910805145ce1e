"""The model runner of the CUDA backend."""

from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class CudaModelRunner(GPUModelRunner):
    """vLLM's runner, unchanged: the MLA backend needs nothing from it."""
