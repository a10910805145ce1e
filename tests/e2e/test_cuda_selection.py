"""vLLM's real selector and MLA layer on our CUDA platform, for each card, over a stub driver."""

import json
import subprocess
import sys

import pytest

from tests import stub_driver
from tests.environment import HAS_NVIDIA_GPU, REPOSITORY, child_environment

pytestmark = [
    pytest.mark.host_only,
    pytest.mark.skipif(HAS_NVIDIA_GPU, reason="the stub would meet a real driver"),
]

OURS = {
    "backend": "HWPLUGIN_TRITON_MLA",
    "impl": "hwplugin.common.attn.mla_triton",
    "graphs": "UNIFORM_BATCH",
}
OUR_SPARSE, TORCH_SPARSE = "HWPLUGIN_TRITON_SPARSE_MLA", "HWPLUGIN_TORCH_SPARSE_MLA"
# What vLLM picks for a bf16 cache.
STOCK_CHOICE = {
    80: "TRITON_MLA",
    86: "TRITON_MLA",
    89: "TRITON_MLA",
    90: "FLASH_ATTN_MLA",
    100: "FLASHINFER_MLA",
    120: "TRITON_MLA",
}
# One card where our kernels serve and one where vLLM's do. The nightly run has the others.
CORE_CARDS = (80, 90)


@pytest.fixture(scope="module", params=CORE_CARDS, ids="sm{}".format)
def card(request):
    return request.param


@pytest.fixture(scope="module")
def report(card, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stub")
    environment = child_environment(
        LD_LIBRARY_PATH=stub_driver.build(folder),
        STUB_CAPABILITY=str(card),
        CUDA_VISIBLE_DEVICES="",
    )
    command = [
        sys.executable,
        "-m",
        "tests.stub_driver.probe",
        tiny_model("deepseek_v3"),
        folder / "report",
    ]
    subprocess.run(command, env=environment, cwd=REPOSITORY, check=True)
    return json.loads((folder / "report").read_text())


def test_auto_replaces_triton_mla_and_nothing_else(card, report):
    assert report["vllm"]["backend"] == STOCK_CHOICE[card]
    replaced = STOCK_CHOICE[card] == "TRITON_MLA"
    assert report["auto"] == (OURS if replaced else report["vllm"])
    assert report["fp8"] == (OURS if replaced else report["vllm fp8"])
    assert "backend" in report["fp8"]
    assert ("requires SM89+" in report["vllm fp8"].get("error", "")) == (card < 89)


def test_settings_and_flags_overrule_auto(report):
    assert report["triton"] == OURS
    assert report["torch"]["backend"] == "HWPLUGIN_TORCH_MLA"
    assert report["flag"]["backend"] == "TRITON_MLA"


def test_a_layer_that_our_kernel_cannot_serve(report):
    assert not report["window"]["backend"].startswith("HWPLUGIN")
    assert (
        "sliding window not supported. Unset HWPLUGIN_MLA_BACKEND"
        in report["triton window"]["error"]
    )


def test_a_failed_check_leaves_vllms_choice(report):
    assert report["failed check"] == report["vllm"]


def test_the_mla_setting_reaches_the_compile_cache_key(report):
    keys = report["compile_keys"]
    assert len({keys["auto"], keys["vllm"], keys["triton"]}) == 3
    assert keys["failed check"] == keys["vllm"]
    assert keys["flag"] == keys["auto"]


def test_the_checkpoint_executor_keeps_vllms_worker_and_so_its_kernel(report):
    assert report["workers"]["checkpoint executor"] == "vllm.v1.worker.gpu_worker.Worker"
    assert report["checkpoint executor"] == report["vllm"]


def test_drafts_are_verified_as_a_decode_under_dcp(report):
    assert report["longest decode under dcp"] == 4


def test_which_dcp_merge_a_card_tries_first(card, report):
    assert report["dcp"] == {
        "default": "a2a",
        "direct": "a2a" if card == 120 else "vllm",
        "suspended": "ag_rs",
        "guards": card == 120,
    }


def vllm_lacks_sparse_mla(card, dcp, cache):
    return card < 90 or (dcp > 1 and (card == 120 or (card, cache) == (90, "fp8_e4m3")))


def test_auto_takes_our_sparse_mla_only_where_vllm_has_none(card, report):
    for layout in report["sparse"]["layouts"]:
        is_lacking = vllm_lacks_sparse_mla(card, layout["dcp"], layout["cache"])
        assert (layout["vllm"] is None) == is_lacking, layout
        assert layout["auto"] == (OUR_SPARSE if is_lacking else layout["vllm"])


def test_dcp_keeps_the_cache_format_that_the_card_has_without_it(card, report):
    default = {100: "fp8_e4m3", 120: "fp8_ds_mla"}.get(card, "auto")
    assert report["sparse"]["dcp caches"] == [default, "bfloat16"]


def test_the_sparse_layer_is_vllms_unless_its_backend_is_ours(report):
    stock = report["sparse"]["layouts"][0]["vllm"]
    assert report["sparse"]["layer"] == (
        ["DeepseekV32Attention", "DeepseekV32Indexer", stock]
        if stock
        else ["SparseAttention", "Indexer", OUR_SPARSE]
    )


def test_settings_and_flags_overrule_auto_for_sparse_mla(card, report):
    sparse = report["sparse"]
    assert sparse["triton"] == sparse["our flag"] == OUR_SPARSE
    assert sparse["torch"] == TORCH_SPARSE
    assert sparse["vllm's flag"] == ("FLASHMLA_SPARSE" if card in (90, 100) else None)
    assert sparse["other architecture"] == sparse["layouts"][0]["vllm"]


def test_a_failed_check_of_our_sparse_kernels_refuses_to_start(report):
    sparse = report["sparse"]
    refusal = sparse["failed check"]
    assert refusal.startswith("hwplugin's sparse MLA kernels failed their start-up check. Rank 0")
    assert "HWPLUGIN_MLA_BACKEND=torch" in refusal
    assert sparse["failed check with flag"] == refusal
    assert sparse["check"] == (sparse["layouts"][0]["vllm"] or refusal)


def test_our_classes_extend_vllms(report):
    assert report["is_cuda"]
    assert report["applied_patches"] == [
        "size-check",
        "roll-call",
        "one-token-steps",
        "padded-prompts",
        "elastic-communicator",
    ]
    assert report["elastic_accepts_communicator"]
    parents = {
        "platform.CudaPlatform": "platforms.cuda.NvmlCudaPlatform",
        "worker.CudaWorker": "gpu_worker.Worker",
        "model_runner.CudaModelRunner": "gpu.model_runner.GPUModelRunner",
        "communicator.CudaCommunicator": "cuda_communicator.CudaCommunicator",
    }
    for (name, parent), (ours, *bases) in zip(parents.items(), report["classes"], strict=True):
        assert ours == f"hwplugin.backends.cuda.{name}"
        assert any(base.startswith("vllm.") and base.endswith(parent) for base in bases)
