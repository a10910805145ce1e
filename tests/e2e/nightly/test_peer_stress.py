"""The DCP merges' kernels over the matrices that are too long for the default run."""

import pytest

from hwplugin.kernels.dcp import peer
from tests.ut.kernels.dcp import test_peer_cuda as cuda
from tests.ut.kernels.dcp.test_compile import compile_variants
from tests.ut.kernels.dcp.test_peer_stress import SANITIZERS, assert_survives

dtypes = pytest.mark.parametrize("dtype", peer.DTYPES, ids=str)


@pytest.fixture(autouse=True)
def library_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HWPLUGIN_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("sanitizer", SANITIZERS)
@pytest.mark.parametrize(
    ("world", "dtype"), list(zip((2, 3, 4), peer.DTYPES, strict=True)), ids=str
)
def test_the_host_build_survives_100000_calls(tmp_path, sanitizer, world, dtype):
    assert_survives(tmp_path, sanitizer, world, 100_000, dtype)


@pytest.mark.parametrize("sanitizer", SANITIZERS)
@pytest.mark.parametrize("world", [8, peer.MAX_RANKS])
def test_the_host_build_survives_many_ranks(tmp_path, sanitizer, world):
    assert_survives(tmp_path, sanitizer, world, 5_000)


@cuda.needs_nvcc
@dtypes
def test_the_cuda_build_compiles_for_every_card(dtype):
    cuda.assert_compiles_without_spills(dtype, cuda.CAPABILITIES)


@dtypes
def test_the_cuda_kernels_match_the_reference_on_the_cpu(dtype):
    for world in (2, 4, 8, peer.MAX_RANKS):
        cuda.assert_shapes_merge_on_the_cpu(world, dtype)


@pytest.mark.parametrize("capability", cuda.CAPABILITIES)
def test_the_triton_kernels_compile_for_every_card(capability):
    shapes = [(2, 16, 512, "float16"), (8, 128, 128, "bfloat16"), (16, 128, 512, "bfloat16")]
    for kernels in compile_variants([(capability, *shape) for shape in shapes]).values():
        assert [kernel["spill_bytes"] for kernel in kernels] == [0] * 4
