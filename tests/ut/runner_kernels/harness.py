"""Runs one scenario on vLLM's interpreted kernels and on the torch forms, and compares the two."""

import importlib
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.triton_utils import HAS_TRITON
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.model_states.prompt_embeds import PromptEmbedsState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.utils import KVBlockZeroer

from hwplugin.portable import runner_kernels
from hwplugin.portable.runner_kernels import KERNEL_OVERRIDES, shortcuts
from tests import environment

aten = torch.ops.aten
_SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_DTYPES_AN_NPU_LACKS = {torch.uint16, torch.uint32, torch.uint64, torch.float64}


class Classes(NamedTuple):
    block_tables: type
    prompt_embeds: type
    sampler: type
    zeroer: type


STOCK = Classes(BlockTables, PromptEmbedsState, Sampler, KVBlockZeroer)
PORTABLE = Classes(
    runner_kernels.PortableBlockTables,
    runner_kernels.PortablePromptEmbedsState,
    runner_kernels.PortableSampler,
    runner_kernels.PortableKVBlockZeroer,
)


class AcceleratorRules(TorchDispatchMode):
    """Fails on an op that would sync or that an NPU lacks, and records the ops that do work."""

    def __init__(self, allow_fp64=False):
        super().__init__()
        self.ops = []
        self.largest_result = 0
        self._forbidden = _DTYPES_AN_NPU_LACKS - ({torch.float64} if allow_fp64 else set())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in _INDEXING_OPS:
            masks = [index for index in args[1] if index is not None and index.dtype == torch.bool]
            assert not masks, f"{op} with a boolean mask syncs"
        else:
            assert not _SYNCING_TAGS.intersection(op.tags), f"{op} syncs"
        result = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        assert not self._forbidden & {tensor.dtype for tensor in tensors}, f"{op}: no such dtype"
        if not op.is_view:
            self.ops.append(op)
            if not op._schema.is_mutable:
                self.largest_result = max([self.largest_result, *map(torch.numel, tensors)])
        return result


def _refuse_read(*args, **kwargs):
    raise AssertionError("copying a tensor to the host syncs")


@contextmanager
def as_on_accelerator(allow_fp64=False):
    with pytest.MonkeyPatch.context() as patch, AcceleratorRules(allow_fp64) as rules:
        patch.setattr(shortcuts, "is_readable", lambda tensor: False)
        # On the CPU these never reach the dispatcher.
        for method in ("tolist", "numpy", "cpu", "__array__"):
            patch.setattr(torch.Tensor, method, _refuse_read)
        yield rules


@contextmanager
def torch_forms():
    """Installs the forms for a while; `register_kernels` has no undo."""
    with pytest.MonkeyPatch.context() as patch:
        for name, kernel in KERNEL_OVERRIDES.items():
            module, attribute = name.rsplit(".", 1)
            patch.setattr(importlib.import_module(module), attribute, kernel)
        yield


class Draws:
    """Seeded random inputs."""

    def __init__(self, seed):
        self.numpy = np.random.default_rng(seed)

    def ints(self, low, high, *shape, dtype=torch.int32):
        """From `low` up to and excluding `high`."""
        return torch.from_numpy(self.numpy.integers(low, high, shape)).to(dtype)

    def choices(self, values, count, dtype=torch.float32):
        return torch.from_numpy(self.numpy.choice(values, count)).to(dtype)

    def logits(self, *shape, dtype=torch.float32):
        return torch.from_numpy(self.numpy.normal(0, 3, shape)).to(dtype)

    def distinct(self, high, count):
        return torch.from_numpy(self.numpy.permutation(high)[:count])


def starts_of(lengths):
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()


def run_portable(scenario, seed, num_reqs, allow_fp64=False):
    """The scenario's results on the CPU's path and on the accelerator's, and the latter's ops."""
    with torch_forms():
        on_cpu = scenario(Draws(seed), num_reqs, PORTABLE)()
        step = scenario(Draws(seed), num_reqs, PORTABLE)
        with as_on_accelerator(allow_fp64) as rules:
            on_accelerator = step()
    return on_cpu, on_accelerator, rules


def check_against_vllm(scenario, seeds=range(4), num_reqs=6, allow_fp64=False):
    """`scenario(draws, num_reqs, classes)` builds inputs and returns the step to run on them.

    The step calls vLLM's launch wrappers and returns every tensor that they may write.
    """
    if environment.HAS_NVIDIA_GPU:
        pytest.skip("vLLM's kernels take CPU tensors only in Triton's interpreter")
    assert HAS_TRITON
    for seed in seeds:
        # The first seed doubles as the test of a batch of one.
        size = num_reqs if seed else 1
        expected = scenario(Draws(seed), size, STOCK)()
        for actual in run_portable(scenario, seed, size, allow_fp64)[:2]:
            torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=True)

    small, large = (run_portable(scenario, 1, size, allow_fp64)[2].ops for size in (8, 24))
    assert small
    assert len(large) <= len(small), "the number of ops grows with the batch"
