"""The model runner of the CUDA backend."""

from hwplugin.common.model_runner import PluginModelRunner


class CudaModelRunner(PluginModelRunner):
    """vLLM's runner, with our DCP merge."""
