"""Quantising each token to int8, alone or fused with a neighbouring operator."""

import torch

from tests.emulator import chips, memory
from tests.emulator.operators.elementwise import gated, normalise
from tests.emulator.operators.matmul import INNER_LIMIT, group_spans, only, product
from tests.emulator.operators.registry import reference
from tests.emulator.operators.rules import (
    FLOATS,
    HALVES,
    emulated,
    require,
    require_dtype,
    require_shape,
    scalar_type,
)

PARAMETERS = "page, Parameters"
CONSTRAINTS = "page, Constraints"
DEQUANT = "aclnnQuantGroupedMatmulDequantWeightNZ"
DYNAMIC = 1


def quantise(x):
    """Along the last axis. Returns int8 values and float32 scales."""
    scale = x.float().abs().amax(-1) / 127
    return (x.float() / scale[..., None]).round().nan_to_num(0).to(torch.int8), scale


def _quantise_groups(shape, spans, rows_of):
    """Rows past the last group are left unwritten."""
    values, scales = memory.poisoned(shape, torch.int8), memory.poisoned(shape[:1], torch.float32)
    for group, rows in spans:
        values[rows], scales[rows] = quantise(rows_of(group, rows))
    return values, scales


@reference("npu_dynamic_quant", on=chips.ALL, renamed={"input": "x"})
def dynamic_quant(x, dst_type):
    require_dtype(HALVES, PARAMETERS, x=x)
    require(x.dim() > 1, "x must have at least 2 axes", PARAMETERS)
    emulated(scalar_type(dst_type, torch.int8) == torch.int8, "quantising to other than int8")
    return lambda: quantise(x)


@reference("npu_add_rms_norm_dynamic_quant")
def add_rms_norm_dynamic_quant(x1, x2, gamma, smooth_scale1, beta, epsilon, output_mask):
    vectors = {"gamma": gamma, "smooth_scale1": smooth_scale1, "beta": beta}
    require_dtype(HALVES, PARAMETERS, x1=x1)
    require_dtype((x1.dtype,), PARAMETERS, x2=x2, **vectors)
    require(2 <= x1.dim() <= 8 and x1.numel(), "x1 needs 2 to 8 axes, none empty", PARAMETERS)
    require_shape(x1.shape, PARAMETERS, x2=x2)
    require_shape(x1.shape[-1:], PARAMETERS, **vectors)
    emulated(not output_mask or output_mask == [True, False], "the second quantised output")

    def kernel():
        total = x1.float() + x2.float()
        normed = normalise(total, gamma, epsilon)[0] + (0 if beta is None else beta)
        values, scales = quantise(normed if smooth_scale1 is None else normed * smooth_scale1)
        return values, None, total, scales

    return kernel


@reference("npu_dequant_swiglu_quant")
def dequant_swiglu_quant(
    x, weight_scale, activation_scale, quant_scale, group_index, activate_left, quant_mode
):
    require_dtype((torch.int32, *HALVES), PARAMETERS, x=x)
    require(x.dim() == 2 and x.shape[1] % 2 == 0, "x must be (tokens, 2H)", PARAMETERS)
    require(quant_mode in (0, DYNAMIC), "quant_mode must be 0 or 1", PARAMETERS)
    emulated(quant_mode == DYNAMIC, "static quantisation, which is the default quant_mode")
    tokens, width = len(x), x.shape[1] // 2
    scaled = activation_scale is not None
    require(scaled == (x.dtype == torch.int32), "activation_scale goes with int32 x", CONSTRAINTS)
    groups = 1 if group_index is None else group_index.numel()
    require_dtype((torch.float32,), PARAMETERS, weight=weight_scale, activation=activation_scale)
    require_dtype(FLOATS, PARAMETERS, quant_scale=quant_scale)
    require_dtype((torch.int64,), PARAMETERS, group_index=group_index)
    require_shape((groups,), PARAMETERS, group_index=group_index)
    require_shape((groups, 2 * width), PARAMETERS, weight_scale=weight_scale)
    require_shape((groups, width), PARAMETERS, quant_scale=quant_scale)
    require_shape((tokens, 1), PARAMETERS, activation_scale=activation_scale)
    fits = group_index is None or (width <= 10496 and width % 64 == 0)
    require(fits, "with groups, H must be a multiple of 64 up to 10496", CONSTRAINTS)

    def activated(group, rows):
        values = x[rows].float() * (1 if weight_scale is None else weight_scale[group])
        halves = (values * activation_scale[rows] if scaled else values).chunk(2, -1)
        result = gated(*(halves if activate_left else reversed(halves)))
        return result if quant_scale is None else result * quant_scale[group]

    def kernel():
        counts = torch.tensor([tokens]) if group_index is None else group_index
        return _quantise_groups((tokens, width), group_spans(counts, 1, tokens), activated)

    return kernel


