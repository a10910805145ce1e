"""vLLM's Gated DeltaNet layer, with its weights and projections, on our torch form of the rule."""

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from hwplugin.portable.linear.batch import Batch
from hwplugin.portable.linear.mixer import Mixer, Pages
from hwplugin.portable.linear.model_state import DeltaNetBackend
from hwplugin.portable.linear.places import Places, Step


class TorchDeltaNet(QwenGatedDeltaNetAttention):
    def get_attn_backend(self) -> type[DeltaNetBackend]:
        return DeltaNetBackend

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        """It comes as bytes, less each page's padding."""
        page_bytes = kv_cache.stride(0)
        whole = kv_cache.as_strided((len(kv_cache), page_bytes), (page_bytes, 1))
        self.kv_cache = (whole.view(torch.int32),)

    def forward(self, hidden_states: Tensor) -> Tensor:
        inputs, gate, strength, rate = self._project(hidden_states)
        output = torch.zeros_like(gate)
        steps = get_forward_context().attn_metadata
        if not steps:
            self._rehearse(inputs, strength, rate)
        elif step := steps[self.prefix]:
            mixed = self._mix(inputs, strength, rate, self.kv_cache[0], step)
            output[: len(mixed)] = mixed
        return self._output_projection(output, gate)

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        wide, narrow = self.in_proj_qkvz(hidden)[0], self.in_proj_ba(hidden)[0]
        if self.gqa_interleaved_layout:
            *parts, gate, strength, rate = self.fix_query_key_value_ordering(wide, narrow)
            return torch.cat([part.flatten(1) for part in parts], dim=1), gate, strength, rate
        channels = self.conv_dim // self.tp_size
        gate = wide[:, channels:].unflatten(1, (-1, self.head_v_dim))
        strength, rate = self.split_ba(narrow)
        return wide[:, :channels], gate, strength, rate

    def _mix(
        self, inputs: Tensor, strength: Tensor, rate: Tensor, words: Tensor, step: Step
    ) -> Tensor:
        filters = self.conv1d.weight[:, 0].T.float()
        history_dtype, state_dtype = self.get_state_dtype()
        history_shape = (len(filters) - 1, inputs.shape[1])
        return Mixer(
            inputs=inputs[: step.batch.tokens],
            log_decay=-self.A_log.exp() * functional.softplus(rate.float() + self.dt_bias),
            strength=strength.float().sigmoid() * self.beta_scale,
            filters=filters,
            pages=Pages(
                words, self.get_state_shape()[1], state_dtype, history_shape, history_dtype
            ),
            step=step,
        ).run()

    def _rehearse(self, inputs: Tensor, strength: Tensor, rate: Tensor) -> None:
        """vLLM measures memory before the cache exists, so the largest steps run on one page."""
        page_bytes = self.get_kv_cache_config(self.vllm_config).spec.page_size_bytes
        words = inputs.new_zeros(1, page_bytes // torch.int32.itemsize, dtype=torch.int32)
        tokens = len(inputs)
        requests = min(tokens, self.vllm_config.scheduler_config.max_num_seqs)
        lengths = np.diff(np.arange(requests + 1) * tokens // requests)
        null = words.new_zeros(requests, self.num_spec + 1, dtype=torch.long)
        plan = functools.partial(Batch.of, history=self.conv_kernel_size - 1, device=words.device)
        step = Step(plan(lengths, 0), Places(null, null, null, None), null[:, 0].bool())
        self._mix(inputs, strength, rate, words, step)
        decode = plan(lengths.clip(max=self.num_spec + 1), self.num_spec + 1)
        self._mix(inputs, strength, rate, words, replace(step, batch=decode))
