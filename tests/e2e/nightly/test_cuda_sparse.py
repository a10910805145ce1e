"""Sparse MLA models on the cards that vLLM leaves out. Nothing here executes a kernel."""

import pytest

from hwplugin.diagnostics.meta_device.verify import Case, verify_many
from hwplugin.topology.machines.devices import find_device
from hwplugin.topology.serving.layout import Layout
from tests.environment import HAS_NVIDIA_GPU, REPOSITORY
from tests.stub_driver import operators
from tests.stub_driver.boots import MTP, SMALL, Boot, BootError, shortcomings

pytestmark = [
    pytest.mark.host_only,
    pytest.mark.skipif(HAS_NVIDIA_GPU, reason="the stub would meet a real driver"),
]

PUBLISHED = REPOSITORY.parent / "shared" / "planner" / "models"
PUBLISHED_NAMES = ("zai-org--GLM-5.2-FP8", "nvidia--GLM-5.2-NVFP4", "deepseek-ai--DeepSeek-V3.2")
DEVICES = {80: "a100-80gb", 89: "l40s", 120: "rtx-pro-6000"}
DCP = {80: 1, 89: 1, 120: 4}
OUR_LAYER = "SparseAttention on HWPLUGIN_TRITON_SPARSE_MLA"
OUR_KERNELS = {
    "prepare_keys_kernel",
    "rotate_queries_kernel",
    "index_scores_kernel",
    "sparse_attention_kernel",
}
SPARSE_MODELS = ("glm-fp8", "glm-nvfp4", "deepseek-v3.2")


def boot_of(model, card, **options):
    # There, fp8 weights may use DeepGEMM. Nothing else may.
    settings = {"VLLM_USE_DEEP_GEMM": "0"} if card == 120 else {}
    return Boot(model, card, DCP[card], mtp=True, settings=settings, **options)


@pytest.mark.parametrize("model", SPARSE_MODELS)
@pytest.mark.parametrize("card", DEVICES, ids="sm{}".format)
def test_the_engine_starts_and_serves_on_a_meta_card(tmp_path, card, model):
    boot = boot_of(model, card)
    report = boot.run(tmp_path)
    assert report["layers"] == [OUR_LAYER] * 4
    assert report["choice_buffers"] == 1, "the draft must read what its indexer writes"
    assert shortcomings(boot, report) == []
    assert [name for name in report["operators"] if name.startswith("deep_gemm")] == []
    assert [name for name in report["operators"] if not operators.is_built(name, card)] == []
    assert set(report["kernels"]) > OUR_KERNELS
    assert report["step_bytes"] <= report["profiled_bytes"]


def test_dcp_starts_with_a_replicated_draft_and_float16(tmp_path):
    """Such a draft needs a cache with its blocks outermost, and float16 our own packing."""
    drafts = MTP | {"draft_decode_context_parallel_size": 1}
    boot = boot_of("glm-fp8", 120, flags=SMALL | {"dtype": "float16", "speculative_config": drafts})
    report = boot.run(tmp_path)
    assert (report["layers"], shortcomings(boot, report)) == ([OUR_LAYER] * 4, [])


def test_an_operator_for_other_cards_would_be_noticed():
    assert not operators.is_built("_C::scaled_fp4_quant.out", 89)
    assert not operators.is_built("_C::marlin_gemm", 120)


def test_vllms_own_layer_fails_that_run(tmp_path):
    with pytest.raises(BootError, match="fp8e4nv not supported"):
        boot_of("glm-fp8", 80, planted=("vllms_own_sparse_layer",)).run(tmp_path)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are not in this tree")
@pytest.mark.parametrize("card", DEVICES, ids="sm{}".format)
def test_the_published_models_are_built_only_with_our_backend(monkeypatch, card):
    cases = [Case(PUBLISHED / name, Layout(tp=8, dcp=DCP[card])) for name in PUBLISHED_NAMES]
    device = find_device(DEVICES[card])
    assert [result.error for result in verify_many(cases, device)] == [None] * len(cases)
    monkeypatch.setenv("HWPLUGIN_MLA_BACKEND", "vllm")
    for result in verify_many(cases, device):
        assert "No valid attention backend" in result.error
