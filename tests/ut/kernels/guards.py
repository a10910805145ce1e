"""Tensors fenced in so that a kernel cannot stray outside them unnoticed."""

import ctypes
import mmap
from unittest import mock

import torch

from hwplugin.kernels.mla.cases import POISON_BYTE, describe_mismatch
from hwplugin.kernels.mla.decode import mla_decode
from hwplugin.kernels.mla.reference import mla_decode_reference

GUARD_BYTES = 1 << 18
PROT_NONE = 0


class Fence:
    """Allocates poisoned memory between guards.

    On the CPU the guards are pages that fault, and a tensor touches the one on `side`. A GPU has
    no such pages for us, so there they are poison: NaN when read, and inspected for writes.
    """

    def __init__(self, device, side="end"):
        self.device = device
        self.side = side
        self.margins = []

    def empty(self, size, *, dtype, device=None):
        size = torch.Size([size] if isinstance(size, int) else size)
        if size.numel() == 0:
            return torch.zeros(size, dtype=dtype, device=self.device)
        return self._bytes(size.numel() * dtype.itemsize).view(dtype).view(size)

    def copy(self, tensor):
        """With the same strides, and poison in the gaps between them."""
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if tensor.numel() == 0:
            return tensor.to(self.device)
        span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        memory = self.empty(span, dtype=tensor.dtype)
        return memory.as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    def assert_intact(self):
        assert all((margin == POISON_BYTE).all() for margin in self.margins)

    def _bytes(self, count):
        if self.device == "cpu":
            block = _between_guard_pages(-(-count // mmap.PAGESIZE) * mmap.PAGESIZE)
            start = len(block) - count if self.side == "end" else 0
        else:
            block = torch.zeros(count + 2 * GUARD_BYTES, dtype=torch.uint8, device=self.device)
            start = GUARD_BYTES
        block.fill_(POISON_BYTE)
        self.margins += [block[:start], block[start + count :]]
        return block[start : start + count]


def _between_guard_pages(count):
    mapping = mmap.mmap(-1, count + 2 * GUARD_BYTES)
    block = torch.frombuffer(mapping, dtype=torch.uint8, count=count, offset=GUARD_BYTES)
    for address in (block.data_ptr() - GUARD_BYTES, block.data_ptr() + count):
        guard = ctypes.c_void_p(address), ctypes.c_size_t(GUARD_BYTES)
        assert ctypes.CDLL(None).mprotect(*guard, PROT_NONE) == 0
    return block


def decode_fenced(case, device, *, side="end", **options):
    """Run the kernel with every input, output and workspace fenced in."""
    fence = Fence(device, side)
    arguments = {name: fence.copy(value) for name, value in (case.arguments() | options).items()}
    with mock.patch.object(torch, "empty", fence.empty):
        result = mla_decode(**arguments)
    fence.assert_intact()
    return result


def assert_matches_reference(case, device, *, side="end", card=None, workspace=None, **options):
    actual = decode_fenced(case, device, side=side, card=card, workspace=workspace, **options)
    expected = mla_decode_reference(**case.arguments(), **options)
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    assert describe_mismatch(actual, expected) is None
    return actual
