"""Python's side of the stand-in CANN library."""

import ctypes
from contextlib import contextmanager

import torch

# PyDLL keeps the GIL: these calls are short, and two are made for each operator.
library = ctypes.PyDLL("libascendcl.so")
library.emulator_set_capture.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
library.emulator_is_captured.argtypes = (ctypes.c_void_p,)
library.emulator_add_step.argtypes = (ctypes.c_void_p,)
library.aclrtGetSocName.restype = ctypes.c_char_p

_supervise = library.emulator_supervise
_FAILED = 4  # HCCL_E_INTERNAL; to CANN's callers, any code but 0 is a failure
_callbacks = []


def supervised(operator, args, kwargs):
    """Runs torch_npu's own code for an operator. The outputs are allocated but not written."""
    _supervise(1)
    try:
        return operator(*args, **kwargs)
    finally:
        _supervise(0)


@contextmanager
def plain_torch():
    """For references: no mode of ours or the caller's, such as a default device, applies."""
    with torch.inference_mode(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def implements(name, *argument_types):
    """Makes a function the body of one that forwarded.c lists."""

    def register(function):
        def body(*arguments):
            try:
                with plain_torch():
                    function(*arguments)
            except BaseException as error:  # nothing may unwind through C
                message = f"{name}: {type(error).__name__}: {error}"
                return library.emulator_fail(_FAILED, message.encode())
            return 0

        _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(body))
        set_hook(f"emulator_{name}", _callbacks[-1])
        return function

    return register


def set_hook(name, callback):
    ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value
