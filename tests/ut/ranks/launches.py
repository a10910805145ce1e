"""Counts what a GPU would launch: torch operators that compute or copy, and Triton kernels."""

import contextlib
from unittest import mock

from torch.distributed import Work
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

COLLECTIVE = "collective"
KERNEL = "triton kernel"


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.events.append(COLLECTIVE)
            return operator(*args, **(kwargs or {}))
        # Composite operators are views or copies by their input, so look at their parts.
        with self:
            result = operator.decompose(*args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        name = operator.overloadpacket.__name__
        if not operator.is_view and "empty" not in name and name != "_unsafe_view":
            self.events.append(name)
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def recorded_launches():
    """A Triton kernel is one launch, whether it is compiled, interpreted or in its torch form."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    from hwplugin.portable.runner_kernels import TorchKernel

    recorder = _Recorder()

    def as_one(function, *events):
        def call(*args, **kwargs):
            recorder.events += events
            with _disable_current_modes():
                return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for kind in (InterpretedFunction, JITFunction, TorchKernel):
            stack.enter_context(mock.patch.object(kind, "run", as_one(kind.run, KERNEL)))
        # gloo finishes a collective with torch operators.
        stack.enter_context(mock.patch.object(Work, "wait", as_one(Work.wait)))
        with recorder:
            yield recorder.events
