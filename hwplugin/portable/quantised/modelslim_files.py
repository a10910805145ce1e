"""Reads a ModelSlim checkpoint's tensors by name, and checks each against its type."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.portable.quantised.files import Files
from hwplugin.portable.quantised.integers import IntegerMatrix
from hwplugin.topology.models import modelslim
from hwplugin.topology.models.modelslim import Description, Kind

# These come with a quantised weight. Its scale and offset say all that they say.
COMPANIONS = frozenset(
    {
        *("weight_scale", "weight_offset", "scale_bias"),
        *("input_scale", "input_offset", "deq_scale", "quant_bias"),
    }
)
# QuaRot moves the last norm's weight into the output head. This gives it back to GLM-5's draft.
DRAFT_ROTATION = "rot.weight"
SAMPLED_ROWS = 64  # enough to see what is true of every row, without reading a whole matrix
_DAMAGED = "Fetch the checkpoint again, or write it again with ModelSlim."
# ModelSlim works quant_bias out in float32, and rounds it.
_BIAS_SLACK, _BIAS_RELATIVE_SLACK = 2, 1e-5


def damaged(tensor: str, fault: str) -> BadInputError:
    return BadInputError(f"The ModelSlim tensor {tensor} {fault}.", _DAMAGED)


class Checkpoint(Files):
    damaged = staticmethod(damaged)

    def __init__(self, description: Description, files: Iterable[str]) -> None:
        super().__init__(files)
        self.description = description
        for module in description.modules():
            self.require(f"{module}.weight")
        if description.rotates_for_drafts:
            self.require(DRAFT_ROTATION)

    def shapes(self) -> dict[str, tuple[int, ...] | None]:
        return {module: self._whole_shape(module) for module in self.description.modules()}

    def _whole_shape(self, module: str) -> tuple[int, ...] | None:
        kind, shape = self.description.kind_of(module), self.shape(f"{module}.weight")
        if kind is Kind.FLOAT:
            return None
        return (2 * shape[0], *shape[1:]) if kind is Kind.W4A8 else shape

    def first_rows(self, name: str) -> Tensor:
        return self._readers[name].get_slice(name)[:SAMPLED_ROWS]

    def matrix(self, module: str, values: Tensor) -> IntegerMatrix:
        """`values` is the quantised module's weight."""
        kind = self.description.kind_of(module)
        if values.dtype != torch.int8 or values.ndim != 2:
            found = f"{values.dtype} {tuple(values.shape)}"
            raise damaged(f"{module}.weight", f"is {found}, and {kind} is a matrix of int8")
        if kind is Kind.W8A8:
            return self._static_matrix(module, values)
        is_packed = kind is Kind.W4A8
        rows = len(values) * (2 if is_packed else 1)
        scale = self._column(f"{module}.weight_scale", rows).float()
        offset = self._column(f"{module}.weight_offset", rows).float()
        if kind is not Kind.W8A16 and offset.any():
            raise UnsupportedError(
                f"The ModelSlim tensor {module}.weight_offset is not zero, as {kind} needs.",
                "Quantise the weights symmetrically.",
            )
        return IntegerMatrix(values, scale, offset, is_packed)

    def _static_matrix(self, module: str, values: Tensor) -> IntegerMatrix:
        """It is saved with the product of the weight's scale and its input's."""
        product = self._column(f"{module}.deq_scale", len(values))
        if product.dtype == torch.int64:  # the bits of a float32, unless the model is bfloat16
            product = product.int().view(torch.float32)
        scale = product.float() / self._column(f"{module}.input_scale", 1).float()
        if f"{module}.bias" not in self:
            self._refuse_hidden_bias(module, values)
        return IntegerMatrix(values, scale, torch.zeros_like(scale))

    def _refuse_hidden_bias(self, module: str, values: Tensor) -> None:
        """quant_bias is the layer's bias, less what the input's offset adds to each output."""
        offset = self._column(f"{module}.input_offset", 1).double()
        added = values[:SAMPLED_ROWS].sum(1, keepdim=True) * offset
        bias = self._column(f"{module}.quant_bias", len(values))[:SAMPLED_ROWS] + added
        if (bias.abs() > _BIAS_SLACK + _BIAS_RELATIVE_SLACK * added.abs()).any():
            raise damaged(f"{module}.bias", "is missing, though quant_bias shows that there is one")

    def _column(self, name: str, rows: int) -> Tensor:
        tensor = self.tensor(name)
        if tensor.shape not in ((rows,), (rows, 1)) and not tensor.numel() == rows == 1:
            raise BadInputError(
                f"The ModelSlim tensor {name} has the shape {tuple(tensor.shape)}, where "
                f"{rows} value(s) are needed.",
                modelslim.REMEDY,
            )
        return tensor.reshape(rows, 1)
