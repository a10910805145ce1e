"""Every form of the MLA kernels compiles within the limits of every card."""

import importlib.util

import pytest

from hwplugin.bench.kernel.grid import KV_DTYPES, PACKED_DTYPES, TARGETS
from hwplugin.kernels.mla.decode import HEAD_SHAPES
from tests.ut.bench.kernel.test_compile import (
    assert_every_tiling_fits,
    assert_kernels_fit,
    compile_only,
)
from tests.ut.bench.kernel.test_sparse import assert_sparse_kernels_fit

# A page may hold one run of keys or several, and 48 takes a real division.
LAYOUTS = [(*shape, 16) for shape in HEAD_SHAPES] + [(512, 64, 48), (512, 64, 64)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("latent_dim", "rope_dim", "page_size"), LAYOUTS)
def test_every_variant_fits(target, latent_dim, rope_dim, page_size):
    report = compile_only(
        f"--no-vllm --target {target} --page-size {page_size} "
        f"--latent-dim {latent_dim} --rope-dim {rope_dim}"
    )
    for kv_dtype in KV_DTYPES.keys() - PACKED_DTYPES:
        assert_every_tiling_fits(report, target, kv_dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("page_size", [16, 48, 64])
def test_every_sparse_variant_fits(target, page_size):
    heads = " ".join(f"--heads {count}" for count in (8, 16, 32, 48, 64, 128))
    report = compile_only(f"--no-vllm --target {target} --page-size {page_size} {heads}", "sparse")
    for kv_dtype in KV_DTYPES:
        assert_sparse_kernels_fit(report, target, kv_dtype)


def test_one_report_holds_several_cards():
    assert_kernels_fit("fp8", "sm80", "sm89")


@pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="vLLM is not installed")
def test_stock_is_reported_beside_ours():
    report = compile_only("--kv-dtype fp8 --heads 128 --query-len 1 --target sm80 --target sm89")
    stock = {(row["target"], row["name"]): row for row in report["stock_kernels"]}
    assert "fp8e4nv" in stock["sm80", "TRITON_MLA"]["error"]
    assert stock["sm80", "TRITON_MLA"]["scratch_bytes"] == 256 * 128 * 216 * 513 * 4
    # The figure in the error that owners of these cards get.
    assert stock["sm89", "_fwd_grouped_kernel_stage1"]["shared_bytes"] == 102400
