"""What the converting loader makes of FP8, GPTQ and AWQ tensors, and how it names a wrong one."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from hwplugin.errors import HwpluginError
from hwplugin.portable.quantised.converted_files import Checkpoint
from hwplugin.portable.quantised.converted_loader import translate
from hwplugin.portable.quantised.integers import Form, Holding, IntegerMatrix
from hwplugin.portable.quantised.translation import Translation
from hwplugin.topology.models.config import Section
from tests.e2e.quantised import published

CPU = torch.device("cpu")
LAYER = "layers.0.o_proj"
# Neither size is a whole number of FP8 blocks.
WEIGHT = torch.randn(136, 192, generator=torch.Generator().manual_seed(0))
FORMATS = published.FORMATS | {
    "uneven gptq": (
        partial(published.gptq, group=64, is_symmetric=False),
        published.FORMATS["gptq"][1] | {"sym": False},
    )
}


def load(folder, name, holding=None, **changes):
    """The layer's parameters, and the floats that the checkpoint stands for."""
    quantise, settings = FORMATS[name]
    parts, floats = quantise(WEIGHT)
    parts = {f"{LAYER}.{leaf}": x for leaf, x in (parts | changes).items() if x is not None}
    for key, tensor in parts.items():
        save_file({key: tensor.contiguous()}, folder / key)
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.Linear(1, 1)])})
    model.holdings = {LAYER: holding} if holding else {}
    checkpoint = Checkpoint(Section(settings), [str(folder / key) for key in parts], CPU)
    checkpoint.holdings()
    loaded = translate(parts.items(), checkpoint, model)
    return {key.removeprefix(f"{LAYER}."): tensor for key, tensor in loaded}, floats


@pytest.mark.parametrize("name", FORMATS)
def test_a_layer_of_floats_gets_the_decoded_weight_alone(tmp_path, name):
    loaded, floats = load(tmp_path, name)
    torch.testing.assert_close(loaded, {"weight": floats}, atol=0, rtol=0)


def test_groups_are_made_finer_without_loss(tmp_path):
    loaded, floats = load(tmp_path, "uneven gptq", Holding(Form.W4A16, 32, has_offsets=True))
    assert loaded["weight_scale"].shape == (136, 6)
    [(_, decoded)] = IntegerMatrix(*loaded.values(), is_packed=True).parameters(None)
    assert torch.equal(decoded, floats)


def test_fp8_becomes_int8_within_half_a_step_of_a_scale_that_16_bits_hold(tmp_path):
    loaded, floats = load(tmp_path, "fp8", Holding(Form.W8A16))
    values, scale = loaded.values()
    assert values.dtype == torch.int8
    assert values.abs().amax(1).min() >= 126
    assert torch.equal(scale.bfloat16().float(), scale)
    assert ((values * scale - floats).abs() <= 0.501 * scale).all()


def test_experts_stay_integers_where_one_projection_is_a_single_group_wide(tmp_path):
    weights = {"up_proj": WEIGHT[:32], "down_proj": WEIGHT[:, :32]}
    parts = {
        f"mlp.experts.0.{name}.{leaf}": x.contiguous()
        for name, weight in weights.items()
        for leaf, x in published.awq(weight)[0].items()
    }
    save_file(parts, tmp_path / "weights")
    checkpoint = Checkpoint(Section(FORMATS["awq"][1]), [str(tmp_path / "weights")], CPU)
    assert checkpoint.holdings() == {"mlp.experts": Holding(Form.W4A16, 32, has_offsets=True)}


def test_qwens_draft_is_not_taken_for_the_models_first_layer():
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.Linear(1, 1)])})
    matrix = partial(IntegerMatrix.rounding, torch.ones(1, 8))

    def read():
        modules = (f"model.{LAYER}", f"mtp.{LAYER}")
        return [name for one in modules for name, _ in Translation(model).of(one, matrix)]

    assert read() == [f"model.{LAYER}.weight"]
    model.layers[0].prefix = f"mtp.{LAYER}"
    assert read() == [f"mtp.{LAYER}.weight"]


@pytest.mark.parametrize(
    ("expert_map", "expected"),
    [
        ([-1, -1, 0, 1], [2, 3]),
        ([0, 1, 2, -1, -1, -1], [0, 1, 2]),
        ([-1, -1, -1, 0, 1, 2], [0, 1, 3]),
    ],
    ids=["no copies", "first rank", "the rank with the copies"],
)
def test_a_rank_reads_its_own_experts_and_those_that_it_holds_a_copy_of(expert_map, expected):
    layer = torch.nn.Module()
    layer.holdings = {"mlp.experts": Holding(Form.W8A16)}
    layer.expert_map = torch.tensor(expert_map)
    layer.moe_config = SimpleNamespace(num_logical_experts=4)
    translation = Translation(layer)
    matrix = partial(IntegerMatrix.rounding, torch.ones(1, 8))
    read = [n for n in range(4) if list(translation.of(f"mlp.experts.{n}.up_proj", matrix))]
    assert read == expected


def test_a_row_of_zeros_stays_zero():
    assert not IntegerMatrix.rounding(torch.zeros(1, 8)).values.any()


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("fp8", {"weight_scale_inv": None}, "weight_scale_inv is in none of the files"),
        ("fp8", {"weight_scale_inv": torch.ones(1, 2)}, r"weight_scale_inv has the shape \(1, 2\)"),
        ("fp8", {"weight_scale_inv": torch.ones(2, 2).byte()}, "weight_scale_inv is torch.uint8"),
        ("fp8", {"weight": None}, "weight_scale_inv belongs to no quantised weight"),
        ("fp8", {"weight": WEIGHT.to(torch.float8_e5m2)}, "weight is torch.float8_e5m2"),
        ("fp8", {"weight": WEIGHT[None].to(torch.float8_e4m3fn)}, "weight has the shape"),
        ("fp8", {"smooth": torch.ones(1)}, "smooth is no part of"),
        ("gptq", {"qzeros": None}, "qzeros is in none of the files"),
        ("gptq", {"qzeros": torch.zeros(6, 17).int()}, "qzeros is not symmetric"),
        ("gptq", {"g_idx": torch.arange(192).int() % 6}, "g_idx reorders"),
        ("awq", {"scales": torch.ones(5, 136)}, "scales has 5 groups for 192 inputs"),
        ("awq", {"qweight": torch.ones(192, 17)}, "qweight is torch.float32"),
    ],
)
def test_a_wrong_tensor_stops_the_load_by_name(tmp_path, name, changes, complaint):
    with pytest.raises(HwpluginError, match=f"{LAYER}.{complaint}"):
        load(tmp_path, name, **changes)
