"""Sparse MLA models on the cards that vLLM leaves out. Nothing here executes a kernel."""

import json
import subprocess
import sys

import pytest

from hwplugin.diagnostics.meta_device.verify import Case, verify_many
from hwplugin.topology.machines.devices import find_device
from hwplugin.topology.serving.layout import Layout
from tests import stub_driver
from tests.environment import HAS_NVIDIA_GPU, REPOSITORY, child_environment
from tests.stub_driver import operators, sparse_models

pytestmark = [
    pytest.mark.host_only,
    pytest.mark.skipif(HAS_NVIDIA_GPU, reason="the stub would meet a real driver"),
]

PUBLISHED = REPOSITORY.parent / "shared" / "planner" / "models"
PUBLISHED_NAMES = ("zai-org--GLM-5.2-FP8", "nvidia--GLM-5.2-NVFP4", "deepseek-ai--DeepSeek-V3.2")
DEVICES = {80: "a100-80gb", 89: "l40s", 120: "rtx-pro-6000"}
DCP = {80: 1, 89: 1, 120: 4}
OUR_LAYER = "SparseAttention on HWPLUGIN_TRITON_SPARSE_MLA"
OUR_KERNELS = {"index_write_kernel", "index_scores_kernel", "sparse_attention_kernel"}
ENGINE = {
    "tensor_parallel_size": 8,
    "max_model_len": 32768,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 8192,
    "cudagraph_capture_sizes": [3, 48],
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
}
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HWPLUGIN_MLA_CHECK": "0",  # it compares values
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it needs the generator of a real card
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    # These need other ranks.
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


def dry_run(folder, card, model, **arguments):
    environment = child_environment(
        **SETTINGS,
        LD_LIBRARY_PATH=stub_driver.build(folder),
        STUB_CAPABILITY=str(card),
        **{"VLLM_USE_DEEP_GEMM": "0"} if card == 120 else {},  # there, fp8 weights may use it
        FLASHINFER_CUDA_ARCH_LIST=f"{card / 10}",
        FLASHINFER_WORKSPACE_BASE=str(folder),
        VLLM_CACHE_ROOT=str(folder),
    )
    arguments = {"model": sparse_models.write(model, folder), **ENGINE, **arguments}
    report = folder / "report.json"
    command = [sys.executable, "-m", "tests.stub_driver.dry_run", report, json.dumps(arguments)]
    result = subprocess.run(
        command, env=environment, cwd=REPOSITORY, capture_output=True, text=True
    )
    (folder / "log").write_text(result.stdout + result.stderr)
    return json.loads(report.read_text()) if report.exists() else {"error": result.stderr[-4000:]}


@pytest.mark.parametrize("model", sparse_models.CONFIGS)
@pytest.mark.parametrize("card", DEVICES, ids="sm{}".format)
def test_the_engine_starts_and_serves_on_a_meta_card(tmp_path, card, model):
    report = dry_run(tmp_path, card, model, decode_context_parallel_size=DCP[card])
    assert "error" not in report, report["error"]
    assert report["layers"] == [OUR_LAYER] * 4
    assert report["choice_buffers"] == 1, "the draft must read what its indexer writes"
    assert report["faults"] == []
    assert [name for name in report["operators"] if not operators.is_built(name, card)] == []
    assert set(report["shared_bytes"]) > OUR_KERNELS
    assert max(report["shared_bytes"].values()) <= report["shared_limit"]
    assert report["step_bytes"] <= report["profiled_bytes"]


def test_dcp_starts_with_a_replicated_draft_and_float16(tmp_path):
    """Such a draft needs a cache with its blocks outermost, and float16 our own packing."""
    drafts = ENGINE["speculative_config"] | {"draft_decode_context_parallel_size": 1}
    arguments = {"decode_context_parallel_size": 4, "speculative_config": drafts}
    report = dry_run(tmp_path, 120, "glm-fp8", dtype="float16", **arguments)
    assert "error" not in report, report["error"]
    assert (report["layers"], report["faults"]) == ([OUR_LAYER] * 4, [])


def test_an_operator_for_other_cards_would_be_noticed():
    assert not operators.is_built("_C::scaled_fp4_quant.out", 89)
    assert not operators.is_built("_C::marlin_gemm", 120)


def test_vllms_own_layer_fails_that_run(tmp_path):
    report = dry_run(tmp_path, 80, "glm-fp8", with_stock_layer=True)
    assert "fp8e4nv not supported" in report["error"]


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are not in this tree")
@pytest.mark.parametrize("card", DEVICES, ids="sm{}".format)
def test_the_published_models_are_built_only_with_our_backend(monkeypatch, card):
    cases = [Case(PUBLISHED / name, Layout(tp=8, dcp=DCP[card])) for name in PUBLISHED_NAMES]
    device = find_device(DEVICES[card])
    assert [result.error for result in verify_many(cases, device)] == [None] * len(cases)
    monkeypatch.setenv("HWPLUGIN_MLA_BACKEND", "vllm")
    for result in verify_many(cases, device):
        assert "No valid attention backend" in result.error
