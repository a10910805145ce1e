"""`vllm serve` through our Triton kernels, with the tilings of a tune file, sound or not."""

import pytest

from hwplugin.errors import HwpluginError
from hwplugin.kernels.mla.tiling import INTERPRETER, TUNED_PAGE_SIZE, Workload, default_tiling
from tests import tune_files
from tests.e2e import layouts, parity

pytestmark = pytest.mark.host_only

BACKENDS = {"dense": "HWPLUGIN_TRITON_MLA", "sparse": "HWPLUGIN_TRITON_SPARSE_MLA"}
# The second is longer than the tiny indexer's choice, and than a tile of keys.
PROMPTS = parity.random_prompts([5, 70], 500)
NEW_TOKENS = 4
BUILT_IN = default_tiling(INTERPRETER, Workload("dense", "plain", 4))


def serve_with(start_engine, model, folder, *flags):
    settings = {"HWPLUGIN_MLA_BACKEND": "triton", "HWPLUGIN_CACHE_DIR": str(folder)}
    pages = ("--block-size", TUNED_PAGE_SIZE)
    return start_engine(model, *layouts.FLAGS, *pages, *flags, **settings)


def assert_parity_through(engine, model, family, tiling):
    assert all(x["attention"] == [BACKENDS[family]] for x in engine.ask_workers("describe"))
    assert "reference on cpu" in engine.log, "the start-up check must run whatever the file says"
    engine.ask_workers("watch_attention_kernels")
    parity.assert_parity(parity.load_reference(model), engine.greedy(PROMPTS, NEW_TOKENS))
    options = tiling.kernel_options(512)
    for launched in engine.ask_workers("launched_options", *options):
        assert launched == {family: [list(options.values())]}


def assert_tuned_tilings_serve(start_engine, tiny_model, tmp_path, name, family):
    path = tune_files.write(tmp_path)
    workload = Workload(family, "plain", 16)
    tuned = tune_files.last_candidates()[workload]
    assert tuned != default_tiling(INTERPRETER, workload)
    with serve_with(start_engine, tiny_model(name), tmp_path) as engine:
        assert f"tuned tilings from {path}" in engine.log
        assert "failed its start-up check" not in engine.log
        assert_parity_through(engine, tiny_model(name), family, tuned)


def test_the_tuned_tilings_serve_dense_mla(start_engine, tiny_model, tmp_path):
    assert_tuned_tilings_serve(start_engine, tiny_model, tmp_path, "deepseek_v3", "dense")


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
