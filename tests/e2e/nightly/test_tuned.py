"""Tuned sparse MLA, and what the engine does when it cannot trust a tune file or a kernel."""

import pytest

from hwplugin.errors import HwpluginError
from hwplugin.kernels.mla.tiling import INTERPRETER, Workload, default_tiling
from tests import tune_files
from tests.e2e.test_tuned import assert_parity_through, assert_tuned_tilings_serve, serve_with

pytestmark = pytest.mark.host_only

BUILT_IN = default_tiling(INTERPRETER, Workload("dense", "plain", 4))


def test_the_tuned_tilings_serve_sparse_mla(start_engine, tiny_model, tmp_path):
    assert_tuned_tilings_serve(start_engine, tiny_model, tmp_path, "glm_moe_dsa", "sparse")


@pytest.mark.parametrize(
    ("changes", "complaint"), [({"kernel_hash": "0"}, "is stale"), ({"tilings": 7}, "is damaged")]
)
def test_a_bad_file_is_ignored_with_a_warning(
    start_engine, tiny_model, tmp_path, changes, complaint
):
    path, model = tune_files.write(tmp_path, **changes), tiny_model("deepseek_v3")
    with serve_with(start_engine, model, tmp_path) as engine:
        [warning] = [line for line in engine.log.splitlines() if "ignores a tune file" in line]
        assert "WARNING" in warning
        assert f"{path} {complaint}" in warning
        assert_parity_through(engine, model, "dense", BUILT_IN)


def test_another_block_size_keeps_the_built_in_tilings_and_says_so(
    start_engine, tiny_model, tmp_path
):
    tune_files.write(tmp_path)
    model = tiny_model("deepseek_v3")
    with serve_with(start_engine, model, tmp_path, "--block-size", 16) as engine:
        assert "built-in tilings: the tuned ones are for --block-size 64" in engine.log
        assert_parity_through(engine, model, "dense", BUILT_IN)


def test_tilings_that_fail_on_one_rank_are_dropped_on_all(start_engine, tiny_model, tmp_path):
    tune_files.write(tmp_path)
    model = tiny_model("deepseek_v3")
    worker = ("--worker-cls", "tests.e2e.probe.WorkerWithFaultyTilingsOnRankOne")
    with serve_with(start_engine, model, tmp_path, "-tp", 2, *worker) as engine:
        assert "failed its start-up check with tuned tilings" in engine.log
        assert_parity_through(engine, model, "dense", BUILT_IN)


def test_faulty_sparse_kernels_stop_the_start(start_engine, tiny_model, tmp_path):
    worker = ("--worker-cls", "tests.e2e.probe.WorkerWithFaultyKernelOnRankOne")
    starting = serve_with(start_engine, tiny_model("glm_moe_dsa"), tmp_path, "-tp", 2, *worker)
    with pytest.raises(HwpluginError, match=r"failed their start-up check\. Rank 1: "), starting:
        pass
