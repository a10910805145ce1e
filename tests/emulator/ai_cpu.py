"""Which of torch's operators CANN would run on the AI CPU, many times slower than on its cores.

The sources are the op_api folders of CANN's ops-nn and ops-math. Calls that are not listed here
may still run there.
"""

import math

import torch

from tests.emulator import chips

_MASKS = (torch.bool, torch.uint8)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_READ_ON_CORES = (*_FLOATS, torch.int64, torch.int32, torch.int8, *_MASKS)
_ATOMIC = (*_FLOATS, torch.int32, torch.int8, torch.bool)
_FEW_INDICES, _SHORT_ROW = 100, 128


def takes(name, args, kwargs, output):
    rule = _RULES.get(name)
    return rule is not None and output.numel() > 0 and rule(output, *args, **kwargs)


def _before_950():
    return chips.current() is not chips.ASCEND_950


def _awkward(indices):
    """They are masks, or need a broadcast, or have an axis between them."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if any(indices[axis].dtype in _MASKS for axis in axes):
        return True
    apart = axes[-1] - axes[0] >= len(axes)
    return len({indices[axis].shape for axis in axes}) > 1 or (apart and _before_950())


def _index(output, x, indices, **_):
    """aclnn_index.cpp, check_index_aicore."""
    return _awkward(indices) or x.dtype not in _READ_ON_CORES


def _index_put(output, x, indices, values, accumulate=False, *_, **__):
    """aclnn_index_put_impl.cpp, IsAiCPUSupport. Its limits on very large tensors are left out."""
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype in _MASKS and values.is_cpu and not accumulate:
        return False  # torch_npu turns it into masked_fill_
    if _awkward(indices):
        return True
    if not _before_950():
        return False
    first = next(axis for axis, index in enumerate(indices) if index is not None)
    row = x.shape[:first].numel() * math.prod(x.shape[first + len(given) :])
    large = given[0].numel() > _FEW_INDICES or row > _SHORT_ROW
    if chips.is_310p():
        return first > 0 or (large and not (accumulate and x.dtype in _FLOATS))
    return x.dtype == torch.int16 or (large and x.dtype not in _ATOMIC)


def _left_shift(output, *_, **__):
    """left_shift.cpp has no other path."""
    return True


def _right_shift(output, *_, **__):
    """right_shift.cpp."""
    return _before_950()


def _sort(output, x, *_, **__):
    """sort.cpp, SocSupportDtype."""
    return x.dtype not in _FLOATS and _before_950()


def _cumsum(output, *_, **__):
    """cumsum.cpp. The sum is in the output's type, which for integers is int64 by default."""
    return output.dtype not in (*_FLOATS, torch.int32) and _before_950()


_RULES = {
    f"aten.{name}": rule
    for rule, names in {
        _index: ("index",),
        _index_put: ("index_put", "index_put_", "_index_put_impl_"),
        _left_shift: ("__lshift__", "__ilshift__", "bitwise_left_shift", "bitwise_left_shift_"),
        _right_shift: ("__rshift__", "__irshift__", "bitwise_right_shift", "bitwise_right_shift_"),
        _sort: ("sort", "argsort"),
        _cumsum: ("cumsum", "cumsum_"),
    }.items()
    for name in names
}
