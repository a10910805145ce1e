"""The dispatch mode: it decides, once for each operator, how that operator is emulated."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulator import aten, counters, formats, memory, operators

_KEY = torch._C.DispatchKey
_ON_DEVICE = torch._C.DispatchKeySet(_KEY.PrivateUse1)
_ON_HOST = torch._C.DispatchKeySet(_KEY.CPU)
_BUILT_IN = {"aten", "c10d", "npu", "prim", "profiler"}
# torch_npu does these correctly alone: they read metadata, or copy plain bytes.
_NO_KERNEL = {
    "aten._has_compatible_shallow_copy_type",
    "aten.is_pinned",
    "aten.is_same_size",
    "aten.is_set_to",
    "aten.record_stream",
    "aten.resize_",
    "aten.set_",
    "aten._unsafe_view",
    "npu.get_npu_format",
    "npu.get_storage_size",
}
_ALLOCATORS = {
    "aten.empty",
    "aten.empty_like",
    "aten.empty_permuted",
    "aten.empty_strided",
    "aten.new_empty",
    "aten.new_empty_strided",
    "npu.empty_with_format",
}
_routes = {}


class Emulation(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _any_on_device(args) or (kwargs and _any_on_device(kwargs.values())):
            if operator not in _routes:
                _routes[operator] = _route(operator)
            name, handler = _routes[operator]
            return handler(name, operator, args, kwargs)
        if operator.namespace in _BUILT_IN:
            return operator(*args, **kwargs)
        return _custom_on_host(operator, args, kwargs)


_MODE = Emulation()


def enter():
    """Returns whether this thread was outside the mode."""
    stack = range(torch._C._len_torch_dispatch_stack())
    if outside := all(torch._C._get_dispatch_stack_at(i) is not _MODE for i in stack):
        torch._C._push_on_torch_dispatch_stack(_MODE)
    return outside


def leave():
    torch._C._pop_torch_dispatch_stack(None)


def _any_on_device(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            if not (value.is_cpu or value.is_meta):
                return True
        elif isinstance(value, (list, tuple)):
            if value and not isinstance(value[0], int) and _any_on_device(value):
                return True
        elif isinstance(value, torch.device) and value.type == "npu":
            return True
    return False


def _route(operator):
    name = operator._schema.name.replace("::", ".")
    composite = _has_kernel(operator, _KEY.CompositeImplicitAutograd)
    if name in _NO_KERNEL or torch.Tag.inplace_view in operator.tags:
        handler = _directly
    elif name in _ALLOCATORS:
        handler = _allocate
    elif operator.namespace in ("atb", "npu"):
        handler = operators.run
    elif operator.namespace == "c10d":
        handler = _collective
    elif operator.namespace != "aten":
        handler = _custom
    elif operator.is_view:
        handler = aten.view_or_copy if composite else _directly
    elif composite and not _has_kernel(operator, _KEY.PrivateUse1):
        handler = _decompose
    else:
        handler = aten.handler_for(name, operator)
    return name, handler


def _has_kernel(operator, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def _directly(name, operator, args, kwargs):
    return operator(*args, **kwargs)


def _allocate(name, operator, args, kwargs):
    counters.operators[name] += 1
    result = operator(*args, **kwargs)
    if name == "npu.empty_with_format" or formats.in_nz(aten.tensors_in(args)):
        formats.note(result)
    return result if result.is_meta else memory.poison(result)


def _within_mode(function, first, args, kwargs):
    """torch suspends a mode during its handler. Here the inner operators must meet it again."""
    torch._C._push_on_torch_dispatch_stack(_MODE)
    try:
        return function(first, *args, **kwargs)
    finally:
        leave()


def _decompose(name, operator, args, kwargs):
    return _within_mode(operator._op_dk, _KEY.CompositeImplicitAutograd, args, kwargs)


def _custom(name, operator, args, kwargs):
    return _within_mode(operator.redispatch, _ON_DEVICE, args, kwargs)


def _collective(name, operator, args, kwargs):
    counters.operators[name] += 1
    return _custom(name, operator, args, kwargs)


def _custom_on_host(operator, args, kwargs):
    """An operator written in Python may use the device though none of its arguments is there."""
    leaves = torch.utils._pytree.tree_leaves((args, kwargs))
    if any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for leaf in leaves):
        return operator(*args, **kwargs)
    return _within_mode(operator.redispatch, _ON_HOST, args, kwargs)
