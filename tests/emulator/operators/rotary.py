"""Rotary position embedding."""

import torch

from tests.emulator import chips
from tests.emulator.operators.registry import reference
from tests.emulator.operators.rules import (
    FLOATS,
    HALVES,
    emulated,
    require,
    require_contiguous,
    require_dtype,
    require_shape,
)

PARAMETERS = "page, Parameters"
CONSTRAINTS = "page, Constraints"
# For each layout of the input, the axes that cos and sin may have; 1 is a broadcast axis.
_ROTARY_LAYOUTS = {
    "half": {
        "BNSD": ("11SD", "B1SD", "BNSD"),
        "BSND": ("1S1D", "BS1D", "BSND"),
        "SBND": ("S11D", "SB1D", "SBND"),
        "TND": ("T1D", "TND"),
    },
    "interleave": {"BNSD": ("11SD",), "BSND": ("1S1D",), "SBND": ("S11D",), "TND": ("T1D",)},
}


def _rotate(x, cos, sin, mode="half"):
    x = x.float()
    if mode == "half":
        first, second = x.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos + turned * sin


def rotate_pairs_apart(x, cos, sin):
    """Takes interleaved pairs, and leaves their first members in the first half."""
    return _rotate(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin)


def _fits_a_rotary_layout(mode, shape, table_shape):
    for layout, tables in _ROTARY_LAYOUTS[mode].items():
        if len(layout) != len(shape):
            continue
        size = {"1": 1, "B": 1} | dict(zip(layout, shape, strict=True))
        limited = max(size["B"], size["N"]) if mode == "half" else size["B"] * size["N"]
        if limited < 1000 and table_shape in [tuple(map(size.get, table)) for table in tables]:
            return True
    return False


def _check_rotary_mul_on_310p(x, cos, mode):
    """The page allows the chip only in this case, in which graphs cannot capture the operator."""
    require(not torch.npu.is_jit_compile_false(), "a 310P needs jit_compile=True", CONSTRAINTS)
    fits = mode == "half" and x.dim() == 4 and x.shape[3] == 128
    require(fits, "a 310P needs half mode, 4 axes and D=128", CONSTRAINTS)
    require(x.numel() <= 1024 * cos.numel(), "r1 is broadcast at most 1024 times", CONSTRAINTS)


@reference("npu_rotary_mul", on=chips.ALL, renamed={"input": "x", "r1": "cos", "r2": "sin"})
def rotary_mul(x, cos, sin, rotary_mode):
    require(rotary_mode in _ROTARY_LAYOUTS, "the mode must be half or interleave", PARAMETERS)
    require_dtype(FLOATS, PARAMETERS, input=x)
    if chips.is_310p():
        _check_rotary_mul_on_310p(x, cos, rotary_mode)
    require_dtype((x.dtype,), "aclnnRotaryPositionEmbedding, Parameters", r1=cos, r2=sin)
    require_shape(cos.shape, "aclnnRotaryPositionEmbedding, Constraints", r2=sin)
    require(x.shape[-1] % 2 == 0 and x.shape[-1] < 896, "D must be even and below 896", CONSTRAINTS)
    require(
        _fits_a_rotary_layout(rotary_mode, x.shape, tuple(cos.shape)),
        f"no layout with B and N below 1000 has input {tuple(x.shape)} and r1 {tuple(cos.shape)}",
        CONSTRAINTS,
    )

    def kernel():
        beyond = (cos.abs() > 1) | (sin.abs() > 1)
        require(not beyond.any(), "r1 and r2 must lie in [-1, 1]", CONSTRAINTS)
        return (_rotate(x, cos, sin, rotary_mode),)

    return kernel


@reference("npu_interleave_rope")
def interleave_rope(x, cos, sin):
    require_dtype(HALVES, PARAMETERS, x=x)
    require_dtype((x.dtype,), PARAMETERS, cos=cos, sin=sin)
    require_contiguous(PARAMETERS, x=x, cos=cos, sin=sin)
    require(x.dim() == 4 and x.shape[3] == 64, "x must be (B, N, S, 64)", CONSTRAINTS)
    shapes = [(len(x), 1, tokens, 64) for tokens in (1, x.shape[2])]
    require(cos.shape in shapes, "cos must be (B, 1, S or 1, 64)", CONSTRAINTS)
    require_shape(cos.shape, PARAMETERS, sin=sin)
    return lambda: (rotate_pairs_apart(x, cos, sin),)


@reference("npu_apply_rotary_pos_emb", on=chips.ALL)
def apply_rotary_pos_emb(query, key, cos, sin, layout, rotary_mode):
    """Its outputs are the query and the key themselves."""
    size = query.shape[-1]
    if chips.current() is chips.ASCEND_950:
        emulated(layout in ("BSND", "TND") and rotary_mode != "quarter", "this kind of rotation")
        emulated(cos.shape[-1] == size, "rotating part of a head")
        require(rotary_mode in _ROTARY_LAYOUTS, f"there is no mode {rotary_mode}", PARAMETERS)
        require(size <= 1024 and size % 2 == 0, "D must be even, up to 1024", CONSTRAINTS)
    else:
        require(layout in ("BSND", "TND"), "the layout must be BSND or TND", PARAMETERS)
        require(rotary_mode == "half", "the mode must be half", PARAMETERS)
        require(size in (64, 128) and query.numel(), "D must be 64 or 128, with rows", PARAMETERS)
    require_dtype(FLOATS, PARAMETERS, query=query)
    require_dtype((query.dtype,), CONSTRAINTS, key=key, cos=cos, sin=sin)
    require(query.dim() == key.dim() == len(layout), f"the inputs are not {layout}", PARAMETERS)
    require_shape((*query.shape[:-2], key.shape[-2], size), CONSTRAINTS, key=key)
    require_shape((*query.shape[:-2], 1, size), CONSTRAINTS, cos=cos, sin=sin)
    # The page is silent on writing through a strided view, and vllm-ascend never does.
    require_contiguous("vllm-ascend, _310p/ops", query=query, key=key)
    return lambda: [_rotate(x, cos, sin, rotary_mode) for x in (query, key)]
