"""The model runner of the CUDA backend."""

from hwplugin import envs
from hwplugin.backends.cuda.communicator import card_reads_past_operands
from hwplugin.common.model_runner import PluginModelRunner
from hwplugin.common.parallel.dcp import guard_matmuls


class CudaModelRunner(PluginModelRunner):
    """vLLM's runner, with our DCP merge and the guard of MLA's matmuls."""

    def load_model(self, *args: object, **kwargs: object) -> None:
        super().load_model(*args, **kwargs)
        if not card_reads_past_operands() or envs.MLA_BACKEND.get() == "vllm":
            return
        for model in self.loaded_models():
            for layer in model.modules():
                # A sharded layer's guard comes with its merge, and goes with it.
                if getattr(layer, "dcp_manager", None) is None:
                    guard_matmuls(layer)
