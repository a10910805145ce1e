"""Our own writing of ModelSlim's format, for the MLA models that the tool cannot take when tiny."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.e2e.quantised.decoded import DESCRIPTION

WEIGHTS = "quant_model_weights.safetensors"
INPUT_SCALE, INPUT_OFFSET = 0.03, 5.0


def as_huawei_does(module):
    """Static attention and dynamic MLPs, as in the tool's recipes for DeepSeek and GLM."""
    if module.endswith(("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "wq_b")):
        return "W8A8"
    return "W8A8_DYNAMIC" if module.endswith(("gate_proj", "up_proj", "down_proj")) else "FLOAT"


def parts_of(weight, kind):
    if kind == "W8A16":  # with offsets, which the tool's own recipes leave at zero
        low, high = weight.aminmax(dim=1, keepdim=True)
        scale = (high - low) / 200
        offset = (-120 - low / scale).round()
    else:
        scale = weight.abs().amax(1, keepdim=True) / 127
        offset = torch.zeros_like(scale)
    values = (weight / scale + offset).round().to(torch.int8)
    if kind != "W8A8":
        return {"weight": values, "weight_scale": scale, "weight_offset": offset}
    return {
        "weight": values,
        "input_scale": torch.tensor([INPUT_SCALE]),
        "input_offset": torch.tensor([INPUT_OFFSET]),
        "deq_scale": scale.flatten() * INPUT_SCALE,
        "quant_bias": (-INPUT_OFFSET * values.sum(1)).int(),
    }


def write(model, folder, kind_of=as_huawei_does):
    stored, types = {}, {}
    for name, tensor in load_file(model / "model.safetensors").items():
        module, _, part = name.rpartition(".")
        kind = kind_of(module) if part == "weight" else "FLOAT"
        parts = {part: tensor} if kind == "FLOAT" else parts_of(tensor, kind)
        stored |= {f"{module}.{leaf}": value for leaf, value in parts.items()}
        types |= {f"{module}.{leaf}": kind for leaf in parts}
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    save_file(stored, folder / WEIGHTS)
    (folder / DESCRIPTION).write_text(json.dumps(types | {"version": "1.0.0", "group_size": 0}))
    return folder
