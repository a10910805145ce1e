"""LoRA on dense layers in plain torch, with no host sync and no copy of an adapter.

Every token passes through the first, narrow matrix of every loaded adapter. A mask then keeps its
own, so the cost grows with --max-loras and not with the number of requests.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase


class TorchLoRA(PunicaWrapperBase):
    """vLLM stacks the adapters' matrices as [adapters, 1, outputs, inputs]."""

    def update_metadata(
        self,
        mapping: LoRAMapping,
        lora_index_to_id: list[int | None],
        max_loras: int,
        vocab_size: int,
        **kwargs: object,
    ) -> None:
        self._update_base_metadata(mapping, lora_index_to_id, max_loras, vocab_size)
        self.no_lora = not any(mapping.index_mapping)

    def add_shrink(
        self,
        y: Sequence[Tensor],
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        scale: float,
        **kwargs: object,
    ) -> None:
        for narrow, stack in zip(y, lora_a_stacked, strict=True):
            narrow.copy_(_shrink(x, stack, self._token_lora_indices).sum(0) * scale)

    def add_expand(
        self,
        y: Tensor,
        x: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **kwargs: object,
    ) -> None:
        parts = _columns(y, output_slices, offset_start, add_inputs)
        for part, narrow, stack in zip(parts, x, lora_b_stacked, strict=True):
            is_own = _is_own(stack, self._token_lora_indices[: len(narrow)])
            _expand(part, torch.where(is_own, narrow, 0), stack)

    def add_lora_embedding(
        self,
        y: Tensor,
        x: Tensor,
        lora_b_stacked: Tensor,
        add_inputs: bool = True,
        **kwargs: object,
    ) -> None:
        self.add_expand(y, [x], [lora_b_stacked], [y.shape[-1]], add_inputs=add_inputs)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        *,
        buffer: object = None,
        **kwargs: object,
    ) -> None:
        parts = _columns(y, output_slices, 0, bool(kwargs.get("add_inputs", True)))
        if self.no_lora:
            return
        for part, first, second in zip(parts, lora_a_stacked, lora_b_stacked, strict=True):
            _expand(part, _shrink(x, first, self._token_lora_indices), second, scale)

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        *,
        buffer: object = None,
        **kwargs: object,
    ) -> None:
        if not self.no_lora:
            narrow = _shrink(x, lora_a_stacked, self._sampler_indices)
            _expand(y, narrow, lora_b_stacked[:, :, : y.shape[1]], scale)

    def apply_lora_full_linear(
        self,
        y: Tensor,
        x: Tensor,
        weight_stacked: Tensor,
        bias_stacked: Tensor,
        module_enabled: Tensor,
    ) -> None:
        """An adapter may bring a whole classifier of its own."""
        own = _shrink(x, weight_stacked, self._sampler_indices).sum(0)
        y.copy_(self._select_full_linear_output(y, own, bias_stacked, module_enabled))


def _columns(y: Tensor, widths: Sequence[int], start: int, keeps_values: bool) -> Sequence[Tensor]:
    columns = y.view(-1, y.shape[-1])[:, start : start + sum(widths)]
    return (columns if keeps_values else columns.zero_()).split(list(widths), dim=1)


def _is_own(stack: Tensor, adapters: Tensor) -> Tensor:
    """[adapters, tokens, 1]. A token without an adapter has -1, and so none."""
    return (torch.arange(len(stack), device=stack.device)[:, None] == adapters)[..., None]


def _shrink(x: Tensor, stack: Tensor, adapters: Tensor) -> Tensor:
    """[adapters, tokens, rank], with zeros for all adapters but each token's own."""
    x = x.reshape(-1, x.shape[-1]).to(stack.dtype)
    narrow = functional.linear(x, stack.flatten(0, 2)).unflatten(1, (len(stack), -1))
    return torch.where(_is_own(stack, adapters[: len(x)]), narrow.transpose(0, 1), 0)


def _expand(y: Tensor, narrow: Tensor, stack: Tensor, scale: float = 1) -> None:
    wide = torch.einsum("atr,aor->to", narrow.to(stack.dtype), stack[:, 0])
    y[:, : wide.shape[1]].add_(wide, alpha=scale)
