"""Norms, SwiGLU, rotary embedding and casts."""

import torch

from tests.emulator.operators.registry import reference
from tests.emulator.operators.rules import (
    FLOATS,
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


def _normalise(x, gamma, epsilon):
    axes = tuple(range(-gamma.dim(), 0))
    rstd = (x.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma.float(), rstd


def _check_gamma(x, gamma):
    require(1 <= gamma.dim() <= x.dim() <= 8, "gamma must span the input's last axes", PARAMETERS)
    require_shape(x.shape[-gamma.dim() :], PARAMETERS, gamma=gamma)


@reference("npu_rms_norm", renamed={"input": "x"})
def rms_norm(x, gamma, epsilon):
    require_dtype(FLOATS, CONSTRAINTS, input=x)
    require_dtype((x.dtype, torch.float32), CONSTRAINTS, gamma=gamma)
    require(x.dim() >= 2, "the input must have 2 to 8 axes", PARAMETERS)
    _check_gamma(x, gamma)
    return lambda: _normalise(x.float(), gamma, epsilon)


@reference("npu_add_rms_norm")
def add_rms_norm(x1, x2, gamma, epsilon):
    require_dtype(FLOATS, PARAMETERS, x1=x1)
    require_dtype((x1.dtype,), PARAMETERS, x2=x2, gamma=gamma)
    require_shape(x1.shape, "page, Function", x2=x2)
    require(x1.numel(), "the inputs must not be empty", PARAMETERS)
    _check_gamma(x1, gamma)

    def kernel():
        total = x1.float() + x2.float()
        return *_normalise(total, gamma, epsilon), total

    return kernel


@reference("npu_swiglu", renamed={"input": "x"})
def swiglu(x, dim):
    require_dtype(FLOATS, PARAMETERS, input=x)
    require_contiguous(PARAMETERS, input=x)
    require(x.numel(), "the input must not be empty", PARAMETERS)
    require(x.dim() <= 8 and -x.dim() <= dim < x.dim(), "dim must be one of 1 to 8", PARAMETERS)
    require(x.shape[dim] % 2 == 0, "the split axis must be even", PARAMETERS)

    def kernel():
        gate, up = x.float().chunk(2, dim)
        return (gate * gate.sigmoid() * up,)

    return kernel


def _fits_a_rotary_layout(mode, shape, table_shape):
    for layout, tables in _ROTARY_LAYOUTS[mode].items():
        if len(layout) != len(shape):
            continue
        size = {"1": 1, "B": 1} | dict(zip(layout, shape, strict=True))
        limited = max(size["B"], size["N"]) if mode == "half" else size["B"] * size["N"]
        if limited < 1000 and table_shape in [tuple(map(size.get, table)) for table in tables]:
            return True
    return False


@reference("npu_rotary_mul", renamed={"input": "x", "r1": "cos", "r2": "sin"})
def rotary_mul(x, cos, sin, rotary_mode):
    require(rotary_mode in _ROTARY_LAYOUTS, "the mode must be half or interleave", PARAMETERS)
    require_dtype(FLOATS, PARAMETERS, input=x)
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
        values = x.float()
        if rotary_mode == "half":
            first, second = values.chunk(2, -1)
            turned = torch.cat((-second, first), -1)
        else:
            turned = torch.stack((-values[..., 1::2], values[..., ::2]), -1).flatten(-2)
        return (values * cos + turned * sin,)

    return kernel


@reference("npu_dtype_cast", "_npu_dtype_cast", renamed={"input": "x"})
def dtype_cast(x, dtype):
    """torch_npu's process group calls this to widen what HCCL cannot reduce."""
    return lambda: (x,)
