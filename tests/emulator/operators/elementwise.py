"""Norms, SwiGLU and casts."""

import torch

from tests.emulator import chips, formats
from tests.emulator.operators.registry import reference
from tests.emulator.operators.rules import (
    FLOATS,
    emulated,
    require,
    require_contiguous,
    require_dtype,
    require_shape,
)

PARAMETERS = "page, Parameters"
CONSTRAINTS = "page, Constraints"


def normalise(x, gamma, epsilon):
    axes = tuple(range(-gamma.dim(), 0))
    rstd = (x.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma.float(), rstd


def gated(gate, up):
    return gate * gate.sigmoid() * up


def _check_gamma(x, gamma):
    require(1 <= gamma.dim() <= x.dim() <= 8, "gamma must span the input's last axes", PARAMETERS)
    require_shape(x.shape[-gamma.dim() :], PARAMETERS, gamma=gamma)


@reference("npu_rms_norm", on=chips.ALL, renamed={"input": "x"})
def rms_norm(x, gamma, epsilon):
    require_dtype(FLOATS, CONSTRAINTS, input=x)
    require_dtype((x.dtype, torch.float32), CONSTRAINTS, gamma=gamma)
    require(x.dim() >= 2, "the input must have 2 to 8 axes", PARAMETERS)
    if chips.is_310p():
        require_dtype((x.dtype,), CONSTRAINTS, gamma=gamma)
        require(x.shape[-1] * x.itemsize >= 32, "a row needs 32 bytes on a 310P", CONSTRAINTS)
    _check_gamma(x, gamma)
    return lambda: normalise(x.float(), gamma, epsilon)


@reference("npu_add_rms_norm", on=chips.ALL)
def add_rms_norm(x1, x2, gamma, epsilon):
    require_dtype(FLOATS, PARAMETERS, x1=x1)
    require_dtype((x1.dtype,), PARAMETERS, x2=x2, gamma=gamma)
    require_shape(x1.shape, "page, Function", x2=x2)
    require(x1.numel(), "the inputs must not be empty", PARAMETERS)
    _check_gamma(x1, gamma)

    def kernel():
        total = x1.float() + x2.float()
        normed, rstd = normalise(total, gamma, epsilon)
        return normed, None if chips.is_310p() else rstd, total

    return kernel


@reference("npu_swiglu", on=chips.ALL, renamed={"input": "x"})
def swiglu(x, dim):
    require_dtype(FLOATS, PARAMETERS, input=x)
    require_contiguous(PARAMETERS, input=x)
    require(x.numel(), "the input must not be empty", PARAMETERS)
    require(x.dim() <= 8 and -x.dim() <= dim < x.dim(), "dim must be one of 1 to 8", PARAMETERS)
    require(x.shape[dim] % 2 == 0, "the split axis must be even", PARAMETERS)
    if chips.is_310p():
        require(x.shape[dim] % 32 == 0, "a 310P needs a width in 32s", "vllm-ascend, _310p/ops")
    return lambda: (gated(*x.float().chunk(2, dim)),)


@reference("npu_dtype_cast", "_npu_dtype_cast", on=chips.ALL, renamed={"input": "x"})
def dtype_cast(x, dtype):
    """torch_npu's process group calls this to widen what HCCL cannot reduce."""
    return lambda: (x,)


def _check_format_cast(x, acl_format, **_):
    import torch_npu

    emulated(acl_format in (formats.ND, formats.NZ), f"format {acl_format}")
    if acl_format == formats.ND or formats.in_nz([x]):
        return
    require(x.dtype != torch.float32, "float32 has no NZ form", "vllm-ascend, utils.py")
    is_vector = chips.is_310p() and 1 in x.shape[-2:]
    require(not is_vector, "a 310P multiplies no NZ matrix of one row", "vllm-ascend, linear.py")
    # With CANN 9.1 the cast ignores the option. Before, it only warns, and leaves the tensor in ND.
    allowed = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable"
    rule = "set torch.npu.config.allow_internal_format = True first"
    require(allowed or chips.current() is chips.ASCEND_950, rule, "torch_npu, TensorFactories.cpp")
    # torch_npu would tile the tensor that owns the storage, and return a view of that.
    whole = x.is_contiguous() and x.shape == formats.allocated_shape(x)
    require(
        whole, "the input must be contiguous, and no view", "torch_npu, FormatCastKernelNpu.cpp"
    )


@reference(
    "npu_format_cast",
    on=chips.ALL,
    renamed={"input": "x"},
    nz=("x",),
    precondition=_check_format_cast,
)
def format_cast(x, acl_format):
    return lambda: (x,)
