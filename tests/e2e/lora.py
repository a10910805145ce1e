"""A random LoRA adapter in PEFT's format, and the model with that adapter merged in."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

RANK, ALPHA = 8, 16
SPREAD = 0.08
MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def write(model, root, seed=0):
    """The folders of the adapter and of the merged model."""
    adapter, merged = root / "adapter", shutil.copytree(model, root / "merged")
    weights, factors = load_file(model / "model.safetensors"), {}
    generator = torch.Generator().manual_seed(seed)
    for name, weight in sorted(weights.items()):
        if (module := name.removesuffix(".weight")).endswith(MODULES):
            down = SPREAD * torch.randn(RANK, weight.shape[1], generator=generator)
            up = SPREAD * torch.randn(weight.shape[0], RANK, generator=generator)
            factors[f"base_model.model.{module}.lora_A.weight"] = down
            factors[f"base_model.model.{module}.lora_B.weight"] = up
            weights[name] = weight + ALPHA / RANK * up @ down
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    adapter.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": MODULES}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return adapter, merged
