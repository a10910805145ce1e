"""Parity on tiny models: MLA on both decode paths and in bfloat16, and sliding windows."""

import pytest

from tests.e2e import parity
from tests.e2e.test_tiny_models import MLA_PATHS, NEW_TOKENS, PROMPTS, assert_mla_parity_in_float32
from tests.e2e.tiny_models import FLAGS

pytestmark = pytest.mark.host_only


BF16_MEAN_TOLERANCE = 0.04


@pytest.mark.parametrize(
    ("name", "path"),
    [("deepseek_v2", "triton"), ("deepseek_v3", "torch"), ("deepseek_v3", "triton")],
)
def test_mla_parity_in_float32(start_engine, tiny_model, name, path):
    assert_mla_parity_in_float32(start_engine, tiny_model, name, path)


@pytest.mark.parametrize("path", MLA_PATHS)
def test_mla_in_bfloat16(start_engine, tiny_model, path):
    model = tiny_model("deepseek_v3")
    with start_engine(model, *FLAGS, "--dtype", "bfloat16", HWPLUGIN_MLA_BACKEND=path) as engine:
        assert engine.ask_workers("describe")[0]["attention"] == [MLA_PATHS[path]]
        reference = parity.load_reference(model)
        parity.assert_close_on_average(engine, reference, PROMPTS, NEW_TOKENS, BF16_MEAN_TOLERANCE)


def test_sliding_and_full_layers_with_a_soft_cap(start_engine, tiny_model):
    model = tiny_model("gemma2")
    settings = {
        "HWPLUGIN_HOST_PACK_WEIGHTS": "no",
        "HWPLUGIN_HOST_THREADS": "3",
        "HWPLUGIN_HOST_C_DECODE": "off",
    }
    with start_engine(model, *FLAGS, "--dtype", "float32", **settings) as engine:
        [worker] = engine.ask_workers("describe")
        assert worker["attention"] == ["HWPLUGIN_TORCH_ATTN"]
        assert (worker["cache_groups"], worker["packed_weights"], worker["threads"]) == (2, 0, 3)
        parity.assert_parity(parity.load_reference(model), engine.greedy(PROMPTS, 40))


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_one_ranks_faulty_kernel_moves_all_ranks_off_it(start_engine, tiny_model, start_method):
    model = tiny_model("deepseek_v3")
    flags = (
        "--dtype",
        "float32",
        "-tp",
        2,
        "--worker-cls",
        "tests.e2e.probe.WorkerWithFaultyKernelOnRankOne",
    )
    settings = {"HWPLUGIN_MLA_BACKEND": "triton", "VLLM_WORKER_MULTIPROC_METHOD": start_method}
    with start_engine(model, *FLAGS, *flags, **settings) as engine:
        assert "failed its start-up check" in engine.log
        assert "Rank 1:" in engine.log
        assert "Rank 0:" not in engine.log
        workers = engine.ask_workers("describe")
        assert [worker["attention"] for worker in workers] == [["HWPLUGIN_TORCH_MLA"]] * 2
        assert [worker["communicator"] for worker in workers] == ["HostCommunicator"] * 2
        assert [worker["patches_in_wrong_state"] for worker in workers] == [[], []]
        parity.assert_parity(parity.load_reference(model), engine.greedy(PROMPTS, 8))
