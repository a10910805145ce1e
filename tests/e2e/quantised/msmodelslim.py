"""Checkpoints that Huawei's msmodelslim writes."""

import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.e2e import tiny_models
from tests.e2e.quantised.tools import Tool, run

# Under transformers 5, the tool leaves experts unquantised without a word.
TOOL = Tool("msmodelslim", "26.1.0", ("transformers==4.57.*", "accelerate"))
ADAPTERS = {"qwen3": "Qwen3-32B", "qwen3_moe": "Qwen3-30B"}

_WEIGHTS = {"dtype": "int8", "method": "minmax", "scope": "per_channel", "symmetric": True}
_BY_TOKEN = _WEIGHTS | {"scope": "per_token"}
_FIXED = _WEIGHTS | {"scope": "per_tensor", "symmetric": False}
_TYPES = {
    "W8A8": {"weight": _WEIGHTS, "act": _FIXED},
    "W8A8_DYNAMIC": {"weight": _WEIGHTS, "act": _BY_TOKEN},
    "W8A8_MIX": {"weight": _WEIGHTS, "act": _FIXED | {"scope": "pd_mix"}},
    "W8A16": {"weight": _WEIGHTS},
    "W4A8_DYNAMIC": {"weight": _WEIGHTS | {"dtype": "int4", "method": "ssz"}, "act": _BY_TOKEN},
}
QUAROT = {"type": "quarot", "export_extra_info": True}
INT8_CACHE = {"type": "dynamic_cache", "qconfig": _WEIGHTS, "include": ["*"]}
# It shifts each norm's output by a bias, and the layers that follow shift it back by theirs.
SHIFTED_NORMS = {
    "type": "iter_smooth",
    "symmetric": False,
    "enable_subgraph_type": ["norm-linear"],
    "include": ["*"],
}


def linear(kind, *include):
    return {"type": "linear_quant", "qconfig": _TYPES[kind], "include": list(include)}


def quantise(model_type, steps, **changes):
    """The folder of the checkpoint that these steps of a recipe give."""
    settings = json.dumps(tiny_models.settings_of(model_type) | {"dtype": "bfloat16"} | changes)

    def write(work, programs):
        writer = Path(__file__).with_name("write_source.py")
        run(programs / "python", "-P", writer, work / "source", model_type, settings)
        _run_tool(work, programs, ADAPTERS[model_type], steps)

    return TOOL.checkpoint(model_type, json.dumps([settings, steps]), write)


def quantise_llama(hub_id, steps):
    def write(work, programs):
        source = snapshot_download(hub_id, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        shutil.copytree(source, work / "source", dirs_exist_ok=True)  # the tool follows no link
        _run_tool(work, programs, "default", steps)

    return TOOL.checkpoint(Path(hub_id).name, json.dumps(steps), write)


def _run_tool(work, programs, adapter, steps):
    run(
        *(programs / "msmodelslim", "quant", "--device", "cpu"),
        *("--model_type", adapter, "--config_path", _recipe(work, steps)),
        *("--model_path", work / "source", "--save_path", work / "quantised"),
    )


def _recipe(work, steps):
    calibration, recipe = work / "calibration.jsonl", work / "recipe.yaml"
    texts = (" ".join(f"w{index}" for index in range(3, 500, stride)) for stride in (5, 7))
    calibration.write_text("\n".join(json.dumps({"inputs_pretokenized": text}) for text in texts))
    spec = {"dataset": str(calibration), "process": steps, "save": [{"type": "ascendv1_saver"}]}
    recipe.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": spec}))
    return recipe
