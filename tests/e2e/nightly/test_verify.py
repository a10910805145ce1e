"""The meta-device check on public models, on other cards, and where it cannot judge."""

import json
from itertools import groupby

import pytest

from hwplugin.diagnostics.meta_device.verify import Case, verify, verify_many
from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.topology.machines.devices import find_device
from hwplugin.topology.serving.layout import Layout
from tests.ut.diagnostics.test_verify import KV_BYTES_PER_LAYER, model_with_code
from tests.ut.topology.conftest import shared_planner  # noqa: F401

TEXT_ONLY = ("--language-model-only", "--max-model-len", "4096")
GLM_LAYERS, GLM_INDEXERS, INDEXER_BYTES = 78, 21, 132


@pytest.fixture
def models(shared_planner):  # noqa: F811
    return shared_planner / "models"


def test_each_models_widest_valid_and_first_invalid_layout_are_reproduced(models):
    def kind(row):
        return row["model"], row["valid"]

    rows = sorted(json.loads((models.parent / "constructed.json").read_text()), key=kind)
    sample = [list(group)[-1 if valid else 0] for (_, valid), group in groupby(rows, kind)]
    cases = [Case(models / r["model"], Layout(tp=r["tp"], ep=r["ep"]), TEXT_ONLY) for r in sample]
    assert {row["valid"] for row in sample} == {True, False}
    for row, result in zip(sample, verify_many(cases, find_device("h100-80gb")), strict=True):
        assert result.valid == row["valid"], (row, result)
        assert result.weights_gib == pytest.approx(row.get("weights_gib"), abs=1e-3), row
        if "kv_bytes_per_token" in row:
            assert result.kv_bytes_per_token == row["kv_bytes_per_token"], row


@pytest.mark.parametrize(
    ("device", "latent_bytes"), [("h200", 1152), ("b200", 576), ("rtx-pro-6000", 656)]
)
def test_the_card_decides_the_sparse_cache_and_the_indexer_counts(models, device, latent_bytes):
    result = verify(models / "zai-org--GLM-5.2-FP8", find_device(device), Layout(tp=8), TEXT_ONLY)
    assert result.kv_bytes_per_token == GLM_LAYERS * latent_bytes + GLM_INDEXERS * INDEXER_BYTES


def test_dcp_and_eplb_reach_vllm(models):
    layouts = [
        Layout(tp=8, dcp=2),
        Layout(tp=4, dcp=2),
        *(Layout(4, dp=2, ep=True, eplb=True, redundant_experts=spare) for spare in (0, 8, 3)),
    ]
    folder = models / "Qwen--Qwen3-235B-A22B"
    results = verify_many([Case(folder, layout) for layout in layouts], find_device("h200"))
    assert [result.valid for result in results] == [True, False, True, True, False]
    assert results[3].weights_gib > results[2].weights_gib
    assert str(folder) in results[4].error


def test_remote_code_runs_when_trusted(tmp_path):
    folder = model_with_code(tmp_path / "model")
    result = verify(folder, find_device("host"), Layout(), [], trust_remote_code=True)
    assert result.kv_bytes_per_token == 3 * KV_BYTES_PER_LAYER
    assert (folder / "ran").exists()


def test_hosts_limits_refuse_a_layout_on_host_and_give_no_verdict_for_ascend(tmp_path):
    folder, flags = model_with_code(tmp_path / "model"), ["--enable-sleep-mode"]
    assert "sleep mode" in verify(folder, find_device("host"), Layout(), flags).error
    with pytest.raises(UnsupportedError, match=r"cannot stand in.*sleep mode"):
        verify(folder, find_device("ascend-910b"), Layout(), flags)


def test_host_decodes_quantised_weights_and_so_gives_no_verdict_for_ascend(tmp_path):
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    folder = model_with_code(tmp_path / "model", quantization_config=fp8)
    with pytest.raises(UnsupportedError, match=r"cannot stand in.*as floats"):
        verify(folder, find_device("ascend-910b"), Layout(), [])


def test_an_error_that_is_not_vllms_refusal_is_no_verdict(tmp_path):
    folder = model_with_code(tmp_path / "model")
    (folder / "own.py").write_text("raise KeyError('broken')")
    with pytest.raises(UnsupportedError, match="broke down: KeyError"):
        verify(folder, find_device("host"), Layout(), [], trust_remote_code=True)


def test_an_unknown_argument_is_bad_input(tmp_path):
    with pytest.raises(BadInputError, match="--no-such-flag"):
        verify(
            model_with_code(tmp_path / "model"), find_device("host"), Layout(), ["--no-such-flag"]
        )
