"""Says what a file or a folder is, where someone has named it as a model and it is none."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from hwplugin.errors import BadInputError
from hwplugin.topology.files import read_json

ADAPTER_FILE = "adapter_config.json"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_START_BYTES = 64


def gguf(name: object) -> BadInputError:
    return BadInputError(
        f"{name} is in the GGUF format, which vLLM serves only with another plugin and the "
        "planner cannot read.",
        "Name the model that it was made from, with --weights int4 for a rough size.",
    )


def adapter(path: Path, name: object) -> BadInputError:
    base = read_json(path, f"a LoRA adapter's {ADAPTER_FILE}").get("base_model_name_or_path")
    named = f", {base:.200}," if isinstance(base, str) else ""
    return BadInputError(
        f"{name} is a LoRA adapter, which holds no model of its own.",
        f"Name its base model{named} with --enable-lora.",
    )


def refuse_other_file(path: Path) -> None:
    start = b""
    # A pipe would lose the bytes, and the reader of the config reports a file that cannot be read.
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(_START_BYTES).lstrip()
    if start.startswith(b"GGUF") or path.suffix.lower() == ".gguf":
        raise gguf(path)
    if path.name == ADAPTER_FILE:
        raise adapter(path, path.parent)
    if path.suffix in _WEIGHT_SUFFIXES:
        raise BadInputError(f"{path} holds weights, not shapes.", "Name the model's folder.")
    if start.startswith(b"version https://git-lfs"):
        raise BadInputError(f"{path} is a Git LFS pointer, not the file.", "Run `git lfs pull`.")
    if start.lower().startswith((b"<!doctype html", b"<html")):
        raise BadInputError(f"{path} is a web page.", "Download the raw file, or name the hub id.")


def refuse_other_folder(folder: Path, config_names: Collection[str]) -> None:
    """For a folder that has none of the configs."""
    if (folder / ADAPTER_FILE).is_file():
        raise adapter(folder / ADAPTER_FILE, folder)
    if any(folder.glob("*.gguf")):
        raise gguf(f"The model in {folder}")
    if (folder / "model_index.json").is_file():
        raise BadInputError(f"{folder} is a diffusers pipeline.", "Name a language model.")
    patterns = (f"{parent}/{name}" for parent in ("snapshots/*", "*") for name in config_names)
    if inner := next((path for one in patterns for path in sorted(folder.glob(one))), None):
        raise BadInputError(
            f"{folder} is no model's own folder.", f"Name one inside it, such as {inner.parent}."
        )
