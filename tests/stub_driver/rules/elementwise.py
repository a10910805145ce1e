"""Activations, norms, ropes and the embedding, in `_C`."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    FLOATS,
    contiguous,
    dense_rows,
    exactly,
    require,
    shaped,
    typed,
)


def _check_gated(out, input):
    typed(FLOATS, input=input)
    contiguous(input=input)
    require(input.shape[-1] % 2 == 0, "input must have two halves")
    exactly(input.dtype, (*input.shape[:-1], input.shape[-1] // 2), out=out)


def silu_and_mul(result, input):
    _check_gated(result, input)


def situ_and_mul(out, input):
    _check_gated(out, input)


def rms_norm(result, input, weight):
    """It copies an input whose rows are not dense."""
    typed(FLOATS, input=input)
    require(input.dim() in (2, 3, 4), "input must have 2 to 4 dimensions")
    exactly(input.dtype, input.shape, result=result)
    exactly(input.dtype, input.shape[-1:], weight=weight)


def fused_add_rms_norm(input, residual, weight):
    typed(FLOATS, input=input)
    dense_rows(input=input)
    exactly(input.dtype, input.shape, residual=residual)
    exactly(input.dtype, input.shape[-1:], weight=weight)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, rope_dim_offset):
    exactly(torch.int64, query.shape[: positions.dim()], positions=positions)
    typed(FLOATS, query=query, cos_sin_cache=cos_sin_cache)
    typed(query.dtype, key=key)
    dense_rows(query=query, key=key)
    contiguous(cos_sin_cache=cos_sin_cache)
    require(rope_dim_offset + cos_sin_cache.shape[1] <= head_size, "the rope must fit in a head")
    for heads in (query,) if key is None else (query, key):
        require(heads.shape[: positions.dim()] == positions.shape, "each token needs a position")
        require(heads.numel() % (positions.numel() * head_size) == 0, "heads must be whole")


def vocab_parallel_embedding(out, input_ids, weight):
    typed((torch.int32, torch.int64), input_ids=input_ids)
    shaped((ANY, ANY), weight=weight)
    contiguous(input_ids=input_ids, weight=weight)
    exactly(weight.dtype, (input_ids.numel(), weight.shape[1]), out=out)
