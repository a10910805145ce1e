"""FlashInfer and CuTe DSL build their kernels at run time. Here a launch is only noted.

Their Python wrappers run, and with them the checks that they make of their arguments.
"""

import contextlib
from unittest import mock

from tests.stub_driver.ledger import COMPILED

WORKSPACE_BYTES = 1 << 20


def launcher(ledger, name):
    def launch(*args, **kwargs):
        ledger.launch(COMPILED, name, (args, kwargs))

    return launch


class FlashInferModule:
    def __init__(self, ledger):
        self._ledger = ledger

    def __getattr__(self, function):
        return launcher(self._ledger, f"flashinfer::{function}")

    def init(self):
        """Some modules hand out a runner, whose methods are their kernels."""
        return self

    def get_workspace_size(self, *shape):
        return WORKSPACE_BYTES


@contextlib.contextmanager
def libraries(ledger):
    def compile_cute(kernel, *args, **kwargs):
        return launcher(ledger, f"cute::{getattr(kernel, '__name__', type(kernel).__name__)}")

    with (
        mock.patch(
            "flashinfer.jit.core.JitSpec.build_and_load", lambda spec: FlashInferModule(ledger)
        ),
        mock.patch("cutlass.cute.compile", compile_cute),
    ):
        yield
