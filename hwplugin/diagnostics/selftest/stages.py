"""The self-test's processes. Each stage yields once when it is ready, and then once an item."""

import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any

import torch

from hwplugin.detect import detect
from hwplugin.diagnostics.selftest import collectives, engine
from hwplugin.diagnostics.selftest.gaps import Check, Gap
from hwplugin.diagnostics.selftest.runner import Outcome
from hwplugin.errors import BadInputError, CommunicationError, HwpluginError, UnsupportedError
from hwplugin.hardware.abilities import Ability, Level
from hwplugin.hardware.catalogue import record_of
from hwplugin.hardware.records import Chip
from hwplugin.harness.isolation import cause_in_own_output
from hwplugin.harness.ranks import RankPool

Verdict = dict[str, Any]  # the fields of a Result, but for its name


def survey(devices: int) -> tuple[str, str, dict[str, list[str]]]:
    """The backend, its first device's name, and the items of each stage."""
    detection = detect()
    if not (backend := detection.backend):
        raise BadInputError(
            f"hwplugin steps aside here ({detection.reason}), so it has nothing to test.",
            "Unset HWPLUGIN_BACKEND, or run `hwplugin doctor`.",
        )
    name = "CPU"
    if not record_of(backend).is_cpu:
        module = torch.get_device_module(_device(backend))
        if devices > (visible := module.device_count()):
            raise BadInputError(
                f"The test needs {devices} device(s), but {visible} are visible.",
                "Lower --devices, or run `hwplugin doctor`.",
            )
        name = module.get_device_name(0)
    stages = {"device": _checks(backend), "ranks": collectives.CHECKS, "engine": ["engine"]}
    return backend, name, {stage: list(items) for stage, items in stages.items()}


def on_device(backend: str, devices: int, names: list[str]) -> Iterator[Verdict | None]:
    device = _device(backend)
    torch.zeros(1, device=device)
    yield None
    for name in names:
        yield _judge(_in_each_dtype, _checks(backend)[name], device, backend)


def on_ranks(backend: str, devices: int, names: list[str]) -> Iterator[Verdict | None]:
    try:
        with RankPool(devices, "hwplugin.harness.dcp_group:join") as pool:
            yield None
            for name in names:
                verdicts = pool.run(f"{__name__}:as_one_rank", name)
                yield next((one for one in verdicts if one["status"] != Outcome.OK), verdicts[0])
    except CommunicationError as error:
        raise HwpluginError(error.cause, f"The ranks said: {cause_in_own_output()}.") from None


def as_one_rank(rank: Any, name: str) -> Verdict:
    backend = str(detect().backend)
    verdict = _judge(_in_each_dtype, collectives.CHECKS[name], rank, backend)
    return verdict | {"detail": f"rank {rank.group.rank}: {verdict['detail']}"}


def on_engine(backend: str, devices: int, names: list[str]) -> Iterator[Verdict | None]:
    yield None
    dtypes = _dtypes(backend)
    # The finest type, but several of vLLM's MLA kernels for CUDA take bfloat16 alone.
    dtype = dtypes[0] if record_of(backend).has_vllms_kernels else dtypes[-1]
    yield _judge(engine.compare_with_transformers, dtype, devices, _chip(backend))


def _device(backend: str) -> torch.device:
    record = record_of(backend)
    if record.torch_extension:
        import_module(record.torch_extension)
    return torch.device(record.device_type if record.is_cpu else f"{record.device_type}:0")


def _checks(backend: str) -> Mapping[str, Check]:
    return pkgutil.resolve_name(_chip(backend).selftest_items or record_of(backend).selftest_items)


def _chip(backend: str) -> Chip:
    record = record_of(backend)
    return pkgutil.resolve_name(record.chip_finder)() if record.chip_finder else record.chip()


def _dtypes(backend: str) -> list[str]:
    device, chip = _device(backend), _chip(backend)
    if device.type == "cpu":
        return ["bfloat16", "float32"]
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return ["float16"]
    abilities = {"bfloat16": Ability.BFLOAT16, "float16": Ability.FLOAT16}
    return [name for name, ability in abilities.items() if chip.level(ability) != Level.REFUSED]


def _in_each_dtype(check: Check, place: Any, backend: str) -> Iterator[Gap]:
    for dtype in _dtypes(backend):
        torch.manual_seed(0)  # so a rerun meets the same values, and so does every rank
        for gap in check(place, getattr(torch, dtype)):
            yield gap._replace(what=f"{gap.what} in {dtype}")


def _judge(compare: Callable[..., Iterable[Gap]], *arguments: Any) -> Verdict:
    try:
        with torch.no_grad():
            what, error, tolerance = max(compare(*arguments), key=Gap.share_of_tolerance)
    except UnsupportedError as refusal:
        return {"status": Outcome.SKIPPED, "detail": refusal.cause}
    # This ends the process, since the device may be unusable now, or other ranks may be waiting.
    except Exception as fault:
        raise HwpluginError(f"{type(fault).__name__}: {fault}", "") from None
    if not math.isfinite(error):
        detail = f"{what} holds NaN or infinity, or has the wrong shape"
        return {"status": Outcome.FAILED, "detail": detail, "tolerance": tolerance}
    status = Outcome.OK if error <= tolerance else Outcome.FAILED
    return {"status": status, "detail": what, "error": error, "tolerance": tolerance}
