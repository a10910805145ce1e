"""The words in which the rules are written. Each check passes over a tensor that is None."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
FP8 = torch.float8_e4m3fn
VECTOR_BYTES = 16  # the widest load of one thread
ANY = None  # as a size
HOPPER = 90


class BrokenRuleError(RuntimeError):
    """A compiled operator would raise, or would compute rubbish."""


def require(condition, rule):
    if not condition:
        raise BrokenRuleError(rule)


def needs_hopper(machine):
    require(machine.capability >= HOPPER, "it needs sm90 or later")


def _each(tensors, holds, rule):
    for name, x in tensors.items():
        if x is not None and not holds(x):
            found = f"{x.dtype}, shape {tuple(x.shape)}, strides {x.stride()}"
            raise BrokenRuleError(f"{name} must {rule}, but is {found}")


def typed(dtypes, /, **tensors):
    dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    _each(tensors, lambda x: x.dtype in dtypes, f"be {' or '.join(map(str, dtypes))}")


def shaped(sizes, /, **tensors):
    def fits(x):
        pairs = zip(sizes, x.shape, strict=False)
        return x.dim() == len(sizes) and all(size in (ANY, own) for size, own in pairs)

    _each(tensors, fits, f"have the shape {tuple(sizes)}")


def contiguous(**tensors):
    _each(tensors, torch.Tensor.is_contiguous, "be contiguous")


def dense_rows(**tensors):
    _each(tensors, lambda x: x.stride(-1) == 1, "be contiguous in its last dimension")


def aligned(**tensors):
    """torch's allocations are aligned, so only a view's offset and strides can spoil it."""

    def fits(x):
        steps = [step for step, size in zip(x.stride()[:-1], x.shape, strict=False) if size > 1]
        return not any(n * x.element_size() % VECTOR_BYTES for n in (x.storage_offset(), *steps))

    _each(tensors, fits, f"have rows that start on {VECTOR_BYTES}-byte boundaries")


def exactly(dtypes, sizes, /, **tensors):
    """What a kernel assumes of a tensor whose strides it is not told."""
    typed(dtypes, **tensors)
    shaped(sizes, **tensors)
    contiguous(**tensors)


def ceil_div(number, divisor):
    return -(-number // divisor)


def round_up(number, multiple):
    return ceil_div(number, multiple) * multiple
