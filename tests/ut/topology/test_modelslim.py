"""How the planner reads ModelSlim's description of a checkpoint."""

import json

import pytest

from hwplugin.errors import BadInputError
from hwplugin.topology.files import MAX_FILE_MIB
from hwplugin.topology.models.config import find_model
from hwplugin.topology.models.modelslim import DESCRIPTION_FILE, Description
from tests.ut.topology.configs import MOE, verdict

EXPERTS = [
    f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"
    for layer in range(MOE["num_hidden_layers"])
    for expert in range(MOE["num_experts"])
    for part in ("gate", "up", "down")
]
EXPERT_VALUES = len(EXPERTS) * MOE["hidden_size"] * MOE["moe_intermediate_size"]


def described(folder, entries):
    (folder / "config.json").write_text(json.dumps(MOE))
    (folder / DESCRIPTION_FILE).write_text(json.dumps(entries))
    return find_model(str(folder)).read()


@pytest.mark.parametrize(
    ("kind", "device", "bytes_saved"),
    [("W8A8_DYNAMIC", "ascend-910b", 1), ("W4A8_DYNAMIC", "ascend-910b", 1.5), ("W8A8", "host", 0)],
)
def test_weights_are_sized_as_the_backend_holds_them(tmp_path, kind, device, bytes_saved):
    quantised = verdict(described(tmp_path, dict.fromkeys(EXPERTS, kind)), device)
    assert quantised.is_valid
    saved = verdict(MOE, device).memory.weights - quantised.memory.weights
    assert saved == pytest.approx(bytes_saved * EXPERT_VALUES, rel=0.01)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"a.weight": "W8A8_MXFP8"}, "a.weight has the type W8A8_MXFP8"),
        ({"a.weight": ["W8A8"]}, "a.weight has the type ['W8A8']"),
        ({"a.weight": "W8A16", "group_size": 128}, "a.weight is W8A16 by group"),
        ({"a.weight_scale_second": "W4A8_DYNAMIC"}, "a.weight_scale_second scales a group"),
        ({"a.experts.3.up_proj.bias": "FLOAT"}, "a.experts.3.up_proj.bias is a bias"),
        ({"a.div.mul_scale": "FLOAT"}, "a.div.mul_scale transforms activations"),
        ({"metadata": {"quarot": {"heads_rotation": {}}}}, "online rotations"),
    ],
)
def test_what_is_not_served_is_refused_by_name(tmp_path, entries, cause):
    [problem] = verdict(described(tmp_path, entries), "ascend-910b").problems
    assert cause in problem.message


def test_settings_and_cache_scales_are_no_layers():
    description = Description.of(
        {
            "version": "1.0.0",
            "indexer_quant_type": "INT8_DYNAMIC",
            "a.indexer.quant_type": "INT8_DYNAMIC",
            "a.k_proj.kv_cache_scale": "C8",
            "a.fa_q.scale": "FAQuant",
            "a.input_layernorm.module.weight": "W8A8",
            "a.k_proj.weight": "W8A8_MIX",
        }
    )
    assert (description.objection(), description.quantised_layers()) == (
        "",
        {"a.k_proj": "W8A8_MIX"},
    )


def test_experts_of_several_types_count_as_floats():
    mixed = {"a.experts.0.up_proj.weight": "W8A8", "a.experts.1.up_proj.weight": "FLOAT"}
    assert Description.of(mixed).quantised_layers() == {}


def test_a_description_may_be_larger_than_other_files(tmp_path):
    config = described(tmp_path, {"a.weight": "W8A8", "padding": " " * (MAX_FILE_MIB << 20)})
    assert config["quantization_config"]["layers"] == {"a": "W8A8"}


def test_a_description_that_is_cut_short_is_named(tmp_path):
    described(tmp_path, {})
    (tmp_path / DESCRIPTION_FILE).write_text('{"a.weight": "W8')
    with pytest.raises(BadInputError, match=f"{DESCRIPTION_FILE} is not valid JSON"):
        find_model(str(tmp_path)).read()


def test_another_load_format_is_refused_and_dummy_weights_on_cuda_are_floats(tmp_path):
    config = described(tmp_path, dict.fromkeys(EXPERTS, "W8A8"))
    [problem] = verdict(config, "ascend-910b", "--load-format runai_streamer").problems
    assert "runai_streamer cannot read a ModelSlim checkpoint" in problem.message
    dummy = verdict(config, "h200", "--load-format dummy")
    assert dummy.memory.weights == verdict(MOE, "h200").memory.weights
