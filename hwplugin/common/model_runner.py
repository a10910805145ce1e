"""What every backend's model runner does."""

from typing import Any

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from hwplugin.common.parallel.dcp import install_dcp_merge


class PluginModelRunner(GPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        install_dcp_merge(self.loaded_models(), self.parallel_config, self.device)

    def loaded_models(self) -> list[torch.nn.Module]:
        """The target, and its draft if that is a model."""
        draft = getattr(self.speculator, "model", None)
        return [model for model in (self.model, draft) if isinstance(model, torch.nn.Module)]
