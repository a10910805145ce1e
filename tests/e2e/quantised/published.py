"""Tiny checkpoints in the forms that DeepSeek, GPTQ and AWQ publish. vLLM's helpers pack them."""

import json

import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.quantization.utils import quant_utils

from tests.ut.topology import configs

BLOCK = 128
FP8_PEAK = 448


def block_fp8(weight, most_spread=3):
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.view(len(padded) // BLOCK, BLOCK, -1, BLOCK)
    # Powers of two apart, so that a scale in the wrong place shows.
    spread = torch.randint(most_spread, (len(blocks), 1, blocks.shape[2], 1)).exp2()
    scale = blocks.abs().amax((1, 3), keepdim=True) / FP8_PEAK * spread
    values = (blocks / scale).to(torch.float8_e4m3fn)
    stored, floats = (
        x.view_as(padded)[:rows, :columns].contiguous() for x in (values, values.float() * scale)
    )
    return {"weight": stored, "weight_scale_inv": scale[:, 0, :, 0].contiguous()}, floats


def _nibbles(weight, group, is_symmetric):
    """Values [inputs, outputs], zeros and scales [groups, outputs], and what they stand for."""
    groups = weight.T.unflatten(0, (-1, group))
    scale = (groups.abs().amax(1, keepdim=True) / 5).half()
    zeros = torch.randint(*((8, 9) if is_symmetric else (5, 11)), scale.shape)
    values = (groups / scale).round() + zeros
    floats = ((values - zeros) * scale).flatten(0, 1).T.contiguous()
    return values.flatten(0, 1).int(), zeros[:, 0].int(), scale[:, 0].contiguous(), floats


def gptq(weight, group=32, is_symmetric=True):
    values, zeros, scale, floats = _nibbles(weight, group, is_symmetric)
    parts = {
        "qweight": quant_utils.pack_rows(values, 4, *values.shape),
        "qzeros": quant_utils.pack_cols(zeros - 1, 4, *zeros.shape),
        "scales": scale,
        "g_idx": torch.arange(len(values), dtype=torch.int32) // group,
    }
    return parts, floats


def awq(weight, group=32):
    values, zeros, scale, floats = _nibbles(weight, group, is_symmetric=False)
    qweight, qzeros = (quant_utils.awq_pack(x, 4, *x.shape) for x in (values, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scale}, floats


FORMATS = {
    "fp8": (block_fp8, configs.BLOCK_FP8),
    "gptq": (gptq, configs.GPTQ | {"group_size": 32}),
    "awq": (awq, configs.AWQ | {"group_size": 32}),
}
_LINEAR = ("_proj", "_proj_with_mqa", "wq_b", ".wk", ".w1", ".w2", ".w3", "_qkv", "_z")


def write(model, folder, name):
    """Returns the decoded weights."""
    quantise, settings = FORMATS[name]
    torch.manual_seed(0)
    floats, stored = load_file(model / "model.safetensors"), {}
    for key, tensor in sorted(floats.items()):
        module = key.removesuffix(".weight")
        if module.endswith(_LINEAR) and not module.endswith(("eh_proj", "weights_proj")):
            parts, floats[key] = quantise(tensor)
            stored |= {f"{module}.{leaf}": x.contiguous() for leaf, x in parts.items()}
        else:
            stored[key] = tensor
    folder.mkdir()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(configs.quantised(config, settings)))
    return floats
