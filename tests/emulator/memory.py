"""Device memory, seen as CPU tensors."""

import ctypes
import functools

import torch

_CPU = torch.device("cpu")
_LOWEST_ADDRESS = 4096


@functools.cache
def _address_space(dtype):
    """One tensor over all addresses, so that an alias costs a single `as_strided`."""
    storage = torch._C._construct_storage_from_data_pointer(_LOWEST_ADDRESS, _CPU, 2**56)
    with torch.inference_mode():
        return torch.empty(0, dtype=dtype, device=_CPU).set_(storage)


def at(address, shape, strides, dtype):
    if not address:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    offset = (address - _LOWEST_ADDRESS) // dtype.itemsize
    return _address_space(dtype).as_strided(shape, strides, offset)


def alias(tensor):
    """The same bytes. Like a kernel's argument, it does not keep them allocated."""
    return at(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def poison(tensor):
    """Fills the whole storage with all-ones bytes: NaN as a float, and -1 as an integer."""
    storage = tensor.untyped_storage()
    ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
    return tensor


def poisoned(shape, dtype):
    return poison(torch.empty(shape, dtype=dtype, device=_CPU))


def padded(rows, length):
    """The rows, and then poison for those that a kernel leaves unwritten."""
    result = poisoned((length, *rows.shape[1:]), rows.dtype)
    result[: len(rows)] = rows
    return result
