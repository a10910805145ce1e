"""Triton on the simulated card: every launch is compiled for it, and noted."""

import contextlib
from collections import defaultdict
from unittest import mock

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from hwplugin.bench.kernel.offline import compile_launches
from tests.stub_driver.ledger import TRITON

# vLLM compiles dozens of these kernels' variants ahead, for a minute. Here only a launch does.
SAMPLER = "vllm.v1.sample.ops.topk_topp_triton"


@contextlib.contextmanager
def triton_launches(ledger, machine):
    """Yields the most shared memory that each kernel takes."""
    shared_bytes = defaultdict(int)

    def launch(function, *args, **kwargs):
        if kwargs["warmup"] and function.fn.__module__ == SAMPLER:
            return None
        kernel = compile_only(function, *args, **kwargs)
        shared_bytes[kernel.name] = max(shared_bytes[kernel.name], kernel.metadata.shared)
        if not kwargs["warmup"]:
            ledger.launch(TRITON, kernel.name, (args, kwargs))
        return kernel

    def first_that_fits(tuner, options):
        """There are no times to compare. Triton's tuner too passes over what does not fit."""
        for config in prune_configs(tuner, options):
            with mock.patch.object(JITFunction, "run", compile_only):
                kernel = tuner.fn.run(*tuner.nargs.values(), **options, **config.all_kwargs())
            if kernel.metadata.shared <= machine.card.shared_bytes:
                break
        return [config]

    with compile_launches(machine.capability):
        compile_only, prune_configs = JITFunction.run, Autotuner.prune_configs
        with (
            mock.patch.object(JITFunction, "run", launch),
            mock.patch.object(Autotuner, "prune_configs", first_that_fits),
        ):
            yield shared_bytes
