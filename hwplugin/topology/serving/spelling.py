"""Rewrites the words of a `vllm serve` command as vLLM does before it parses them."""

import contextlib
import json
import re
from collections.abc import Sequence

from hwplugin.errors import BadInputError

MAX_KEY_DEPTH = 32
_DOTTED = re.compile(r"(--?[A-Za-z][\w-]*)\.([^=]*)(?:=(.*))?", re.DOTALL)
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?)([kmgtKMGT]?)")
_STRING_OR_SIZE = re.compile(r'"(?:[^"\\]|\\.)*+"?|(?<![\w.])([\d.]++[kmgtKMGT])\b')
_LEVEL = re.compile(r"-O(?:=?(.+))?")

JsonObject = dict[str, object]


def respell(words: Sequence[str]) -> list[str]:
    """With dashes for a flag's underscores, and its dotted keys as one JSON object at the end."""
    plain: list[str] = []
    objects: dict[str, JsonObject] = {}
    remaining = iter(map(_dashed, words))
    for word in remaining:
        if not (dotted := _DOTTED.fullmatch(word)):
            plain.append(word)
            continue
        flag, path, text = dotted.groups()
        text = next(remaining, None) if text is None else text
        keys = path.removesuffix("+").split(".")
        if text is None or len(keys) > MAX_KEY_DEPTH:
            raise BadInputError(
                f"A dotted key of {flag} has no value, or more than {MAX_KEY_DEPTH} parts.",
                "Correct it, or leave it out.",
            )
        value = text.split(",") if path.endswith("+") else _json_or_text(text)
        _insert(objects.setdefault(flag, {}), keys, value)
    return plain + [word for flag, value in objects.items() for word in (flag, json.dumps(value))]


def size_of(text: str) -> int | None:
    """As vLLM reads it: 1k is 1000, and 1K is 1024. None where it is no size."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    number, suffix = match.groups()
    unit = (1024 if suffix.isupper() else 1000) ** ("kmgt".find(suffix.lower() or " ") + 1)
    return int(float(number) * unit) if suffix.islower() or number.isdecimal() else None


def with_plain_sizes(text: str) -> str:
    """In the JSON of one of its configs, vLLM takes a bare 80m for a number."""
    return _STRING_OR_SIZE.sub(lambda found: str(size_of(found[1] or "") or found[0]), text)


def _dashed(word: str) -> str:
    if level := _LEVEL.fullmatch(word):
        return "--optimization-level" + (f"={level[1]}" if level[1] else "")
    return re.sub(r"^--[^.=]*", lambda flag: flag[0].replace("_", "-"), word)


def _json_or_text(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    size = size_of(text)
    return text if size is None else size


def _insert(holder: JsonObject, keys: Sequence[str], value: object) -> None:
    for key in keys[:-1]:
        inner = holder.get(key)
        if not isinstance(inner, dict):
            inner = holder[key] = {}
        holder = inner
    earlier = holder.get(keys[-1])
    if isinstance(earlier, list) and isinstance(value, list):
        value = earlier + value
    elif isinstance(earlier, dict) and isinstance(value, dict):
        for key, inner in value.items():
            _insert(earlier, [key], inner)
        return
    holder[keys[-1]] = value
