"""Turns a tiny model into a compressed-tensors W8A8 checkpoint."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

_INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*indexer.*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {**_INT8, "strategy": "channel", "dynamic": False},
            "input_activations": {**_INT8, "strategy": "token", "dynamic": True},
        }
    },
}


def quantise(model):
    """The checkpoint, and a float one with the same rounded weights for transformers."""
    quantised, rounded = (model.with_name(f"{model.name}-{kind}") for kind in ("w8a8", "rounded"))
    if quantised.exists():
        return quantised, rounded
    floats = load_file(model / "model.safetensors")
    integers = dict(floats)
    for name, weight in floats.items():
        if "_proj" in name and name.endswith(".weight") and "indexer" not in name:
            scale = weight.abs().amax(1, keepdim=True) / 127
            integers[name] = (weight / scale).round().to(torch.int8)
            integers[f"{name}_scale"] = scale
            floats[name] = integers[name] * scale
    for folder, tensors in ((quantised, integers), (rounded, floats)):
        shutil.copytree(model, folder)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((model / "config.json").read_text())
    (quantised / "config.json").write_text(json.dumps({**config, "quantization_config": CONFIG}))
    return quantised, rounded
