"""A matrix of integers with its scales, and the ways in which a layer may hold one."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

import torch
from torch import Tensor

NIBBLE_BITS = 4
NIBBLE_MASK = 0xF
INT8_PEAK = 127


class Form(Enum):
    W8A8 = auto()  # activations are rounded to int8 too, with a scale for each token
    W8A16 = auto()
    W4A16 = auto()  # two rows to a byte, the even one in the low half


@dataclass(frozen=True)
class Holding:
    form: Form
    group: int = 0  # inputs that share a scale; 0 for a whole row
    has_offsets: bool = False


@dataclass(frozen=True)
class IntegerMatrix:
    """It stands for (values - offset) * scale."""

    values: Tensor  # int8 [outputs, inputs], or [outputs / 2, inputs] if packed
    scale: Tensor  # float32 [outputs, groups]
    offset: Tensor  # likewise
    is_packed: bool = False

    @classmethod
    def rounding(cls, floats: Tensor) -> Self:
        """To int8, with a scale for each row. It overwrites `floats`."""
        peaks = floats.amax(1, keepdim=True).maximum(-floats.amin(1, keepdim=True))
        # A layer keeps its scales in 16 bits, so that rounding comes first.
        scale = (peaks / INT8_PEAK).bfloat16().float().clamp_(min=torch.finfo(torch.float32).tiny)
        values = floats.div_(scale).round_().clamp_(-INT8_PEAK, INT8_PEAK).to(torch.int8)
        return cls(values, scale, torch.zeros_like(scale))

    def unpacked(self) -> Tensor:
        if not self.is_packed:
            return self.values
        # Shifting a signed byte down keeps its sign.
        low = self.values << NIBBLE_BITS >> NIBBLE_BITS
        return torch.stack((low, self.values >> NIBBLE_BITS), dim=1).flatten(0, 1)

    def packed(self) -> Tensor:
        if self.is_packed:
            return self.values
        return self.values[1::2] << NIBBLE_BITS | self.values[::2] & NIBBLE_MASK

    def parameters(self, holding: Holding | None) -> Iterator[tuple[str, Tensor]]:
        """By the names that a layer has for them. None is a layer of floats."""
        groups = self.scale.shape[1]
        if holding is None:
            centred = self.unpacked().unflatten(1, (groups, -1)) - self.offset[..., None]
            yield "weight", centred.mul_(self.scale[..., None]).flatten(1)
            return
        yield "weight", self.packed() if holding.form is Form.W4A16 else self.unpacked()
        # Where a rank's share would cut a group, the layer holds finer ones.
        copies = self.values.shape[1] // groups // holding.group if holding.group else 1
        yield "weight_scale", self.scale.repeat_interleave(copies, dim=1)
        if holding.has_offsets:
            yield "weight_offset", self.offset.repeat_interleave(copies, dim=1)
