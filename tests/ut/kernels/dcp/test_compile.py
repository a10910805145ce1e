"""The Triton kernels of the DCP merges compile for the cards, whichever is present."""

import json
import subprocess
import sys

import pytest

from tests.environment import REPOSITORY, child_environment

PROBE = """
import json, re, sys
import torch
from hwplugin.bench.kernel.offline import compile_launches, read_resources
from hwplugin.kernels.dcp import triton_ops as dcp_triton, wire as dcp_wire
from hwplugin.kernels import head_major
from hwplugin.kernels.dcp.partials import Partials

def all_to_all(partials, world):
    tokens, heads, dim = partials.values.shape
    wire = dcp_wire.pack(dcp_triton, partials)
    dcp_wire.merge(dcp_triton, wire, head_major.empty(tokens, heads // world, dim, wire))

def gather_scatter(partials, world):
    values = partials.values.transpose(0, 1)
    lses = torch.empty(world, *values.shape[:2])
    rank = values.shape[1] % world
    dcp_triton.pack(partials, None, lses[rank])
    dcp_triton.merge(values[None], lses, values.new_empty(values.shape), rank)

def batches(heads, dim, dtype):
    for tokens, requests in [(1, 1), (2, 1), (3, 0), (16, 16), (17, 5), (256, 32), (1001, 301)]:
        lens = torch.empty(tokens + requests + 1, dtype=torch.int32)[tokens:]
        for values, lse in [
            (torch.empty(tokens, heads, dim, dtype=dtype), torch.empty(tokens, heads)),
            (
                torch.empty(heads, 1024, dim, dtype=dtype).transpose(0, 1)[:tokens],
                torch.empty(heads, tokens).T,
            ),
        ]:
            yield Partials(values, lse, lens[1:], lens, natural_log=tokens % 2 == 0)

torch.set_default_device("meta")
report = []
for capability, world, heads, dim, dtype in json.loads(sys.argv[1]):
    with compile_launches(capability) as kernels:
        for partials in batches(heads, dim, getattr(torch, dtype)):
            all_to_all(partials, world)
            gather_scatter(partials, world)
    report.append([
        {
            "name": kernel.name,
            "spill_bytes": read_resources(kernel).spill_bytes,
            "moves_vectors": bool(re.search(r"st\\.global\\.v4\\.b32", kernel.asm["ptx"])),
        }
        for kernel in {kernel.hash: kernel for kernel in kernels}.values()
    ])
print(json.dumps(report))
"""
VARIANTS = [
    (80, 2, 6, 128, "float16"),
    (90, 4, 64, 512, "bfloat16"),
    (120, 8, 128, 512, "bfloat16"),
]


def compile_variants(variants):
    """The distinct kernels of 14 batches. This process may have Triton's interpreter on."""
    process = subprocess.run(
        [sys.executable, "-c", PROBE, json.dumps(variants)],
        cwd=REPOSITORY,
        env=child_environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return dict(zip(variants, json.loads(process.stdout), strict=True))


@pytest.fixture(scope="module")
def compiled():
    return compile_variants(VARIANTS)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_no_kernel_spills(compiled, variant):
    assert {kernel["spill_bytes"] for kernel in compiled[variant]} == {0}


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_no_batch_brings_a_recompile(compiled, variant):
    names = [kernel["name"] for kernel in compiled[variant]]
    assert names == ["dcp_pack_kernel", "dcp_merge_kernel"] * 2


def test_rows_move_in_whole_vectors(compiled):
    # The third kernel is the pack of ag_rs, which moves the LSEs alone.
    moves_vectors = [kernel["moves_vectors"] for kernel in compiled[VARIANTS[-1]]]
    assert moves_vectors == [True, True, False, True]
