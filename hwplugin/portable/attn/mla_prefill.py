"""MLA prefill in plain torch: over the new tokens, and over each chunk of earlier context."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from hwplugin.kernels.paged_attention import packed_attention


class TorchMLAPrefill(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "HWPLUGIN_TORCH"

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        super().prepare_metadata(prefill_metadata)
        self._query_lens: list[int] = prefill_metadata.query_lens_cpu.tolist()

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        lens = self._query_lens
        output, lse = self.attend(q, k, v, lens, lens, causal=True)
        return (output, lse) if return_softmax_lse else output

    def run_prefill_context_chunk(
        self,
        chunk: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        context_lens = chunk.seq_lens.tolist()  # vLLM keeps these on the host
        query_lens = self._query_lens[chunk.request_slice]
        return self.attend(q, k, v, query_lens, context_lens, causal=False)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        query_lens: list[int],
        key_lens: list[int],
        causal: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return packed_attention(query, key, value, query_lens, key_lens, self.scale, causal)
