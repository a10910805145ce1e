"""Tiny checkpoints that Huawei's msmodelslim writes, in an environment of its own.

The environment and the checkpoints are kept in the user's cache folder between runs.
"""

import json
import os
import subprocess
import sys
import zlib
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from tests.e2e import tiny_models
from tests.environment import child_environment

VERSION = "26.1.0"
# Under transformers 5, the tool leaves experts unquantised without a word.
PACKAGES = (f"msmodelslim=={VERSION}", "transformers==4.57.*", "accelerate")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
HOME = CACHE / "hwplugin-tests" / f"msmodelslim-{VERSION}"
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
    work = HOME / f"{model_type}-{zlib.crc32(json.dumps([settings, steps]).encode()):x}"
    work.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / "lock"):
        if not (work / "done").exists():
            tools = _environment()
            writer = Path(__file__).with_name("write_source.py")
            _run(tools / "python", "-P", writer, work / "source", model_type, settings)
            _run(
                *(tools / "msmodelslim", "quant", "--device", "cpu"),
                *("--model_type", ADAPTERS[model_type], "--config_path", _recipe(work, steps)),
                *("--model_path", work / "source", "--save_path", work / "quantised"),
            )
            (work / "done").touch()
    return work / "quantised"


def _recipe(work, steps):
    calibration, recipe = work / "calibration.jsonl", work / "recipe.yaml"
    texts = (" ".join(f"w{index}" for index in range(3, 500, stride)) for stride in (5, 7))
    calibration.write_text("\n".join(json.dumps({"inputs_pretokenized": text}) for text in texts))
    spec = {"dataset": str(calibration), "process": steps, "save": [{"type": "ascendv1_saver"}]}
    recipe.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": spec}))
    return recipe


def _environment():
    tools = HOME / "environment" / "bin"
    if not (HOME / "installed").exists():
        uv = (sys.executable, "-m", "uv")
        _run(*uv, "venv", "--clear", "--python", sys.executable, tools.parent)
        torch = f"torch=={metadata.version('torch')}"  # which uv has in its cache
        _run(*uv, "pip", "install", "--compile-bytecode", "-p", tools / "python", torch, *PACKAGES)
        (HOME / "installed").touch()
    return tools


def _run(*command):
    result = subprocess.run(
        list(map(str, command)),
        env=child_environment(PYTHONPATH=""),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]
