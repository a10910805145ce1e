"""A vision tower's attention on the fused operator, which never holds an image's whole scores."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

from hwplugin.backends.ascend.operators import contracts, ops
from hwplugin.backends.ascend.operators.fallback import is_fused

_ENDS = "hwplugin_ends"


class AscendVisionAttention(MMEncoderAttention):
    @classmethod
    def maybe_recompute_cu_seqlens(
        cls, attn_backend: object, cu_seqlens: np.ndarray, *args: object, **kwargs: object
    ) -> Tensor:
        """The operator takes its lengths from the host, so they stay there."""
        return torch.from_numpy(cu_seqlens)

    def forward_oot(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Tensor | None = None,
        sequence_lengths: Tensor | None = None,
    ) -> Tensor:
        """Each is [batch, patches, heads x dim], or has those two apart."""
        batch, patches = query.shape[:2]
        if cu_seqlens is None:
            ends = (range(n, n * batch + 1, n) for n in (patches, key.shape[1]))
            lengths = ops.Lengths(*ends)
        else:
            own = _ends_of(cu_seqlens)
            ends_in_batch = [row * patches + end for row in range(batch) for end in own]
            lengths = ops.Lengths(ends_in_batch, ends_in_batch)
        objection = contracts.against_vision(self.head_size, len(lengths.keys), query.dtype)
        if not is_fused("a vision tower's attention", objection):
            return self.forward_native(query, key, value, cu_seqlens)

        padding = (0, contracts.GQA_HEAD_DIM - self.head_size)
        parts = (x.reshape(batch * x.shape[1], -1, self.head_size) for x in (query, key, value))
        wide_query, wide_key, wide_value = (functional.pad(part, padding) for part in parts)
        output = ops.attend_both_ways(wide_query, wide_key, wide_value, lengths, self.scale)
        return output[..., : self.head_size].reshape(query.shape)


def _ends_of(starts: Tensor) -> list[int]:
    """Some towers keep these on the device. They are then fetched once, and not in each layer."""
    if not hasattr(starts, _ENDS):
        setattr(starts, _ENDS, starts.tolist()[1:])
    return getattr(starts, _ENDS)
