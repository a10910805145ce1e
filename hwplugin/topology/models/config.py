"""Finds a model's config files, and reads their values with a clear error for a wrong one."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

from hwplugin.errors import BadInputError
from hwplugin.topology.files import read_bytes, read_json
from hwplugin.topology.models import dialects, methods, mistaken, modelslim
from hwplugin.topology.serving.options import Options

CONFIG_FILE = "config.json"
MODELOPT_FILE = "hf_quant_config.json"
MODELSLIM_FILE = modelslim.DESCRIPTION_FILE
MODULES_FILE = "modules.json"  # of sentence-transformers
MISTRAL_FILE = "params.json"
SERVED_FILES = (CONFIG_FILE, MISTRAL_FILE)
QUANTISATION_KEYS = ("quantization_config", "compression_config")
# Early AWQ and GPTQ checkpoints keep their settings here, where only --quantization finds them.
SETTINGS_FILES = ("quantize_config.json", "quant_config.json")
_METHODS_WITH_FILES = MappingProxyType(
    {name.format(kind): kind for kind in ("awq", "gptq") for name in ("{}", "auto_{}", "{}_marlin")}
)
# Keys that we add to the config.
HAS_POOLING_MODULE = "hwplugin_has_pooling_module"
WITHOUT_MLA = "hwplugin_without_mla"
MISPLACED_OVERRIDE = "hwplugin_misplaced_override"
AT_LOAD = "hwplugin_quantised_at_load"
_FILED_SETTINGS = "hwplugin_filed_settings"
TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
MAX_SIZE = 2**31  # of any count or width
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_PAGE = re.compile(rf"(?:https?://)?(?:huggingface\.co|hf\.co)/({_HUB_ID.pattern})(?:/.*)?")
_GGUF_ID = re.compile(rf"{_HUB_ID.pattern}(?::\w+|/.*\.gguf)")  # with the quantisation to take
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
        mistaken.refuse_other_file(self.config_path)
        config = read_json(self.config_path, "a model's config.json")
        if self.config_path.name == MISTRAL_FILE:
            return dialects.from_mistral(config)
        for name in SETTINGS_FILES:
            path = self.config_path.with_name(name)
            if "quantization_config" not in config and path.is_file():
                config[_FILED_SETTINGS] = read_json(path, f"a quantised checkpoint's {name}")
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
        is_partial = isinstance(value, dict) and "hidden_size" not in value
        if key in TEXT_CONFIGS and is_partial and not is_nested:
            config[MISPLACED_OVERRIDE] = key
            continue
        config[key] = config[key] | value if is_nested and isinstance(value, dict) else value
    holders = (Section(config), Section(config).section(*TEXT_CONFIGS))
    is_plain = not any(key in one for one in holders for key in QUANTISATION_KEYS)
    if is_plain and (settings := _asked_quantisation(Section(config), options.quantization)):
        config["quantization_config"] = settings
    if options.disables_mla:
        config[WITHOUT_MLA] = True
    return config


def _asked_quantisation(config: Section, name: str) -> dict[str, object]:
    """Empty where vLLM would find no settings for that method."""
    if _FILED_SETTINGS in config and name in _METHODS_WITH_FILES:
        return {**config.section(_FILED_SETTINGS).values, "quant_method": _METHODS_WITH_FILES[name]}
    method = methods.METHODS.get(name)
    return {"quant_method": name, AT_LOAD: True} if method and method.quantises_floats else {}


def find_model(model: str, revision: str | None = None, quantization: str = "") -> ModelFiles:
    """`quantization` is the flag's value, which may need more of the hub's files."""
    path = Path(os.path.expanduser(model)).absolute()
    try:
        exists = bool(model) and path.exists()
        config_path = _config_in(path) if exists and path.is_dir() else path
    except OSError as error:
        raise BadInputError(f"Cannot read {model}: {error.strerror}.", _NAME_A_MODEL) from None
    if exists:
        return ModelFiles(str(config_path.parent), config_path)
    if page := _HUB_PAGE.fullmatch(model):
        raise BadInputError("The model is named by its web page.", f"Name its id, {page[1]}.")
    if "://" in model:
        raise BadInputError(
            "The planner reads no model from a URL or a bucket.",
            "Name a copy of its config.json before the `vllm serve` line.",
        )
    if _GGUF_ID.fullmatch(model):
        raise mistaken.gguf(model)
    if not _HUB_ID.fullmatch(model) or model.endswith(".json"):
        raise BadInputError(f"There is no file or folder {model!r}.", _NAME_A_MODEL)
    extras = SETTINGS_FILES if quantization in _METHODS_WITH_FILES else ()
    return ModelFiles(model, _download(model, revision, extras))


def _config_in(folder: Path) -> Path:
    for name in SERVED_FILES:
        if (folder / name).exists():
            return folder / name
    mistaken.refuse_other_folder(folder, SERVED_FILES)
    return folder / CONFIG_FILE


def _download(hub_id: str, revision: str | None, extras: Sequence[str]) -> Path:
    # Late, because it takes longer to import than a plan takes to make.
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    def fetch(name: str) -> Path:
        with disable_progress_bars():
            return Path(hf_hub_download(hub_id, name, revision=revision))

    def fetch_config() -> Path:
        try:
            return fetch(CONFIG_FILE)
        except errors.EntryNotFoundError:
            for name in (MISTRAL_FILE, mistaken.ADAPTER_FILE):
                with contextlib.suppress(errors.EntryNotFoundError):
                    return fetch(name)
            raise

    try:
        config_path = fetch_config()
    except Exception as error:  # its transport's errors share no base class
        if hub_id.upper().endswith("GGUF"):
            raise mistaken.gguf(hub_id) from None
        reason = str(error).strip().partition("\n")[0]
        raise BadInputError(
            f"{hub_id} is no folder here, and the hub did not give its {CONFIG_FILE}: {reason}",
            "Check the name, set HF_TOKEN for a gated model, or name a local copy.",
        ) from None
    if config_path.name == mistaken.ADAPTER_FILE:
        raise mistaken.adapter(config_path, hub_id)
    for name in (MODELOPT_FILE, MODELSLIM_FILE, MODULES_FILE, *extras):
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
