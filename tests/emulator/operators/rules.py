"""The words in which contracts are written. Each rule names its source."""

import ctypes

import torch

from tests.emulator.errors import ContractError, NotEmulatedError

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
# Some schemas take a dtype as its number in c10::ScalarType.
_SCALAR_TYPES = {
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    15: torch.bfloat16,
}


def require(condition, rule, source):
    if not condition:
        raise ContractError(f"{rule} [{source}]")


def emulated(condition, what):
    if not condition:
        raise NotEmulatedError(what)


def require_dtype(allowed, source, **tensors):
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in allowed:
            choices = " or ".join(map(str, allowed))
            raise ContractError(f"{name} must be {choices}, not {tensor.dtype} [{source}]")


def require_shape(shape, source, **tensors):
    for name, tensor in tensors.items():
        if tensor is not None and tuple(tensor.shape) != tuple(shape):
            found = tuple(tensor.shape)
            raise ContractError(f"{name} must have shape {tuple(shape)}, not {found} [{source}]")


def require_contiguous(source, **tensors):
    for name, tensor in tensors.items():
        require(tensor is None or tensor.is_contiguous(), f"{name} must be contiguous", source)


def scalar_type(value, default):
    if value is None or isinstance(value, torch.dtype):
        return value or default
    emulated(value in _SCALAR_TYPES, f"scalar type {value}")
    return _SCALAR_TYPES[value]


def same_bytes(given, expected):
    """For a large mask in every layer, where `Tensor.equal` would take most of a step."""
    given = given.contiguous()
    is_as_large = given.nbytes == expected.nbytes
    return is_as_large and not _memcmp(given.data_ptr(), expected.data_ptr(), expected.nbytes)
