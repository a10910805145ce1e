"""Checkpoints that llmcompressor writes, and their weights as compressed-tensors decodes them."""

import json
from functools import partial
from pathlib import Path

import torch
from compressed_tensors.compressors import unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file

from tests.e2e import tiny_models
from tests.e2e.quantised.tools import Tool, run

TOOL = Tool("llmcompressor", "0.15.0")
HERE = Path(__file__).parent
LEFT_ALONE = ["lm_head", "re:.*mlp.gate$"]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}


def quantise(model, modifier, **changes):
    """`model` is a hub id, or a name in `tiny_models`."""
    is_tiny = "/" not in model
    settings = tiny_models.settings_of(model) | {"dtype": "bfloat16"} | changes if is_tiny else {}
    modifier = json.dumps({"ignore": LEFT_ALONE} | modifier)

    def write(work, programs):
        python, source = (programs / "python", "-P"), work / "source" if is_tiny else model
        if is_tiny:
            run(*python, HERE / "write_source.py", source, model, json.dumps(settings))
        run(*python, HERE / "run_llmcompressor.py", source, work / "quantised", modifier)

    return TOOL.checkpoint(Path(model).name, json.dumps([settings, modifier]), write)


def int4(group, targets="Linear", symmetric=True):
    weights = {"num_bits": 4, "strategy": "group", "group_size": group, "symmetric": symmetric}
    return {"config_groups": {"group_0": {"targets": [targets], "weights": weights}}}


RECIPES = {
    # As Kimi-K2.5 is published.
    "int4 experts": partial(quantise, "qwen3_moe", int4(32, "re:.*experts.*_proj$"), **WIDE),
    "int4 with zeros": partial(quantise, "qwen3_moe", int4(128, symmetric=False), **WIDE),
    "block fp8": partial(
        quantise, "qwen3_moe", {"targets": "Linear", "scheme": "FP8_BLOCK"}, **WIDE
    ),
    "w8a8": partial(quantise, "qwen3", {"targets": "Linear", "scheme": "W8A8"}),
}


def decode(folder):
    stored = load_file(folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    [group] = settings["config_groups"].values()
    floats = {name: x.float() for name, x in stored.items() if name.endswith((".weight", ".bias"))}
    for name, scale in stored.items():
        if (module := name.removesuffix(".weight_scale")) == name:
            continue
        values, zeros = stored.get(f"{module}.weight"), stored.get(f"{module}.weight_zero_point")
        if values is None:
            shape = torch.Size(stored[f"{module}.weight_shape"].tolist())
            values = unpack_from_int32(stored[f"{module}.weight_packed"], 4, shape)
            if zeros is not None:
                zeros = unpack_from_int32(zeros, 4, scale.shape, packed_dim=0)
        arguments = QuantizationArgs(**group["weights"])
        floats[f"{module}.weight"] = dequantize(values, scale.float(), zeros, arguments)
    return floats
