"""vLLM's prompt embeddings, reached as tensors: its kernel takes a table of raw addresses."""

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch


class PortablePromptEmbedsState:
    """Stands in for `PromptEmbedsState`. The host knows which rows each step takes."""

    def __init__(
        self, max_num_reqs: int, hidden_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._dtype = dtype
        self._device = device
        # By request: the prompt positions that have an embedding, and those embeddings.
        self._prompts: dict[str, tuple[np.ndarray, Tensor]] = {}

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        self.remove_request(new_req_data.req_id)
        embeds = new_req_data.prompt_embeds
        if embeds is None:
            return
        positions = np.arange(len(embeds))
        if new_req_data.prompt_is_token_ids is not None:
            positions = np.flatnonzero(np.logical_not(new_req_data.prompt_is_token_ids))
            embeds = embeds[torch.from_numpy(positions)]
        on_device = async_tensor_h2d(embeds, device=self._device, dtype=self._dtype)
        self._prompts[new_req_data.req_id] = (positions, on_device)

    def remove_request(self, req_id: str) -> None:
        self._prompts.pop(req_id, None)

    def apply_staged_writes(self) -> None:
        """Nothing is staged."""

    def apply(
        self, input_batch: InputBatch, num_computed_tokens: Tensor, inputs_embeds: Tensor
    ) -> None:
        rows, chunks = [], []
        for request, req_id in enumerate(input_batch.req_ids):
            if req_id not in self._prompts:
                continue
            positions, embeds = self._prompts[req_id]
            start = input_batch.num_computed_prefill_tokens_np[request]
            end = start + input_batch.num_scheduled_tokens[request]
            first, last = positions.searchsorted([start, end])
            if first < last:
                rows.append(positions[first:last] - start + input_batch.query_start_loc_np[request])
                chunks.append(embeds[first:last])
        if rows:
            index = async_tensor_h2d(np.concatenate(rows), device=self._device)
            inputs_embeds[index] = torch.cat(chunks)
