"""Attention of encoders such as BERT, in plain torch: it sees both ways, and keeps no cache."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from hwplugin.common.attn.base import RegisteredBackend
from hwplugin.errors import UnsupportedError
from hwplugin.kernels.paged_attention import MAX_SCORE_ELEMENTS
from hwplugin.patch.platform import TORCH_ENCODER
from hwplugin.portable.attn.gqa import TorchAttentionImpl
from hwplugin.topology.support import USE_CUDA


@dataclass(frozen=True)
class Bucket:
    """Texts whose lengths are within a factor of two, padded to the longest."""

    rows: Tensor  # [texts, length], places in the batch. Padding repeats a text's last token.
    is_token: Tensor  # likewise


@dataclass(frozen=True)
class Buckets:
    """So the number of operators follows the spread of lengths, and not the number of texts."""

    buckets: Sequence[Bucket]
    places: Tensor  # of each token among the padded rows of all buckets

    @classmethod
    def of(cls, query_starts: Tensor, device: torch.device) -> "Buckets":
        """`query_starts` is on the CPU, and ends with the total."""
        starts, lengths = query_starts[:-1].long(), query_starts.diff().long()
        sizes = lengths.log2().ceil()
        buckets = []
        places = torch.empty(int(query_starts[-1]), dtype=torch.long)
        padded_so_far = 0
        for size in sizes[lengths > 0].unique():
            own_starts, own_lengths = starts[sizes == size, None], lengths[sizes == size, None]
            positions = torch.arange(int(own_lengths.max()))
            is_token = positions < own_lengths
            rows = own_starts + positions.minimum(own_lengths - 1)
            places[rows[is_token]] = padded_so_far + is_token.flatten().nonzero().flatten()
            padded_so_far += rows.numel()
            buckets.append(Bucket(_send(rows, device), _send(is_token, device)))
        return cls(buckets, _send(places, device))


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the device."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def attend_both_ways(
    query: Tensor, key: Tensor, value: Tensor, texts: Buckets, scale: float, window: int | None
) -> Tensor:
    """All are [tokens, heads, dim]. A token sees those that are less than `window` away."""
    padded = [_attend(query, key, value, bucket, scale, window) for bucket in texts.buckets]
    return torch.cat(padded).index_select(0, texts.places)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bucket: Bucket, scale: float, window: int | None
) -> Tensor:
    texts, length = bucket.rows.shape
    query, key, value = (x[bucket.rows].transpose(1, 2) for x in (query, key, value))
    positions = torch.arange(length, device=query.device)
    step = max(1, MAX_SCORE_ELEMENTS // (texts * query.shape[1] * length))
    parts = []
    for first, end in itertools.pairwise([*range(0, length, step), length]):
        is_seen = bucket.is_token[:, None, None, :]
        if window is not None:
            is_near = (positions[first:end, None] - positions).abs() < window
            # Padding may be far from every token, and must still see something.
            is_seen = is_seen & (is_near | ~bucket.is_token[:, None, first:end, None])
        bias = torch.zeros_like(is_seen, dtype=query.dtype).masked_fill_(~is_seen, -torch.inf)
        parts.append(
            functional.scaled_dot_product_attention(
                query[:, :, first:end], key, value, bias, scale=scale, enable_gqa=True
            )
        )
    return torch.cat(parts, dim=2).transpose(1, 2).flatten(0, 1)


class EncoderMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Buckets:
        batch = common_attn_metadata
        return Buckets.of(batch.query_start_loc_cpu[: batch.num_reqs + 1], self.device)


class EncoderAttentionImpl(TorchAttentionImpl):
    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self.soft_cap or self.sinks is not None:
            raise UnsupportedError("This encoder's attention has a soft cap or sinks.", USE_CUDA)

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: object,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if not isinstance(attn_metadata, Buckets):  # a profiling run
            return output.zero_()
        attended = attend_both_ways(query, key, value, attn_metadata, self.scale, self.window)
        output[: len(attended)] = attended
        return output


class TorchEncoderBackend(RegisteredBackend, AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    registration = TORCH_ENCODER
    impl_class = EncoderAttentionImpl
    builder_class = EncoderMetadataBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type == AttentionType.ENCODER_ONLY

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
