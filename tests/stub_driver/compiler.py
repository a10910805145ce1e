"""torch.compile on the simulated card.

Dynamo, vLLM's graph passes and Inductor all run, but they see the tensors as what they are. For the
meta device, Inductor calls each operator as it is and writes no kernel of its own.
"""

import contextlib
from unittest import mock

import torch
from torch._dynamo import aot_compile
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def compiling_for_meta():
    compile_model = aot_compile.aot_compile_fullgraph

    def compile_plainly(*args, **kwargs):
        with (
            _disable_current_modes(),
            _pop_mode_temporarily(),
            # It would replace all that is computed on the meta device with an allocation.
            torch._inductor.config.patch(joint_graph_constant_folding=False),
            mock.patch.object(torch.cuda, "is_available", return_value=False),
            mock.patch.object(torch.accelerator, "is_available", return_value=False),
        ):
            return compile_model(*args, **kwargs)

    with mock.patch.object(aot_compile, "aot_compile_fullgraph", compile_plainly):
        yield
