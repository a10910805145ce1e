"""The sparse kernels in `bench mla`. The nightly suite compiles every variant."""

from dataclasses import replace

import pytest

from hwplugin.errors import HwpluginError
from hwplugin.kernels.sparse import triton_ops as sparse_triton
from tests.ut.bench.kernel.test_compile import MIB, SHARED_LIMITS, compile_only, run_python
from tests.ut.bench.kernel.test_timing import TINY, run

MULTIPLYING = {"sparse_attention_kernel", "index_scores_kernel"}
OTHERS = {"sparse_slots_kernel", "mla_merge_kernel", "index_write_kernel", "select_kernel"}
FUSED = {"prepare_keys_kernel", "rotate_queries_kernel"}
SPARSE = replace(TINY, families=("sparse",), kv_dtypes=("fp8_ds_mla",))


def assert_sparse_kernels_fit(report, target, kv_dtype):
    rows = [
        row for row in report["kernels"] if (row["target"], row["kv_dtype"]) == (target, kv_dtype)
    ]
    assert {row["name"] for row in rows} == MULTIPLYING | OTHERS | FUSED
    for row in rows:
        assert row["spill_bytes"] == 0, row
        assert row["shared_bytes"] <= SHARED_LIMITS[target], row
        assert 0 < row["scratch_bytes"] <= row["prefill_scratch_bytes"] <= 256 * MIB, row
        if row["name"] in MULTIPLYING:
            assert min(row["tensor_core_instructions"], row["async_copies"]) > 0, row


def test_kernels_fit_a_card_with_no_fp8_type_and_little_shared_memory():
    report = compile_only("--no-vllm --kv-dtype fp8_ds_mla --target sm86 --heads 16", "sparse")
    assert_sparse_kernels_fit(report, "sm86", "fp8_ds_mla")


RECOMPILE_PROBE = """
from unittest import mock
import torch
from triton.runtime.jit import JITFunction
from hwplugin.bench.kernel.offline import compile_launches
from hwplugin.kernels.sparse import triton_ops as kernels
from hwplugin.kernels.mla.tiling import KNOWN_CARDS
from hwplugin.kernels.sparse.shapes import Rows

torch.set_default_device("meta")
card, half = KNOWN_CARDS["sm80"], torch.bfloat16
cache, index = torch.empty(9, 16, 576, dtype=half), torch.empty(9, 16, 132, dtype=torch.uint8)
variants = set()

def note(function, key, *_):
    variants.add((function.__name__, key))

with compile_launches(80), mock.patch.object(JITFunction, "_do_compile", note):
    for size, requests, most_keys, skip in [(1, 1, 1, 0), (16, 16, 2**20, 1), (301, 3, 777, 3)]:
        numbers = torch.empty(size + skip).int()[skip:]
        table = torch.empty(requests + skip, most_keys // 16 + 1).int()[skip:]
        rows = Rows(numbers, numbers, table, most_keys)
        queries = torch.empty(size, 32, 128, dtype=half)
        kernels.write_index_keys(queries[:, 0], index, numbers.long())
        choice = kernels.choose_tokens(queries, torch.empty(size, 32), index, rows, 2048, card)
        positions = kernels.merge_choices(*(part.repeat(2, 1, 1) for part in choice), 2048)
        latent = torch.empty(16, size, 512, dtype=half).transpose(0, 1)
        rope = torch.empty(size, 16, 192, dtype=half)[..., 128:]
        kernels.attend(latent, rope, cache, rows, positions, 1.0, card=card)
print(*sorted(name for name, _ in variants))
"""


def test_batch_shape_causes_no_recompile():
    """Scoring has a form for decode and one for prefill, and selection two for merging."""
    process = run_python("-c", RECOMPILE_PROBE)
    expected = [*MULTIPLYING, *OTHERS, "index_scores_kernel", "select_kernel", "select_kernel"]
    assert process.stdout.split() == sorted(expected), process.stderr


@pytest.mark.parametrize(("copy_seconds", "met"), [(1.5e-6, True), (1.3e-6, False)])
def test_figures_count_only_the_selected_tokens(kernel_device, monkeypatch, copy_seconds, met):
    monkeypatch.setattr("hwplugin.bench.kernel.sparse_problem.COUNT", 24)
    report = run(kernel_device, {}, [2e-6, 4e-6, copy_seconds], SPARSE)
    (row,) = report["results"]
    assert row["gb_per_s"]["sparse attention"] == pytest.approx(2 * 24 * 656 / 2e-6 / 1e9)
    assert row["gb_per_s"]["indexer"] == pytest.approx(2 * 40 * 132 / 4e-6 / 1e9)
    assert [target["met"] for target in report["targets"]] == [None, None, None, met]


@pytest.mark.parametrize(
    ("function", "name"), [("attend", "sparse attention"), ("choose_tokens", "indexer")]
)
def test_a_wrong_kernel_stops_the_run(kernel_device, monkeypatch, function, name):
    right = getattr(sparse_triton, function)
    monkeypatch.setattr(sparse_triton, function, lambda **given: [right(**given)[0] * 1.1])
    with pytest.raises(HwpluginError, match=f"{name} is off the reference"):
        run(kernel_device, {}, [1, 1, 1], SPARSE)
