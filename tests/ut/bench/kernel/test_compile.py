"""`bench mla --compile-only`. The nightly suite compiles every variant; this takes a sample."""

import json
import subprocess
import sys

import pytest

from hwplugin.bench.kernel.compile import broken_limits
from hwplugin.kernels.mla.tiling import KNOWN_CARDS, tilings
from tests.environment import REPOSITORY, child_environment

SHARED_LIMITS = {"sm80": 166912, "sm86": 101376, "sm89": 101376, "sm90": 232448, "sm120": 101376}
MIB = 1 << 20


def run_python(*arguments, **settings):
    """In a process of its own, since this one may have Triton's interpreter on."""
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=REPOSITORY,
        env=child_environment(**settings),
        capture_output=True,
        text=True,
        check=False,
    )


def compile_only(flags, family="dense"):
    flags += f" --compile-only --family {family}"
    process = run_python("-m", "hwplugin.bench.mla", *flags.split())
    assert process.stdout, process.stderr
    report = json.loads(process.stdout)
    assert report["problems"] == []
    assert process.returncode == 0
    return report


def assert_every_tiling_fits(report, target, kv_dtype):
    rows = [
        row for row in report["kernels"] if (row["target"], row["kv_dtype"]) == (target, kv_dtype)
    ]
    assert {row["name"] for row in rows} == {"mla_attention_kernel", "mla_merge_kernel"}
    for row in rows:
        assert row["spill_bytes"] == 0, row
        assert row["shared_bytes"] <= SHARED_LIMITS[target], row
        assert 0 < row["scratch_bytes"] <= 256 * MIB, row
    attention = [row for row in rows if row["name"] == "mla_attention_kernel"]
    assert all(row["tensor_core_instructions"] and row["async_copies"] for row in attention)
    expected = tilings(KNOWN_CARDS[target], fp8=kv_dtype.startswith("fp8"))
    assert {row["tile"] for row in attention} == {f"{t.queries}x{t.keys}" for t in expected}


def assert_kernels_fit(kv_dtype, *targets):
    report = compile_only(f"--no-vllm --kv-dtype {kv_dtype} --target " + " --target ".join(targets))
    for target in targets:
        assert_every_tiling_fits(report, target, kv_dtype)
    assert {row["heads"] for row in report["kernels"]} == {16, 32, 64, 128}


def test_kernels_fit_their_card():
    """The nightly tests have every card and type."""
    assert_kernels_fit("bf16", "sm120")


RECOMPILE_PROBE = """
import torch
from hwplugin.bench.kernel.offline import compile_launches
from hwplugin.kernels.mla.decode import mla_decode
from hwplugin.kernels.mla.tiling import KNOWN_CARDS

torch.set_default_device("meta")
cache = torch.empty(9, 16, 576, dtype=torch.bfloat16)
with compile_launches(80) as kernels:
    for requests, query_len, heads, width in [(1, 1, 16, 1), (16, 2, 8, 32), (301, 3, 1, 7)]:
        rows = requests * query_len
        latent = torch.empty(heads, rows, 512, dtype=torch.bfloat16).transpose(0, 1)
        joined = torch.empty(rows, heads, 576, dtype=torch.bfloat16)
        table = torch.empty(requests + 1, width, dtype=torch.int32)
        lengths = torch.empty(requests + 1, dtype=torch.int32)
        for q_latent, indices, options in [
            (latent, (table[1:], lengths[1:]), {}),
            (joined[..., :512], (table[:-1], lengths[:-1]), {"causal": False}),
            (latent, (table[1:], lengths[1:]), {"row_lens": lengths.new_empty(rows)}),
        ]:
            card = KNOWN_CARDS["sm80"]
            mla_decode(q_latent, joined[..., 512:], cache, *indices, 1, card=card, **options)
print(len(kernels), len({kernel.hash for kernel in kernels}))
"""


def test_batch_shape_causes_no_recompile():
    process = run_python("-c", RECOMPILE_PROBE)
    assert process.stdout.split() == ["18", "2"], process.stderr


SPILL_PROBE = """
from unittest import mock
from hwplugin.bench import mla
from hwplugin.kernels.mla import tiling as mla_tiling

greedy = mla_tiling.Tiling(queries=32, keys=16, warps=2, buffers=1)
with mock.patch.object(mla_tiling, "tilings", return_value=(greedy,)):
    raise SystemExit(mla.main())
"""


def test_a_spill_fails_the_report():
    flags = "--compile-only --no-vllm --target sm80 --kv-dtype bf16 --heads 32 --query-len 1"
    process = run_python("-c", SPILL_PROBE, *flags.split(), "--family", "dense")
    assert json.loads(process.stdout)["problems"] == [
        "mla_attention_kernel (sm80, bf16, 32 heads) spills registers."
    ]
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"shared_bytes": 101377}, "exceeds shared memory"),
        ({"shared_bytes": 50177, "residents": 2}, "exceeds shared memory"),
        ({"shared_bytes": 0, "residents": 3}, "exceeds the register file"),
        ({"scratch_bytes": 256 * MIB + 1}, "exceeds the scratch limit"),
        ({"prefill_scratch_bytes": 256 * MIB + 1}, "exceeds the scratch limit"),
        ({"tensor_core_instructions": 0}, "has no tensor-core instructions"),
        ({"async_copies": 0}, "has no asynchronous copies"),
    ],
)
def test_each_limit_is_enforced(change, fault):
    row = {
        "name": "mla_attention_kernel",
        "target": "sm89",
        "kv_dtype": "fp8",
        "heads": 16,
        "warps": 4,
        "registers": 255,
        "residents": 1,
        "shared_bytes": 101376,
        "shared_limit_bytes": 101376,
        "spill_bytes": 0,
        "scratch_bytes": 256 * MIB,
        "tensor_core_instructions": 1,
        "async_copies": 1,
    }
    assert broken_limits(row) == []
    assert broken_limits(row | change) == [f"mla_attention_kernel (sm89, fp8, 16 heads) {fault}."]


def test_the_interpreter_cannot_compile():
    process = run_python("-m", "hwplugin.bench.mla", "--compile-only", TRITON_INTERPRET="1")
    assert (process.returncode, process.stdout) == (1, "")
    assert "Unset TRITON_INTERPRET" in process.stderr
