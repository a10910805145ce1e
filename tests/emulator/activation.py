"""Puts every thread of this process under the emulator, once torch_npu has been imported."""

import functools
import threading
import warnings

import torch

from tests.emulator import aten, dispatch, hccl  # noqa: F401

_overrides = torch.library.Library("aten", "IMPL")


def activate():
    _skip_autograd_kernels()
    dispatch.enter()
    # The mode is per thread. One that is older than the import gets it on choosing a device.
    threading.Thread._bootstrap_inner = _emulated(threading.Thread._bootstrap_inner)
    torch.npu.set_device = _entering(torch.npu.set_device)
    torch.accelerator.set_device_index = _entering(torch.accelerator.set_device_index)
    # Printing suspends all modes, and then runs kernels.
    torch._tensor_str._tensor_str = _from_host(torch._tensor_str._tensor_str)


def _skip_autograd_kernels():
    """Some of torch_npu's launch work before any mode sees it. These operators lose gradients."""
    key = "AutogradPrivateUse1"
    with warnings.catch_warnings(action="ignore"):
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
            if name.startswith("aten::"):
                _overrides.impl(name, torch.library.fallthrough_kernel, key)


def _emulated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        entered = dispatch.enter()
        try:
            return function(*args, **kwargs)
        finally:
            if entered:
                dispatch.leave()

    return wrapper


def _entering(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        dispatch.enter()
        return function(*args, **kwargs)

    return wrapper


def _from_host(format_values):
    def wrapper(tensor, indent):
        if tensor.is_npu:
            torch.npu.current_stream().synchronize()
        return format_values(aten.on_host(tensor), indent)

    return wrapper
