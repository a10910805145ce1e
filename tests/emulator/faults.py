"""Faults planted in the emulated operators, as NPU_EMULATOR_FAULTS="npu_swiglu=wrong,..." asks."""

import os
import signal
import threading

import torch

WRONG_FACTOR = 1.05
_FAULTS = ("wrong", "refuse", "crash", "hang")


def _planted(name):
    pairs = os.environ.get("NPU_EMULATOR_FAULTS", "").split(",")
    planted = dict(pair.lstrip("_").split("=") for pair in pairs if pair)
    fault = planted.get(name.partition(".")[2].lstrip("_"))
    if fault not in (None, *_FAULTS):
        raise ValueError(f"{fault} is not one of the faults: {', '.join(_FAULTS)}")
    return fault


def on_call(name):
    """A refusal comes from CANN's checks on the host, so nothing has been launched."""
    if _planted(name) == "refuse":
        raise RuntimeError(
            f"call {name} failed, error code is 161002\n"
            "EZ1001: the parameters are not supported (a planted fault)"
        )


def applied(name, values, written, exact):
    """The values that an operator's reference gave, as its planted fault leaves them.

    `written` are the arguments that it changed in place, and `exact` the positions to spare.
    """
    fault = _planted(name)
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)  # unlike an abort, it leaves no core file
    if fault == "hang":
        threading.Event().wait()
    if fault != "wrong":
        return values
    for tensor in written:
        tensor.copy_(_wrong(tensor))
    return [x if x is None or place in exact else _wrong(x) for place, x in enumerate(values)]


def _wrong(value):
    return value * WRONG_FACTOR if torch.is_floating_point(value) else value // 2
