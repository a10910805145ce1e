"""FlashInfer and CuTe DSL build their kernels at run time. Here a launch is only noted.

Their Python wrappers run, and with them the checks that they make of their arguments.
"""

import contextlib
from unittest import mock

from tests.stub_driver.ledger import COMPILED
from tests.stub_driver.rules import flashinfer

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

    def init(self, *dtypes_and_options):
        """Some modules hand out a runner, whose methods are their kernels."""
        return self

    def get_tactic_num(self):
        return 0  # there are no times to tune by

    def get_workspace_size(self, *shape):
        return WORKSPACE_BYTES


@contextlib.contextmanager
def libraries(ledger):
    def compile_cute(kernel, *args, **kwargs):
        return launcher(ledger, f"cute::{getattr(kernel, '__name__', type(kernel).__name__)}")

    def load(spec):
        return FlashInferModule(ledger)

    def sparse_mla(q, cache, indices, output, workspace, scale, *, lengths, lse, **options):
        tensors = (q, cache, indices, output, lengths, lse)
        ledger.launch(COMPILED, "flashinfer::sparse_mla_sm120", tensors)
        with ledger.noting_refusals():
            return flashinfer.sparse_mla_sm120(*tensors)

    with (
        mock.patch("flashinfer.jit.core.JitSpec.build_and_load", load),
        mock.patch("flashinfer.mla._sparse_mla_sm120._prepared.functional_run", sparse_mla),
        mock.patch("cutlass.cute.compile", compile_cute),
    ):
        yield
