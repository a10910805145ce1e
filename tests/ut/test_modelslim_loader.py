"""What the ModelSlim loader makes of each tensor, and how it names a wrong one."""

import pytest
import torch
from safetensors.torch import save_file

from hwplugin.errors import HwpluginError
from hwplugin.portable.quantised.integers import Form, Holding, IntegerMatrix
from hwplugin.portable.quantised.modelslim_config import ModelSlimConfig
from hwplugin.portable.quantised.modelslim_files import Checkpoint
from hwplugin.portable.quantised.modelslim_loader import translate
from hwplugin.topology.models.modelslim import Description
from tests.e2e.quantised.written import INPUT_SCALE, parts_of

LAYER = "layers.0.o_proj"
WEIGHT = torch.linspace(-1, 2, 4 * 16).view(4, 16)


def load(folder, kind, form=None, layer=LAYER, **changes):
    """Each tensor lies in a file of its own. A change to None leaves a described one out."""
    parts = {f"{layer}.{leaf}": x for leaf, x in (parts_of(WEIGHT, kind) | changes).items()}
    description = Description.of(dict.fromkeys(parts, kind))
    present = {name: tensor for name, tensor in parts.items() if tensor is not None}
    for name, tensor in present.items():
        save_file({name: tensor}, folder / name)
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.Linear(1, 1)])})
    model.holdings = {LAYER: Holding(form)} if form else {}
    checkpoint = Checkpoint(description, [str(folder / name) for name in present])
    loaded = translate(reversed(present.items()), checkpoint, model)
    return {name.removeprefix(f"{layer}."): tensor for name, tensor in loaded}


@pytest.mark.parametrize("kind", ["W8A8", "W8A8_DYNAMIC", "W8A16"])
def test_a_layer_of_floats_gets_the_decoded_weight_alone(tmp_path, kind):
    [(name, weight)] = load(tmp_path, kind).items()
    assert name == "weight"
    torch.testing.assert_close(weight, WEIGHT, atol=0.01, rtol=0)


def test_static_scales_saved_as_integers_are_reinterpreted(tmp_path):
    product = parts_of(WEIGHT, "W8A8")["deq_scale"]
    found = load(tmp_path, "W8A8", Form.W8A8, deq_scale=product.view(torch.int32).long())
    assert found.keys() == {"weight", "weight_scale"}
    torch.testing.assert_close(found["weight_scale"].flatten(), product / INPUT_SCALE)


def test_the_low_nibble_is_the_even_row_and_both_are_signed():
    packed = torch.tensor([[0x7F, 0x81]], dtype=torch.uint8).view(torch.int8)
    matrix = IntegerMatrix(packed, torch.ones(2, 1), torch.zeros(2, 1), is_packed=True)
    assert matrix.unpacked().tolist() == [[-1, 1], [7, -8]]


def test_another_stages_weights_are_not_decoded(tmp_path):
    assert load(tmp_path, "W8A8", layer="layers.1.o_proj") == {}


@pytest.mark.parametrize(
    ("kind", "changes", "complaint"),
    [
        ("W8A8", {"weight": None}, "weight is in none of the files"),
        ("W8A8", {"input_scale": None}, "input_scale is in none of the files"),
        ("W8A8", {"weight": WEIGHT}, "weight is torch.float32"),
        ("W8A8", {"quant_bias": torch.zeros(4).int()}, "bias is missing"),
        (
            "W8A8_DYNAMIC",
            {"weight_scale": torch.ones(4, 2)},
            r"weight_scale has the shape \(4, 2\)",
        ),
        ("W8A8_DYNAMIC", {"weight_offset": torch.ones(4, 1)}, "weight_offset is not zero"),
        ("W8A8_DYNAMIC", {"clip_ratio": torch.ones(1)}, "clip_ratio is no part of"),
        ("W4A8_DYNAMIC", {}, r"weight_scale has the shape \(4, 1\), where 8"),
        ("FLOAT", {}, "weight is torch.int8, but"),
    ],
)
def test_a_wrong_tensor_stops_the_load_by_name(tmp_path, kind, changes, complaint):
    with pytest.raises(HwpluginError, match=f"{LAYER}.{complaint}"):
        load(tmp_path, kind, **changes)


def test_a_fused_and_renamed_layer_is_traced_to_its_stored_parts():
    from vllm.model_executor.models.utils import WeightsMapper

    stored = [f"model.language_model.mlp.{part}_proj" for part in ("gate", "up")]
    config = ModelSlimConfig.from_config({f"{name}.weight": "W8A8" for name in stored})
    renames = {"model.language_model.": "language_model.model."}
    config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix=renames))
    assert config.stored_names("language_model.model.mlp.gate_up_proj") == stored


def test_a_rotation_that_is_announced_must_be_there():
    with pytest.raises(HwpluginError, match=r"rot\.weight is in none of the files"):
        Checkpoint(Description.of({"is_rot_used": True}), [])
