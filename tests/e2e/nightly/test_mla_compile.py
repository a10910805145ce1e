"""Every form of the MLA kernels compiles within the limits of every card."""

import pytest

from hwplugin.bench.kernel.grid import KV_DTYPES, PACKED_DTYPES, TARGETS
from hwplugin.kernels.mla.decode import HEAD_SHAPES
from tests.ut.bench.kernel.test_compile import assert_every_tiling_fits, compile_only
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
