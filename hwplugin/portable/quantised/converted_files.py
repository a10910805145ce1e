"""Reads the matrices of FP8, compressed-tensors, GPTQ and AWQ checkpoints.

A module's format shows in its tensors' names and types, so no list of ignored layers is needed.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hwplugin.portable.quantised.files import Files
from hwplugin.portable.quantised.integers import (
    NIBBLE_BITS,
    NIBBLE_MASK,
    Form,
    Holding,
    IntegerMatrix,
)
from hwplugin.portable.quantised.translation import Matrix, NamedTensors
from hwplugin.topology.models.config import Section
from hwplugin.topology.models.modelslim import layer_of
from hwplugin.topology.models.quantisation import ceil_div

NIBBLES_PER_WORD = 8
MIDDLE = 8  # the unsigned nibble that stands for zero
AWQ_NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)
_BYTE_TYPES = ("F8_E4M3", "I8")  # as safetensors names them


@dataclass(frozen=True)
class Stored(ABC):
    """One quantised module. Only `read` goes beyond the files' headers."""

    main: ClassVar[str]
    companions: ClassVar[tuple[str, ...]]

    files: Files
    module: str
    settings: Section  # the model's quantization_config
    device: torch.device  # the model's

    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """Its outputs and inputs."""

    @abstractmethod
    def holding(self) -> Holding: ...

    @abstractmethod
    def read(self) -> Matrix: ...

    def _schemes(self) -> list[Section]:
        """Where the config describes weights. compressed-tensors has a section for each group."""
        groups = self.settings.section("config_groups")
        own = [groups.section(name).section("weights") for name in groups.values]
        return own or [self.settings]

    def _has(self, part: str) -> bool:
        return f"{self.module}.{part}" in self.files

    def _sizes(self, part: str) -> tuple[int, int]:
        shape = self.files.shape(f"{self.module}.{part}")
        if len(shape) != 2 or 0 in shape:
            raise self._damaged(part, f"has the shape {shape}, and only matrices are converted")
        return shape[0], shape[1]

    def _tensor(self, part: str, *shapes: tuple[int, ...]) -> Tensor:
        tensor = self.files.tensor(f"{self.module}.{part}")
        if shapes and tensor.shape not in shapes:
            fault = f"has the shape {tuple(tensor.shape)}, where {shapes[0]} is needed"
            raise self._damaged(part, fault)
        return tensor

    def _damaged(self, part: str, fault: str) -> Exception:
        return self.files.damaged(f"{self.module}.{part}", fault)


@dataclass(frozen=True)
class _Floats:
    values: Tensor

    def parameters(self, holding: Holding | None) -> NamedTensors:
        if holding is None:
            return iter([("weight", self.values)])
        return IntegerMatrix.rounding(self.values).parameters(holding)


def _widened(values: Tensor, device: torch.device) -> Tensor:
    """By looking each byte up, on the device. It has no FP8, and one core would take hours."""
    table = torch.arange(1 << 8, dtype=torch.uint8, device="cpu").view(values.dtype).float()
    codes = values.view(torch.uint8).to(device).int()
    return table.to(device).index_select(0, codes.flatten()).view(values.shape)


class Bytes(Stored):
    """FP8 or int8, with a scale for each block, for each row or for the whole."""

    main = "weight"
    companions = ("weight_scale", "weight_scale_inv")  # despite its name, that one multiplies too

    def shape(self) -> tuple[int, int]:
        return self._sizes(self.main)

    def holding(self) -> Holding:
        return Holding(Form.W8A16)

    def read(self) -> _Floats:
        rows, columns = self.shape()
        blocks = {(ceil_div(rows, n), ceil_div(columns, k)): (n, k) for n, k in self._blocks()}
        part = "weight_scale" if self._has("weight_scale") else "weight_scale_inv"
        scale = self._tensor(part, *blocks, (rows, 1), (rows,), (1,), ())
        if not scale.is_floating_point():
            raise self._damaged(part, f"is {scale.dtype}, and no float")
        floats = _widened(self._tensor(self.main), self.device)
        scale = scale.float().to(self.device)
        if scale.shape not in blocks:
            return _Floats(floats.mul_(scale.reshape(-1, 1)))
        block_rows, block_columns = blocks[scale.shape[0], scale.shape[1]]
        bands = scale.repeat_interleave(block_columns, dim=1)[:, :columns]
        whole = rows // block_rows
        floats[: whole * block_rows].unflatten(0, (whole, block_rows)).mul_(bands[:whole, None])
        floats[whole * block_rows :].mul_(bands[-1])
        return _Floats(floats)

    def _blocks(self) -> list[list[int]]:
        stated = (
            side.items(int, "weight_block_size", "block_structure") for side in self._schemes()
        )
        return [block for block in stated if block]


