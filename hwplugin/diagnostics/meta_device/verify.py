"""Asks vLLM itself about a layout: its model is built on the meta device, in another process."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from hwplugin import envs
from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.hardware.catalogue import record_of
from hwplugin.harness.isolation import NoAnswerError, call_isolated
from hwplugin.topology.files import read_bytes
from hwplugin.topology.machines.devices import Device
from hwplugin.topology.models.config import CONFIG_FILE, MODELOPT_FILE
from hwplugin.topology.serving.layout import Layout

BUILDER = "hwplugin.diagnostics.meta_device.meta_build:build_all"
IMPORT_SECONDS = 300
SECONDS_PER_STAGE = 60
DRIVER_LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")
# Of a pasted line's variables, only these reach the builder. Others could make it run code.
PASSED_VARIABLES = (
    envs.VLLM_ALLOW_LONG_MAX_MODEL_LEN.name,
    envs.VLLM_MLA_DISABLE.name,
    envs.VLLM_PP_LAYER_PARTITION.name,
)
NO_VERDICT = "That says nothing about the layout; check it without --verify."


@dataclass(frozen=True)
class Case:
    folder: Path
    layout: Layout
    serve_arguments: Sequence[str] = ()


@dataclass(frozen=True)
class Verification:
    valid: bool
    error: str | None = None  # vLLM's exception, and where it was raised
    weights_gib: float | None = None  # parameters of the fullest pipeline stage
    kv_bytes_per_token: int | None = None  # on that stage's device, before DCP
    note: str = ""  # what was built


def verify(
    folder: Path,
    device: Device,
    layout: Layout,
    serve_arguments: Sequence[str],
    trust_remote_code: bool = False,
    variables: Mapping[str, str] | None = None,
) -> Verification:
    """A refusal by vLLM is a result. A failure of the check itself raises."""
    case = Case(folder, layout, serve_arguments)
    return verify_many([case], device, trust_remote_code, variables)[0]


def verify_many(
    cases: Sequence[Case],
    device: Device,
    trust_remote_code: bool = False,
    variables: Mapping[str, str] | None = None,
) -> list[Verification]:
    """One process builds them all, as its imports take longer than a build."""
    with tempfile.TemporaryDirectory(prefix="hwplugin-verify-") as name:
        scratch = Path(name)
        commands = []
        for index, case in enumerate(cases):
            folder = case.folder.resolve()
            if not trust_remote_code:
                folder = _copy_without_code(folder, scratch / f"model{index}")
            commands.append([str(folder), *case.serve_arguments, *case.layout.flags()])
        request = (device.model_dump(), trust_remote_code, commands)
        seconds = IMPORT_SECONDS + SECONDS_PER_STAGE * sum(case.layout.pp for case in cases)
        settings = _isolate(device, scratch)
        settings |= {
            name: text for name, text in (variables or {}).items() if name in PASSED_VARIABLES
        }
        try:
            answers = call_isolated(BUILDER, *request, seconds=seconds, settings=settings)
        except NoAnswerError as error:
            cause = f"The meta-device check broke down. {error.cause}"
            raise UnsupportedError(cause, NO_VERDICT) from None
    results = zip(cases, commands, answers, strict=True)
    return [_interpret(answer, case, words[0], device) for case, words, answer in results]


def _interpret(answer: dict, case: Case, built_from: str, device: Device) -> Verification:
    if fault := answer.get("bad_arguments"):
        cause = f"vllm serve does not take these arguments: {fault}."
        raise BadInputError(cause, "See `vllm serve --help`.")
    if fault := answer.get("failure"):
        raise UnsupportedError(f"The meta-device check broke down: {fault}.", NO_VERDICT)
    stand_in = record_of(device.backend).meta_device_stand_in
    limit = answer.get("backend_limit")
    if answer.pop("is_quantised", False) and stand_in:
        limit = "it holds quantised weights as floats"
    if limit:
        if stand_in:
            cause = f"The {stand_in} backend cannot stand in for {device.backend} here ({limit})"
            raise UnsupportedError(cause, NO_VERDICT)
        answer = {"valid": False, "error": limit}
    if "error" in answer:
        answer["error"] = answer["error"].replace(built_from, str(case.folder))
    return Verification(**answer, note=_what_is_built(device))


def _what_is_built(device: Device) -> str:
    backend = device.backend
    if stand_in := record_of(backend).meta_device_stand_in:
        return (
            f"Built with hwplugin's {stand_in} backend, which shares its portable layer with "
            f"{backend}. {backend.capitalize()}'s own limits were not tried."
        )
    if device.capability:
        card = f"sm{device.capability}"
        return f"Built for {card} with hwplugin's {backend} backend, without Humming."
    return f"Built with hwplugin's {backend} backend."


def _copy_without_code(folder: Path, copy: Path) -> Path:
    """Without auto_map, vLLM takes its own classes and does not ask for the model's."""
    copy.mkdir()
    for name in (CONFIG_FILE, MODELOPT_FILE):
        if name == CONFIG_FILE or (folder / name).exists():
            content = read_bytes(folder / name, "a folder that holds a model's config.json")
            try:
                config = json.loads(content, object_hook=_without_auto_map)
            except (ValueError, RecursionError) as error:
                cause = f"{folder / name} is not valid JSON: {error}."
                raise BadInputError(cause, "Check that it was copied whole.") from None
            (copy / name).write_text(json.dumps(config))
    return copy


def _without_auto_map(config: dict) -> dict:
    return {key: value for key, value in config.items() if key != "auto_map"}


def _isolate(device: Device, scratch: Path) -> dict[str, str]:
    """The builder's environment: no driver, no network, and none of the user's caches.

    vLLM's extensions link to the driver, but call it only to run a kernel. So any library can
    stand under its name: the extensions then load on every machine, and reach no GPU on any.
    """
    loaded = (Path(mapping.path) for mapping in psutil.Process().memory_maps())
    stand_in = next(path for path in loaded if path.name.startswith(("libm.so", "libm-")))
    for library in DRIVER_LIBRARIES:
        (scratch / library).symlink_to(stand_in)
    libraries = filter(None, (str(scratch), envs.LD_LIBRARY_PATH.get()))
    return {
        "HWPLUGIN_BACKEND": record_of(device.backend).meta_device_stand_in or device.backend,
        "VLLM_PLUGINS": "hwplugin",
        "LD_LIBRARY_PATH": ":".join(libraries),
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        # The serving machine is taken to have FlashInfer's kernels, whether or not this one has.
        "VLLM_HAS_FLASHINFER_CUBIN": "1",
        "VLLM_CACHE_ROOT": str(scratch),
        "HF_MODULES_CACHE": str(scratch / "modules"),
        "FLASHINFER_WORKSPACE_BASE": str(scratch),
    }
