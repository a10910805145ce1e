"""Grouped, batched and int8 matrix products."""

import itertools

import torch

from tests.emulator import chips, memory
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
TYPES = "page, Constraints, table 2"
SINGLE = "page, Constraints, one x, one weight and one y"
ON_310P = "page, Constraints, Atlas inference products"
INNER_LIMIT = 65536


def product(x, weight, bias, scale=None, token_scale=None):
    """An int32 bias is added before the scales, and any other after them (page, Function)."""
    if scale is None:
        result = x.float() @ weight.float()
    else:
        result = x.double() @ weight.double()  # exact, as the device's int32 sums are
        if bias is not None and bias.dtype == torch.int32:
            result, bias = result + bias, None
        result = result.float() * scale.float()
    if token_scale is not None:
        result = result * token_scale[:, None]
    return result if bias is None else result + bias.float()


def group_spans(group_list, are_counts, rows):
    """Each group that has rows, and its slice of them."""
    ends = (group_list.cumsum(0) if are_counts else group_list).tolist()
    spans = list(itertools.pairwise([0, *ends]))
    require(all(start <= end for start, end in spans), "a group is negative", PARAMETERS)
    # The page wants every row in a group; aclnnGroupedMatmulV5 allows fewer.
    require(ends[-1] <= rows, "the groups hold more rows than x", CONSTRAINTS)
    return [(group, slice(start, end)) for group, (start, end) in enumerate(spans) if start < end]


@reference("npu_transpose_batchmatmul", renamed={"input": "x"})
def transpose_batchmatmul(x, weight, perm_x1, perm_x2, perm_y):
    same, swapped = [0, 1, 2], [1, 0, 2]
    require(perm_x1 in (None, same, swapped), "perm_x1 may swap only the first axes", PARAMETERS)
    require(perm_x2 in (None, same), "perm_x2 must be (0, 1, 2)", PARAMETERS)
    require(perm_y in (None, swapped), "perm_y must be (1, 0, 2)", PARAMETERS)
    require_dtype(FLOATS, PARAMETERS, input=x)
    require_dtype((x.dtype,), PARAMETERS, weight=weight)
    require(x.dim() == weight.dim() == 3, "input and weight must have 3 axes", PARAMETERS)
    x = x.permute(perm_x1 or same)
    (batch, _, k), n = x.shape, weight.shape[2]
    require_shape((batch, k, n), PARAMETERS, weight=weight)
    require(k % 16 == 0 and n % 16 == 0, "K and N must be multiples of 16", CONSTRAINTS)
    inner = k * batch if perm_x1 == swapped else k
    rule = "B, N and K, or K x B for a swapped input, must be below 65536"
    require(max(batch, n, inner) < INNER_LIMIT, rule, CONSTRAINTS)
    return lambda: ((x.float() @ weight.float()).transpose(0, 1),)


@reference("npu_quant_matmul", on=chips.ALL, nz=("x2",))
def quant_matmul(x1, x2, scale, pertoken_scale, bias, output_dtype, in_nz):
    dtype = scalar_type(output_dtype, torch.int8)
    require(dtype != torch.float32, "the output cannot be float32", PARAMETERS)
    emulated(dtype in HALVES, f"npu_quant_matmul with {dtype} output")
    emulated(x1.dtype != torch.int32 and scale.dtype != torch.int64, "packed inputs or scales")
    require_dtype((torch.int8,), TYPES, x1=x1, x2=x2)
    require(2 <= x1.dim() <= 6 and x2.dim() >= 2, "x1 and x2 must have 2 to 6 axes", PARAMETERS)
    emulated(x2.dim() == 2, "a batched x2")
    require(x1.numel() and x2.numel(), "x1 and x2 must not be empty", CONSTRAINTS)
    (m, k), n = x1.shape[-2:], x2.shape[1]
    require(k == len(x2), f"K differs: {k} in x1, {len(x2)} in x2", "page, Function")
    require(max(k, n) < INNER_LIMIT, "the last axes hold at most 65535", CONSTRAINTS)
    require(scale.shape in ((1,), (n,)), "scale must have shape (1,) or (n,)", PARAMETERS)
    require_shape((m,), PARAMETERS, pertoken_scale=pertoken_scale)
    require_shape((n,), PARAMETERS, bias=bias)
    require_dtype((torch.float32,), TYPES, pertoken_scale=pertoken_scale)
    scales, biases = (torch.float32,), (torch.int32, torch.bfloat16, torch.float32)
    if chips.is_310p():
        # The page bars pertoken_scale on this chip, but vllm-ascend passes it.
        require(dtype == torch.float16, "a 310P's output must be float16", ON_310P)
        require(not in_nz or x2.T.is_contiguous(), "a 310P needs NZ (N, K), transposed", ON_310P)
        biases = (torch.int32,)
    elif dtype == torch.bfloat16:
        scales += (torch.bfloat16,)
    elif pertoken_scale is None:
        biases = (torch.int32,)
    require_dtype(scales, TYPES, scale=scale)
    require_dtype(biases, TYPES, bias=bias)
    return lambda: (product(x1, x2, bias, scale, pertoken_scale),)