class _Nibbles(Stored):
    """Unsigned int4, eight to an int32, with a scale and a zero for each group of inputs."""

    @abstractmethod
    def _groups(self) -> int: ...

    @abstractmethod
    def _has_zeros(self) -> bool: ...

    def holding(self) -> Holding:
        groups, inputs = self._groups(), self.shape()[1]
        if inputs % groups:
            raise self._damaged(self.companions[0], f"has {groups} groups for {inputs} inputs")
        # A narrow matrix may be one group wide, and must still count as grouped like the others.
        stated = {side.size("group_size", "q_group_size", default=0) for side in self._schemes()}
        is_grouped = groups > 1 or inputs in stated
        return Holding(Form.W4A16, inputs // groups if is_grouped else 0, self._has_zeros())

    def _unpack(self, part: str, *shapes: tuple[int, int]) -> Tensor:
        """[rows, words, 8], lowest nibble first."""
        words = self._tensor(part, *shapes)
        if words.dtype != torch.int32:
            raise self._damaged(part, f"is {words.dtype}, and not torch.int32")
        pairs = words.view(torch.int8)
        nibbles = torch.stack((pairs, pairs >> NIBBLE_BITS), dim=2).bitwise_and_(NIBBLE_MASK)
        return nibbles.view(*words.shape, NIBBLES_PER_WORD)

    def _matrix(self, values: Tensor, scale: Tensor, zeros: Tensor | None) -> IntegerMatrix:
        offset = torch.zeros_like(scale) if zeros is None else zeros - MIDDLE
        return IntegerMatrix(values - MIDDLE, scale.float(), offset.float())


class Packed(_Nibbles):
    """compressed-tensors. Nibbles run along the inputs, and the zeros' along the outputs."""

    main = "weight_packed"
    companions = ("weight_scale", "weight_zero_point", "weight_shape")

    def shape(self) -> tuple[int, int]:
        rows, words = self._sizes(self.main)
        return rows, words * NIBBLES_PER_WORD

    def _groups(self) -> int:
        return self._sizes("weight_scale")[1]

    def _has_zeros(self) -> bool:
        """By the config too, so that a lost tensor is missed."""
        is_called_for = not any(side.get(True, "symmetric") for side in self._schemes())
        return is_called_for or self._has("weight_zero_point")

    def read(self) -> IntegerMatrix:
        rows, groups = self.shape()[0], self._groups()
        zeros = None
        if self._has_zeros():
            words = self._unpack("weight_zero_point", (ceil_div(rows, NIBBLES_PER_WORD), groups))
            zeros = words.mT.flatten(0, 1)[:rows]
        scale = self._tensor("weight_scale", (rows, groups))
        return self._matrix(self._unpack(self.main).flatten(1), scale, zeros)


class _InputsFirst(_Nibbles):
    main = "qweight"
    companions = ("scales", "qzeros", "g_idx")

    def _groups(self) -> int:
        return self._sizes("scales")[0]

    def _scale(self) -> Tensor:
        return self._tensor("scales", (self._groups(), self.shape()[0])).T

    def _zeros(self) -> Tensor:
        return self._unpack("qzeros", (self._groups(), self.shape()[0] // NIBBLES_PER_WORD))


class Gptq(_InputsFirst):
    def shape(self) -> tuple[int, int]:
        words, outputs = self._sizes(self.main)
        return outputs, words * NIBBLES_PER_WORD

    def _has_zeros(self) -> bool:
        return not self.settings.get(True, "sym")

    def read(self) -> IntegerMatrix:
        inputs = self.shape()[1]
        in_order = torch.arange(inputs) // (inputs // self._groups())
        if self._has("g_idx") and (self._tensor("g_idx", (inputs,)) != in_order).any():
            raise self._damaged("g_idx", "reorders the inputs, which is not served")
        zeros = self._zeros().flatten(1).T
        if self.settings.get("gptq", "checkpoint_format") == "gptq":  # which saves each less one
            zeros = zeros + 1 & NIBBLE_MASK
        if not self._has_zeros() and (zeros != MIDDLE).any():
            raise self._damaged("qzeros", "is not symmetric, as the config says that it is")
        return self._matrix(
            self._unpack(self.main).transpose(0, 1).flatten(1), self._scale(), zeros
        )


class Awq(_InputsFirst):
    def shape(self) -> tuple[int, int]:
        inputs, words = self._sizes(self.main)
        return words * NIBBLES_PER_WORD, inputs

    def _has_zeros(self) -> bool:
        return True

    def read(self) -> IntegerMatrix:
        values, zeros = (
            nibbles[..., AWQ_NIBBLE_OF_COLUMN].flatten(1).T
            for nibbles in (self._unpack(self.main), self._zeros())
        )
        return self._matrix(values, self._scale(), zeros)


class Checkpoint(Files):
    def __init__(self, settings: Section, paths: Iterable[str], device: torch.device) -> None:
        super().__init__(paths)
        is_awq = settings.get("", "quant_method").lower() == "awq"
        formats = {kind.main: kind for kind in (Bytes, Packed, Awq if is_awq else Gptq)}
        self.quantised: dict[str, Stored] = {}
        self.floats: list[str] = []
        for name, reader in self._readers.items():
            module, _, part = name.rpartition(".")
            if part == Bytes.main and reader.get_slice(name).get_dtype() not in _BYTE_TYPES:
                self.floats.append(module)
            elif part in formats:
                self.quantised[module] = formats[part](self, module, settings, device)

    def shapes(self) -> Mapping[str, tuple[int, int] | None]:
        shapes = {module: stored.shape() for module, stored in self.quantised.items()}
        return {**dict.fromkeys(self.floats), **shapes}

    def holdings(self) -> dict[str, Holding]:
        """With a layer's routed experts as one. Those that mix are left out."""
        found: dict[str, set[Holding | None]] = {layer_of(module): {None} for module in self.floats}
        for module, stored in self.quantised.items():
            found.setdefault(layer_of(module), set()).add(stored.holding())
        return {
            layer: holding
            for layer, holdings in found.items()
            if len(holdings) == 1 and (holding := holdings.pop())
        }
