"""Tensors of shape [tokens, heads, dim] that a batched matmul over the heads can safely read.

On sm120 and sm121, cuBLAS reads past an operand whose heads' address ranges interleave, as far as
the next 64 KiB boundary. Here each head is a matrix of its own, and spare storage follows the last.
"""

import torch

TAIL_BYTES = 64 * 1024


def empty(tokens: int, heads: int, dim: int, like: torch.Tensor) -> torch.Tensor:
    storage = like.new_empty(heads * tokens * dim + TAIL_BYTES // like.element_size())
    return storage.as_strided((tokens, heads, dim), (dim, tokens * dim, 1))


def are_disjoint(matrices: torch.Tensor) -> bool:
    """Whether each of [heads, rows, columns], with its last row's full stride, lies by itself."""
    heads, rows, columns = matrices.shape
    head_stride, row_stride, column_stride = matrices.stride()
    span = rows * row_stride
    end = matrices.storage_offset() + (heads - 1) * head_stride + span
    return bool(
        column_stride == 1
        and row_stride >= columns
        and (heads == 1 or head_stride >= span)
        and end * matrices.element_size() <= matrices.untyped_storage().nbytes()
    )


def as_disjoint(matrices: torch.Tensor) -> torch.Tensor:
    """[heads, tokens, dim] as it is if that is safe, or else a head-major copy."""
    heads, tokens, dim = matrices.shape
    if tokens == 1:  # a lone row's stride is ours to choose
        strides = (matrices.stride(0), dim, matrices.stride(2))
        matrices = matrices.as_strided(matrices.shape, strides)
    if are_disjoint(matrices):
        return matrices
    return empty(tokens, heads, dim, matrices).transpose(0, 1).copy_(matrices)
