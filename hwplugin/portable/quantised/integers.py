"""A matrix of integers with a scale for each row, and the forms in which a layer may hold one."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

NIBBLE_BITS = 4


class Form(Enum):
    W8A8 = auto()  # activations are rounded to int8 too, with a scale for each token
    W8A16 = auto()
    W4A16 = auto()  # two rows to a byte, the even one in the low half


@dataclass(frozen=True)
class IntegerMatrix:
    """It stands for (values - offset) * scale."""

    values: Tensor  # int8 [outputs, inputs], or [outputs / 2, inputs] if packed
    scale: Tensor  # float32 [outputs, 1]
    offset: Tensor  # likewise
    is_packed: bool = False

    def unpacked(self) -> Tensor:
        if not self.is_packed:
            return self.values
        # Shifting a signed byte down keeps its sign.
        low = self.values << NIBBLE_BITS >> NIBBLE_BITS
        return torch.stack((low, self.values >> NIBBLE_BITS), dim=1).flatten(0, 1)

    def parameters(self, form: Form | None) -> Iterator[tuple[str, Tensor]]:
        """By the names that a layer of this form has for them. None is a layer of floats."""
        if form is None:
            yield "weight", (self.unpacked() - self.offset).mul_(self.scale)
            return
        yield "weight", self.values if form is Form.W4A16 else self.unpacked()
        yield "weight_scale", self.scale
        if form is Form.W8A16:
            yield "weight_offset", self.offset
