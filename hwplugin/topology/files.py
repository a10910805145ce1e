"""Reads the files that users hand us: configs, device files, plans and pasted tool output."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hwplugin.errors import BadInputError

MAX_FILE_MIB = 16
MAX_NESTING = 32
STDIN = Path("/dev/stdin")

Record = TypeVar("Record", bound=BaseModel)


def read_bytes(path: Path, kind: str, most_mib: int = MAX_FILE_MIB) -> bytes:
    """`kind` says what the file should be, such as "a saved plan"."""
    limit = most_mib << 20
    try:
        # Opening /dev/stdin fails where it is a socket, as under ssh or a service manager.
        with (
            nullcontext(sys.stdin.buffer)
            if path == STDIN and sys.stdin
            else path.open("rb") as file
        ):
            content = file.read(limit + 1)
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}.", f"Name {kind}.") from None
    except ValueError:
        raise BadInputError(f"{str(path)!r} is no file's name.", f"Name {kind}.") from None
    if len(content) > limit:
        raise BadInputError(f"{path} is larger than {most_mib} MiB.", f"Name {kind}.")
    return content


def read_text(path: Path, kind: str, most_mib: int = MAX_FILE_MIB) -> str:
    return read_bytes(path, kind, most_mib).decode("utf-8-sig", errors="replace")


def read_json(path: Path, kind: str, most_mib: int = MAX_FILE_MIB) -> dict[str, Any]:
    """The file's object. A key whose value is null is left out, as if it had not been written."""
    remedy = f"Name {kind}, and check that it was copied whole."
    too_deep = BadInputError(f"{path} nests more than {MAX_NESTING} levels deep.", remedy)

    def without_nulls(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise BadInputError(f"{path} gives {key!r} two values.", "Keep one of them.")
            found[key] = value
        return {key: value for key, value in found.items() if value is not None}

    try:
        content = json.loads(read_bytes(path, kind, most_mib), object_pairs_hook=without_nulls)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInputError(f"{path} is not valid JSON: {error}.", remedy) from None
    if not isinstance(content, dict):
        raise BadInputError(f"{path} holds no JSON object.", remedy)
    if _nests_deeper(content, MAX_NESTING):
        raise too_deep
    return content


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children)


def validated(record: type[Record], content: dict[str, Any], source: object, kind: str) -> Record:
    """The errors name fields and never echo values, which could be secret."""
    try:
        return record.model_validate(content)
    except ValidationError as error:
        faults = "; ".join(
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ")
            for fault in error.errors()[:3]
        )
        raise BadInputError(f"{source} is not {kind} ({faults}).", "Correct it.") from None