def _widened(weight, scale, offset):
    """Pseudo-quantisation: (weight + antiquant_offset) * antiquant_scale (page, formula 4)."""
    return (weight.float() + (0 if offset is None else offset.float())) * scale.float()


def _for_each_input(groups, size, k):
    return groups if groups is None or not size else groups.repeat_interleave(size, 0)[:k]


@reference("npu_weight_quant_batchmatmul", on=chips.ALL)
def weight_quant_batchmatmul(x, weight, antiquant_scale, antiquant_offset, antiquant_group_size):
    emulated(not chips.is_310p(), "npu_weight_quant_batchmatmul on a 310P")
    require_dtype(HALVES, PARAMETERS, x=x)
    require_dtype((torch.int8, torch.int32), PARAMETERS, weight=weight)
    require(x.dim() == weight.dim() == 2, "x and weight must have 2 axes", PARAMETERS)
    is_int4 = weight.dtype == torch.int32
    emulated(not is_int4 or weight.is_contiguous(), "transposed int4 weights")
    k, n = weight.shape
    n *= 8 if is_int4 else 1
    require(x.shape[1] == k, f"K differs: {x.shape[1]} in x, {k} in weight", CONSTRAINTS)
    require(x.numel() and weight.numel(), "no input may be empty", CONSTRAINTS)
    require(max(k, n) < INNER_LIMIT, "K and N are at most 65535", CONSTRAINTS)
    require_dtype((x.dtype,), PARAMETERS, scale=antiquant_scale, offset=antiquant_offset)
    if size := antiquant_group_size:
        require(size % 32 == 0 and 0 < size < k, "a group is a multiple of 32 below K", PARAMETERS)
        require_shape((-(-k // size), n), PARAMETERS, antiquant_scale=antiquant_scale)
    else:
        shapes = ((1,), (1, 1), (n,), (1, n))
        require(antiquant_scale.shape in shapes, "one scale, or one for each channel", PARAMETERS)
    require_shape(antiquant_scale.shape, CONSTRAINTS, antiquant_offset=antiquant_offset)

    def kernel():
        parts = (_for_each_input(part, size, k) for part in (antiquant_scale, antiquant_offset))
        return (x.float() @ _widened(unpack_int4(weight) if is_int4 else weight, *parts),)

    return kernel


def unpack_int4(words):
    """As npu_convert_weight_to_int4pack leaves them: eight to an int32, along the last axis."""
    nibbles = words[..., None] >> torch.arange(0, 32, 4) & 15
    return torch.where(nibbles < 8, nibbles, nibbles - 16).flatten(-2)


def only(tensors):
    emulated(not tensors or len(tensors) == 1, "a list of several tensors")
    return tensors[0] if tensors else None


def _check_grouped_types(x, weight, bias, scale, token_scale, dtype):
    require_dtype((*FLOATS, torch.int8), TYPES, x=x)
    require_dtype((x.dtype,), TYPES, weight=weight)
    if x.dtype != torch.int8:
        require(scale is None and token_scale is None, "only int8 inputs take scales", TYPES)
        require(dtype == x.dtype, "the output must have the type of x", TYPES)
        require_dtype((dtype if dtype == torch.float16 else torch.float32,), TYPES, bias=bias)
        return
    emulated(dtype in HALVES, f"npu_grouped_matmul from int8 to {dtype}")
    require(scale is not None, "int8 inputs need a scale", TYPES)
    require_dtype((dtype if dtype == torch.bfloat16 else torch.float32,), TYPES, scale=scale)
    require_dtype((torch.float32,), TYPES, per_token_scale=token_scale)
    require_dtype((torch.int32,), TYPES, bias=bias)


def _check_weight_only_types(x, weight, scale, offset, dtype):
    require_dtype(HALVES, TYPES, x=x)
    require_dtype((torch.int8, torch.int32), TYPES, weight=weight)
    require(offset is not None, "antiquant_scale needs antiquant_offset", TYPES)
    require_dtype((x.dtype,), TYPES, antiquant_scale=scale, antiquant_offset=offset)
    require(dtype == x.dtype, "the output must have the type of x", TYPES)
    is_int4 = weight.dtype == torch.int32
    require(scale.dim() == 2 or is_int4, "only int4 weights take scales by group", CONSTRAINTS)
    emulated(weight.dtype == torch.int8 or weight.is_contiguous(), "transposed int4 weights")


@reference("npu_grouped_matmul", on=chips.ALL, nz=("weight",))
def grouped_matmul(
    x,
    weight,
    bias,
    scale,
    antiquant_scale,
    antiquant_offset,
    per_token_scale,
    group_list,
    split_item,
    group_type,
    group_list_type,
    output_dtype,
    in_nz,
):
    x, weight, bias, scale, token_scale = map(only, (x, weight, bias, scale, per_token_scale))
    emulated(not isinstance(group_list, list), "a group_list on the host")
    require(group_type in (-1, 0, 2), "group_type must be -1, 0 or 2", PARAMETERS)
    emulated(group_type == 0 and group_list_type in (0, 1), "this kind of grouping")
    require(split_item in (2, 3), "split_item must be 2 or 3", SINGLE)
    require(group_list is not None, "group_list must be given", SINGLE)
    dtype = scalar_type(output_dtype, x.dtype)
    antiquant_scale, antiquant_offset = map(only, (antiquant_scale, antiquant_offset))
    if antiquant_scale is None:
        require(antiquant_offset is None, "antiquant_offset needs antiquant_scale", TYPES)
        _check_grouped_types(x, weight, bias, scale, token_scale, dtype)
    else:
        require(scale is None and token_scale is None, "only int8 inputs take scales", TYPES)
        emulated(bias is None and not in_nz, "a bias or NZ beside antiquant_scale")
        _check_weight_only_types(x, weight, antiquant_scale, antiquant_offset, dtype)
    require(x.dim() == 2 and weight.dim() == 3, "x must have 2 axes and weight 3", SINGLE)
    groups, k, n = weight.shape
    is_int4 = weight.dtype == torch.int32
    n *= 8 if is_int4 else 1
    per_group = () if antiquant_scale is None else antiquant_scale.shape[1:-1]
    require(all(k % count == 0 for count in per_group), "the groups must divide K", CONSTRAINTS)
    group_size = k // per_group[0] if per_group else 0
    scales = {"scale": antiquant_scale, "offset": antiquant_offset}
    require_shape((groups, *per_group[:1], n), PARAMETERS, **scales)
    require(x.shape[1] == k, f"K differs: {x.shape[1]} in x, {k} in weight", "page, Function")
    require(x.is_contiguous() or not x.T.is_contiguous(), "x must not be transposed", SINGLE)
    inner = k if weight.mT.is_contiguous() else n
    require(max(k, inner) < INNER_LIMIT, "the last axes must be below 65536", CONSTRAINTS)
    require_dtype((torch.int64,), PARAMETERS, group_list=group_list)
    require_shape((groups,), PARAMETERS, group_list=group_list)
    require(groups <= 1024, "there are at most 1024 groups", SINGLE)
    require(groups > 1 or group_list_type == 0, "a list of counts cannot have length 1", PARAMETERS)
    # The page gives these one axis, which is so only for a list of weights.
    require_shape((groups, n), "tiling", scale=scale, bias=bias)
    require_shape(x.shape[:1], PARAMETERS, per_token_scale=token_scale)
    if chips.is_310p():
        require_dtype((torch.float16,), ON_310P, x=x, weight=weight)
        require(n % 16 == 0, "a 310P needs N in 16s", ON_310P)

    def kernel():
        spans = group_spans(group_list, group_list_type, len(x))
        covered = spans[-1][1].stop if spans else 0
        require(covered == len(x) or not chips.is_310p(), "every row needs a group", ON_310P)
        result = memory.poisoned((len(x), n), dtype)
        for group, rows in spans:
            extras = ((bias, group), (scale, group), (token_scale, rows))
            parts = (None if tensor is None else tensor[index] for tensor, index in extras)
            matrix = unpack_int4(weight[group]) if is_int4 else weight[group]
            if antiquant_scale is not None:
                own = (_for_each_input(part[group], group_size, k) for part in scales.values())
                matrix = _widened(matrix, *own)
            result[rows] = product(x[rows], matrix, *parts)
        return (result,)

    return kernel
