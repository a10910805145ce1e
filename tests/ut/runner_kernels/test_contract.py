"""What the forms assume about vLLM: which kernels it launches, and how."""

import ast
import inspect
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
import vllm
from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState

from hwplugin.portable.runner_kernels import KERNEL_OVERRIDES, TorchKernel
from hwplugin.portable.runner_kernels.sampling.sampler import _BoundedThinkingBudget
from tests import environment
from tests.ut.runner_kernels.harness import PORTABLE, STOCK, as_on_accelerator

VLLM_ROOT = Path(vllm.__file__).parent
SCANNED = ("v1/worker/gpu/**/*.py", "v1/worker/utils.py", "v1/sample/ops/topk_topp_triton.py")

# Patterns of kernel names under `vllm.v1.`, and why each has no form.
UNREACHABLE = {
    "worker.gpu.block_table.*": "PortableBlockTables launches none",
    "worker.gpu.model_states.prompt_embeds.*": "PortablePromptEmbedsState launches none",
    "worker.utils._zero_kv_blocks_kernel": "PortableKVBlockZeroer launches none",
    "sample.ops.topk_topp_triton.*": "PortableSampler launches none",
    "worker.utils._copy_runs_kernel": "vLLM copies with torch on any device but CUDA",
    "worker.gpu.sample.greedy_argmax.*": "vLLM uses torch on any device but CUDA and XPU",
    "worker.gpu.spec_decode.ngram.*": "PortableNgramSpeculator launches none",
    "worker.gpu.spec_decode.rejection_sampler_utils.*": "PortableRejectionSampler launches none",
    "worker.gpu.spec_decode.[!nrt]*": "needs a kind of speculation that is refused",
    "worker.gpu.sample.trace_replay._trace_replay_verified_kernel": "likewise",
    "worker.gpu.sample.batch_shard.*": "needs --enable-batch-sharded-sampling",
    "worker.gpu.sample.watermark.*": "needs --watermark-config",
    "worker.gpu.model_states.mamba_hybrid.*": "needs a model with Mamba layers",
    "worker.gpu.model_states.recoverssm.*": "needs a model with Mamba layers",
}


def launched_kernels():
    """Each `triton.jit` function by qualified name, but for those that other kernels inline."""
    kernels, inlined = {}, set()
    for path in (path for pattern in SCANNED for path in VLLM_ROOT.glob(pattern)):
        module = ".".join(path.relative_to(VLLM_ROOT.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                inlined.add(node.func.id)
            if isinstance(node, ast.FunctionDef) and any(
                "triton.jit" in ast.unparse(decorator) for decorator in node.decorator_list
            ):
                kernels[f"{module}.{node.name}"] = node
    return {name: node for name, node in kernels.items() if node.name not in inlined}


@pytest.fixture(scope="module")
def kernels():
    return launched_kernels()


def test_every_kernel_is_either_replaced_or_unreachable(kernels):
    excused = set()
    for pattern in UNREACHABLE:
        matches = {name for name in kernels if fnmatch(name, f"vllm.v1.{pattern}")}
        assert matches, f"{pattern} excuses nothing"
        excused |= matches
    assert set(kernels) - excused == set(KERNEL_OVERRIDES)


def test_each_form_takes_the_parameters_of_its_kernel(kernels):
    for name, kernel in KERNEL_OVERRIDES.items():
        assert kernel.arg_names == [argument.arg for argument in kernels[name].args.args], name


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [*zip(PORTABLE, STOCK, strict=True), (_BoundedThinkingBudget, ThinkingBudgetState)],
)
def test_each_class_has_the_methods_of_the_one_it_replaces(ours, theirs):
    for name, method in inspect.getmembers(theirs, inspect.isfunction):
        parameters = inspect.signature(getattr(ours, name)).parameters
        if "kwargs" not in parameters:
            assert list(parameters) == list(inspect.signature(method).parameters), name


def test_a_launch_drops_the_options_of_triton_and_no_others():
    calls = []
    kernel = TorchKernel(lambda first, SECOND, *, grid: calls.append((first, SECOND, grid)))
    kernel[(3,)](1, SECOND=2, num_warps=4)
    assert calls == [(1, 2, (3,))]
    with pytest.raises(TypeError, match="THIRD"):
        kernel[(3,)](1, 2, THIRD=3)


@pytest.mark.parametrize(
    "offence",
    [
        lambda values: int(values[0]),
        lambda values: bool(values.any()),
        lambda values: values.tolist(),
        lambda values: values.nonzero(),
        lambda values: values.unique(),
        lambda values: values[values > 0],
        lambda values: values.repeat_interleave(values),
        lambda values: values.double(),
    ],
)
def test_the_accelerator_rules_catch(offence):
    with as_on_accelerator(), pytest.raises(AssertionError):
        offence(torch.arange(3))


_WITHOUT_TRITON = """
import torch
from vllm.triton_utils import HAS_TRITON, triton
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.worker.gpu.sample import gumbel

stock = gumbel._gumbel_sample_kernel
from hwplugin.portable.runner_kernels import KERNEL_OVERRIDES

assert not HAS_TRITON
assert gumbel._gumbel_sample_kernel is stock
triton.next_power_of_2 = lambda n: 1 << (n - 1).bit_length()
register_kernels(KERNEL_OVERRIDES)
rows = torch.arange(3)
tokens = gumbel.gumbel_sample(99 * torch.eye(3), rows, torch.ones(3), rows, rows, True, False)
print(tokens.tolist())
"""


@pytest.mark.skipif(environment.HAS_NVIDIA_GPU, reason="vLLM keeps Triton where there is a GPU")
def test_the_forms_register_where_triton_is_a_placeholder():
    child = subprocess.run(
        [sys.executable, "-c", _WITHOUT_TRITON],
        env=environment.child_environment(VLLM_PLUGINS=""),
        cwd=environment.REPOSITORY,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    assert child.stdout.splitlines()[-1] == "[0, 1, 2]"
