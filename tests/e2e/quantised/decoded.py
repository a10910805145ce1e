"""transformers on a ModelSlim checkpoint's decoded weights. It shares no code with the loader."""

import json

import numpy
import torch
from safetensors.torch import load_file, save_file

from tests.e2e import parity

DESCRIPTION = "quant_model_description.json"


def stored_tensors(folder):
    files = folder.glob("quant_model_weights*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def decode(folder):
    """The weights and biases in float32."""
    stored, types = stored_tensors(folder), json.loads((folder / DESCRIPTION).read_text())
    floats = {name: tensor.float() for name, tensor in stored.items() if types[name] == "FLOAT"}
    for name, weight in stored.items():
        if name.endswith(".weight") and types[name] != "FLOAT":
            floats[name] = _decode(stored, name.removesuffix("weight"), weight, types[name])
    return floats


def _decode(stored, prefix, weight, kind):
    if kind == "W8A8":
        product = stored[f"{prefix}deq_scale"]
        if product.dtype == torch.int64:
            product = torch.from_numpy(product.numpy().astype(numpy.uint32).view(numpy.float32))
        return weight * (product / stored[f"{prefix}input_scale"])[:, None]
    if kind == "W4A8_DYNAMIC":
        unsigned = weight.long() % 256
        weight = torch.empty(2 * len(weight), weight.shape[1])
        weight[0::2], weight[1::2] = (unsigned + 8) % 16 - 8, (unsigned // 16 + 8) % 16 - 8
    return (weight - stored[f"{prefix}weight_offset"]) * stored[f"{prefix}weight_scale"]


def reference(folder, scratch, floats=None):
    """Give `floats` for a checkpoint that is not ModelSlim's."""
    floats = floats or decode(folder)
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (scratch / "config.json").write_text(json.dumps(config))
    save_file(floats, scratch / "model.safetensors", {"format": "pt"})
    model = parity.load_reference(scratch)
    for name, layer in model.named_modules():
        if (bias := floats.get(f"{name}.bias")) is not None and getattr(
            layer, "bias", None
        ) is None:
            layer.register_forward_hook(lambda _, inputs, output, bias=bias: output + bias)
    return model


@torch.no_grad()
def round_to_int8(model):
    """As Ascend holds an FP8 checkpoint: with a bfloat16 scale for each row, but for MLA's."""
    for name, weight in model.named_parameters():
        is_linear = "_proj" in name or "wq_b" in name
        if is_linear and "kv_b_proj" not in name and "weights_proj" not in name:
            scale = (weight.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
            weight.copy_((weight / scale).round() * scale)
