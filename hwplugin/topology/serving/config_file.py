"""Reads the YAML file of `vllm serve --config` into the words that vLLM makes of it."""

import json
from pathlib import Path

import yaml

from hwplugin.errors import BadInputError
from hwplugin.topology.files import MAX_NESTING, read_bytes
from hwplugin.topology.serving.vllm_flags import SPELLINGS

SUFFIXES = (".yaml", ".yml")
MAX_CONFIG_MIB = 1
MAX_VALUES = 100_000  # with every alias written out
KIND = "a YAML file with a flag of `vllm serve` on each line, such as `max-model-len: 8192`"


def config_words(path: Path) -> list[str]:
    if path.suffix not in SUFFIXES:
        raise BadInputError(f"vLLM takes no --config named {path}.", "End its name in .yaml.")
    settings = _load(path)
    if not isinstance(settings, dict):
        raise BadInputError(f"{path} holds no flags with their values.", f"Name {KIND}.")
    _refuse_too_much(settings, path)
    try:
        return [word for key, value in settings.items() for word in _words(str(key), value)]
    except TypeError:
        raise BadInputError(
            f"{path} nests a date or another value that JSON cannot hold.", "Put it in quotes."
        ) from None


def _load(path: Path) -> object:
    try:
        return yaml.safe_load(read_bytes(path, KIND, MAX_CONFIG_MIB))
    except RecursionError:
        raise _too_much(path) from None
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's own message quotes the line, which could hold a secret.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise BadInputError(
            f"{path} is not valid YAML{place}.", "Save it as UTF-8, and indent it with spaces."
        ) from None


def _refuse_too_much(settings: object, path: Path) -> None:
    """Aliases let a small file stand for a huge or an endless one."""
    pending = [(settings, 0)]
    values = characters = 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if isinstance(value, list | tuple | set):
            pending += [(child, depth + 1) for child in value]
            values += len(value)
        elif isinstance(value, str | bytes):
            characters += len(value)
        if depth > MAX_NESTING or values > MAX_VALUES or characters > MAX_CONFIG_MIB << 20:
            raise _too_much(path)


def _too_much(path: Path) -> BadInputError:
    return BadInputError(
        f"{path} nests more than {MAX_NESTING} levels deep, or stands for more than "
        f"{MAX_VALUES:,} values or {MAX_CONFIG_MIB} MiB.",
        f"Name {KIND}.",
    )


def _words(key: str, value: object) -> list[str]:
    flag = f"--{key}"
    match value:
        case True:
            return [flag]
        case False:
            return [f"--no-{key}"] if f"--no-{key}" in SPELLINGS else []
        case list():
            return [flag, *map(str, value)] if value else []
        case dict():
            return [flag, json.dumps(value)]
    return [flag, str(value)]
