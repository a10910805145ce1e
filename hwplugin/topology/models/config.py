"""Finds a model's config files, and reads their values with a clear error for a wrong one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hwplugin.errors import BadInputError
from hwplugin.topology.files import read_bytes, read_json
from hwplugin.topology.models import modelslim
from hwplugin.topology.serving.options import Options

CONFIG_FILE = "config.json"
MODELOPT_FILE = "hf_quant_config.json"
MODELSLIM_FILE = modelslim.DESCRIPTION_FILE
MODULES_FILE = "modules.json"  # of sentence-transformers
HAS_POOLING_MODULE = "hwplugin_has_pooling_module"  # a key that we add to the config
TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
MAX_SIZE = 2**31  # of any count or width
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NAME_A_MODEL = "Name a hub id such as Qwen/Qwen3-8B, a model folder or a config.json."

Value = TypeVar("Value")


@dataclass(frozen=True)
class Section:
    """One JSON object of a config. Where several keys are named, the first one present counts."""

    values: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, default: Value, *keys: str) -> Value:
        """The value must be of the default's type."""
        key = next((key for key in keys if key in self), None)
        if key is None:
            return default
        value = self.values[key]
        if isinstance(value, float) and value.is_integer() and type(default) is int:
            value = int(value)
        if type(value) is not type(default):
            raise wrong_value(key, value, f"of type {type(default).__name__}")
        if isinstance(value, int) and not -1 <= int(value) <= MAX_SIZE:
            raise wrong_value(key, value, f"a number from 0 to {MAX_SIZE}")
        return value

    def size(self, *keys: str, default: int | None = None) -> int:
        """A count or width, of which 0 means none. Without a default, it must be above 0."""
        value = self.get(0, *keys)
        if value > 0:
            return value
        if default is None:
            raise BadInputError(
                f"The model's config has no {' or '.join(keys)} above 0.",
                "Name the config.json of a decoder language model. If it is one, the planner "
                "cannot read its architecture.",
            )
        return default

    def items(self, kind: type[Value], *keys: str) -> list[Value]:
        values: list[Any] = self.get([], *keys)
        if not all(isinstance(value, kind) for value in values):
            raise wrong_value(keys[0], values, f"a list of {kind.__name__}")
        return values

    def section(self, *keys: str) -> "Section":
        return Section(self.get({}, *keys))


def wrong_value(key: str, value: object, expected: str) -> BadInputError:
    return BadInputError(
        f"The model's config gives {key} as {value!r:.60}, which is not {expected}.",
        "Correct it, or fetch the file again.",
    )


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as `vllm serve` takes it
    config_path: Path

    def read(self) -> dict[str, Any]:
        """The config, with what only the files beside it declare."""
        config = read_json(self.config_path, "a model's config.json")
        modelopt = self.config_path.with_name(MODELOPT_FILE)
        if "quantization_config" not in config and modelopt.is_file():
            config["quantization_config"] = read_json(modelopt, f"a ModelOpt {MODELOPT_FILE}")
        if (path := self.config_path.with_name(MODELSLIM_FILE)).is_file():
            description = modelslim.Description.read(path)
            config["quantization_config"] = {
                "quant_method": modelslim.METHOD,
                "layers": description.quantised_layers(),
                "objection": description.objection(),
            }
        modules = self.config_path.with_name(MODULES_FILE)
        if modules.is_file():
            content = read_bytes(modules, f"a sentence-transformers {MODULES_FILE}")
            config[HAS_POOLING_MODULE] = b'.Pooling"' in content
        return config


def with_options(config: dict[str, Any], options: Options) -> dict[str, Any]:
    """The config as vLLM sees it. An override merges into a nested config, or else replaces."""
    config = dict(config)
    for key, value in options.hf_overrides.items():
        is_nested = key in (*TEXT_CONFIGS, "vision_config") and isinstance(config.get(key), dict)
        config[key] = config[key] | value if is_nested and isinstance(value, dict) else value
    holders = (Section(config), Section(config).section(*TEXT_CONFIGS))
    if options.quantization and not any("quantization_config" in one for one in holders):
        config["quantization_config"] = {"quant_method": options.quantization}
    return config


def find_model(model: str, revision: str | None = None) -> ModelFiles:
    path = Path(model).absolute()
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise BadInputError(f"Cannot read {model}: {error.strerror}.", _NAME_A_MODEL) from None
    if model and exists:
        config_path = path / CONFIG_FILE if is_folder else path
        return ModelFiles(str(config_path.parent), config_path)
    if not _HUB_ID.fullmatch(model) or model.endswith(".json"):
        raise BadInputError(f"There is no file or folder {model!r}.", _NAME_A_MODEL)
    return ModelFiles(model, _download(model, revision))


def _download(hub_id: str, revision: str | None) -> Path:
    # Late, because it takes longer to import than a plan takes to make.
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    def fetch(name: str) -> Path:
        with disable_progress_bars():
            return Path(hf_hub_download(hub_id, name, revision=revision))

    try:
        config_path = fetch(CONFIG_FILE)
    except Exception as error:  # its transport's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise BadInputError(
            f"{hub_id} is no folder here, and the hub did not give its {CONFIG_FILE}: {reason}",
            "Check the name, set HF_TOKEN for a gated model, or name a local copy.",
        ) from None
    for name in (MODELOPT_FILE, MODELSLIM_FILE, MODULES_FILE):
        try:
            fetch(name)
        except errors.EntryNotFoundError:
            continue  # most models have none of them
        except Exception as error:
            raise BadInputError(
                f"The hub did not say whether {hub_id} has a {name}: {type(error).__name__}.",
                "Try again, or name a local copy.",
            ) from None
    return config_path
