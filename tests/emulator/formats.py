"""NZ, the matrix unit's tiled layout, as a tag on plain storage.

torch_npu keeps the format in the storage's descriptor, so the tag lives and dies with the storage,
and torch_npu picks its kernels as on a card. The values stay in row order. A slice or a reshape
would therefore read well here and badly on a card, and is refused.
"""

import torch

from tests.emulator.errors import ContractError

ND, NZ = 2, 29
_SOURCE = "npu_format_cast's page, Constraints"
# Asking torch_npu for every argument's format is slow, so its answer is noted on the storage.
_in_use = False


def note(tensor):
    """Call this on any new tensor that may be in NZ."""
    global _in_use
    if tensor.is_npu and torch.ops.npu.get_npu_format(tensor) == NZ:
        tensor.untyped_storage().nz_shape = allocated_shape(tensor)
        _in_use = True
    return tensor


def allocated_shape(tensor):
    """The shape in the storage's descriptor, which a view leaves as it was."""
    import torch_npu

    return torch_npu._C._tensor_construct_from_storage(tensor.untyped_storage()).shape


def in_nz(tensors):
    if not _in_use:
        return []
    return [x for x in tensors if x.is_npu and hasattr(x.untyped_storage(), "nz_shape")]


def require_whole(name, tensor, may_be_transposed):
    shape = tensor.untyped_storage().nz_shape
    forms = [tensor, tensor.mT] if may_be_transposed and tensor.dim() > 1 else [tensor]
    if not any(form.shape == shape and form.is_contiguous() for form in forms):
        raise ContractError(
            f"{name}: {tuple(tensor.shape)} with strides {tensor.stride()} is a view of the NZ "
            f"tensor {tuple(shape)} [{_SOURCE}]"
        )