def _sums_of_swiglu(x, weight, **_):
    """From its tiling, but for a fixed 20 MiB."""
    return len(x) * only(weight).shape[-1] * torch.int32.itemsize


@reference("npu_grouped_matmul_swiglu_quant_v2", nz=("weight",), workspace=_sums_of_swiglu)
def grouped_matmul_swiglu_quant(
    x, weight, weight_scale, x_scale, group_list, group_list_type, in_nz
):
    weight, weight_scale = only(weight), only(weight_scale)
    emulated(torch.int32 not in (x.dtype, weight.dtype), "int4 inputs")
    emulated(weight.dim() != 5, "a weight that was tiled by hand")
    require_dtype((torch.int8,), PARAMETERS, x=x, weight=weight)
    if chips.current() is chips.ASCEND_950:
        require(not in_nz, "on a 950, an int8 weight must be in ND", PARAMETERS)
    else:
        require(in_nz, "an int8 weight must be in NZ", PARAMETERS)
        require(weight.is_contiguous(), "the weight must not be transposed", CONSTRAINTS)
    require(x.dim() == 2 and weight.dim() == 3, "x must have 2 axes and weight 3", PARAMETERS)
    groups, k, n = weight.shape
    require(len(x) and 1 <= groups <= 1024, "x needs a row, and 1 to 1024 groups", CONSTRAINTS)
    require(x.shape[1] == k, f"K differs: {x.shape[1]} in x, {k} in weight", CONSTRAINTS)
    if in_nz:
        require(n <= 10240 and k < INNER_LIMIT, "N is at most 10240, and K 65535", CONSTRAINTS)
        require(n % 32 == 0 and k % 16 == 0, "the tiles need N in 32s and K in 16s", CONSTRAINTS)
    require_dtype((torch.float32,), "kernel, which the page contradicts", weight_scale=weight_scale)
    require_dtype((torch.float32,), CONSTRAINTS, x_scale=x_scale)
    require_dtype((torch.int64,), PARAMETERS, group_list=group_list)
    require_shape((groups, n), CONSTRAINTS, weight_scale=weight_scale)
    require_shape(x.shape[:1], CONSTRAINTS, x_scale=x_scale)
    require_shape((groups,), PARAMETERS, group_list=group_list)
    require(group_list_type in (0, 1), "group_list_type must be 0 or 1", PARAMETERS)

    def activated(group, rows):
        both = product(x[rows], weight[group], None, weight_scale[group], x_scale[rows])
        return gated(*both.chunk(2, -1))

    def kernel():
        spans = group_spans(group_list, group_list_type, len(x))
        return _quantise_groups((len(x), n // 2), spans, activated)

    return kernel


@reference(
    "npu_quant_grouped_matmul_dequant",
    on=(chips.ASCEND_310P,),
    renamed={"quantized_weight": "weight"},
    nz=("weight",),
)
def quant_grouped_matmul_dequant(x, weight, weight_scale, group_list):
    """The weight is (groups, N, K), and the list holds running totals."""
    emulated(weight_scale.dtype != torch.int64, "packed scales")
    require_dtype((torch.float16,), DEQUANT, x=x)
    require_dtype((torch.int8,), DEQUANT, weight=weight)
    require_dtype((torch.float32,), DEQUANT, weight_scale=weight_scale)
    require_dtype((torch.int64,), DEQUANT, group_list=group_list)
    require(x.dim() == 2 and len(x) and weight.dim() == 3, "x has 2 axes and weight 3", DEQUANT)
    require(weight.is_contiguous(), "the weight must be contiguous", DEQUANT)
    groups, n, k = weight.shape
    require(x.shape[1] == k, f"K differs: {x.shape[1]} in x, {k} in weight (E, N, K)", DEQUANT)
    require(n % 16 == 0 and k % 16 == 0, "N and K must be multiples of 16", DEQUANT)
    require_shape((groups, n), DEQUANT, weight_scale=weight_scale)
    require_shape((groups,), DEQUANT, group_list=group_list)

    def kernel():
        result = memory.poisoned((len(x), n), x.dtype)
        for group, rows in group_spans(group_list, False, len(x)):
            values, scales = quantise(x[rows])
            result[rows] = product(values, weight[group].T, None, weight_scale[group], scales)
        return (result,)

    return kernel
