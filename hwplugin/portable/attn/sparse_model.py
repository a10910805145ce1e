"""vLLM's generic DeepSeek model, with an indexer's choice handed on between pipeline stages."""

from typing import Any

import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.models import utils
from vllm.model_executor.models.deepseek_v2 import DeepseekV2Model
from vllm.sequence import IntermediateTensors


class PipelinedSparseModel(DeepseekV2Model):
    """A stage may start on a layer that shares the indexer of an earlier stage."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._handed_on: dict[str, torch.Tensor] = {}
        if self.is_v32:
            layer = next(one for one in self.modules() if isinstance(one, MLAAttention))
            layers = range(self.config.num_hidden_layers)
            self._handed_on = utils.pp_topk_buffers(
                self.config, layer.impl.topk_indices_buffer, layers
            )
            self.make_empty_intermediate_tensors = utils.make_empty_intermediate_tensors_factory(
                ["hidden_states", "residual"], self.hidden_size, self._handed_on
            )

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> Any:
        if intermediate_tensors is not None:
            utils.copy_pp_buffers(intermediate_tensors, self._handed_on)
            # No choice is sent for a graph's padding rows. An old one lies outside their requests.
            for name in self._handed_on:
                intermediate_tensors[name].zero_()
        output = super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)
        if isinstance(output, IntermediateTensors):
            for name, buffer in self._handed_on.items():
                output[name] = buffer[: len(positions)]
        return output
