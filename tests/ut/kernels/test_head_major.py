"""Head-major storage, and that it keeps cuBLAS's over-read inside the allocation."""

import ctypes
import signal

import pytest
import torch

from hwplugin.kernels import head_major
from tests.ut.kernels.guards import Fence
from tests.ut.kernels.ranks import SILENCE_SECONDS, start_child

TOKENS, HEADS, DIM = 6, 8, 512
BOUNDARY = 64 * 1024


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("tokens", "heads"), [(6, 8), (1, 3), (5, 1), (0, 2)])
def test_each_head_is_a_contiguous_matrix_before_a_tail(kernel_device, tokens, heads, dtype):
    like = torch.zeros(1, dtype=dtype, device=kernel_device)
    tensor = head_major.empty(tokens, heads, DIM, like)
    assert (tensor.shape, tensor.dtype, tensor.device) == ((tokens, heads, DIM), dtype, like.device)
    assert tensor.transpose(0, 1).is_contiguous()
    assert head_major.are_disjoint(tensor.transpose(0, 1))
    assert tensor.untyped_storage().nbytes() - tensor.nbytes >= BOUNDARY


SAFE = {
    "head-major": lambda new: new(4, 3, 16),
    "capacity-strided": lambda new: new(4, 9, 16)[:, :3],
    "first-columns": lambda new: new(4, 3, 24)[..., :16],
    "later-heads": lambda new: new(6, 3, 16)[2:],
    "one-head": lambda new: new(3, 1, 16).transpose(0, 1),
    "one-token": lambda new: new(1, 4, 16).transpose(0, 1),
    "first-columns-of-one-token": lambda new: new(1, 4, 24)[..., :16].transpose(0, 1),
}
UNSAFE = {
    "token-major": lambda new: new(3, 4, 16).transpose(0, 1),
    "last-columns": lambda new: new(4, 3, 24)[..., 8:],
    "last-head-of-token-major": lambda new: new(3, 4, 16).transpose(0, 1)[3:],
    "column-major": lambda new: new(4, 16, 3).transpose(1, 2),
    "shared-heads": lambda new: new(1, 3, 16).expand(4, 3, 16),
    "shared-rows": lambda new: new(4, 1, 16).expand(4, 3, 16),
    "spaced-columns-of-one-token": lambda new: new(4, 1, 32)[..., ::2],
}


@pytest.fixture
def numbered(kernel_device):
    return lambda *size: torch.arange(torch.Size(size).numel(), device=kernel_device).view(size)


@pytest.mark.parametrize("layout", SAFE)
def test_a_safe_operand_is_not_copied(numbered, layout):
    matrices = SAFE[layout](numbered)
    result = head_major.as_disjoint(matrices)
    assert result.data_ptr() == matrices.data_ptr()
    assert head_major.are_disjoint(result)
    assert torch.equal(result, matrices)


@pytest.mark.parametrize("layout", UNSAFE)
def test_an_unsafe_operand_is_copied(numbered, layout):
    matrices = UNSAFE[layout](numbered)
    assert not head_major.are_disjoint(matrices)
    result = head_major.as_disjoint(matrices)
    assert result.is_contiguous()
    assert result.untyped_storage().nbytes() - result.nbytes >= BOUNDARY
    assert torch.equal(result, matrices)


# A CPU's BLAS does not over-read, so these two stand in for cuBLAS.
def read_whole_strides(matrices):
    for matrix in matrices:
        ctypes.string_at(matrix.data_ptr(), len(matrix) * matrix.stride(0) * matrix.element_size())


def read_to_the_next_boundary(matrices):
    end = matrices[-1, -1, -1].data_ptr() + matrices.element_size()
    ctypes.string_at(matrices.data_ptr(), (end // BOUNDARY + 1) * BOUNDARY - matrices.data_ptr())


def read_exactly(matrices):
    matrices.clone()


def token_major():
    return torch.zeros(TOKENS, HEADS, DIM, dtype=torch.bfloat16)


def head_major_with_no_tail():
    return token_major().transpose(0, 1).contiguous().transpose(0, 1)


def ours():
    return head_major.empty(TOKENS, HEADS, DIM, token_major())


def token_major_made_disjoint():
    return head_major.as_disjoint(token_major().transpose(0, 1)).transpose(0, 1)


@pytest.mark.parametrize(
    ("allocate", "read", "exit_code"),
    [
        (token_major, read_exactly, 0),
        (token_major, read_whole_strides, -signal.SIGSEGV),
        (token_major, read_to_the_next_boundary, -signal.SIGSEGV),
        (head_major_with_no_tail, read_whole_strides, 0),
        (head_major_with_no_tail, read_to_the_next_boundary, -signal.SIGSEGV),
        (ours, read_whole_strides, 0),
        (ours, read_to_the_next_boundary, 0),
        (token_major_made_disjoint, read_whole_strides, 0),
        (token_major_made_disjoint, read_to_the_next_boundary, 0),
    ],
)
def test_over_reads_against_a_guard_page(allocate, read, exit_code):
    tensor = allocate()
    storage = Fence("cpu").empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8)
    start = storage.view(tensor.dtype)[tensor.storage_offset() :]
    child = start_child(read, start.as_strided(tensor.shape, tensor.stride()).transpose(0, 1))
    child.join(SILENCE_SECONDS)
    assert child.exitcode == exit_code
