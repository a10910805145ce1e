"""One verdict of all ranks on a faster path, and the way out if it fails later."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch
from torch import Tensor, distributed
from vllm.distributed import get_world_group
from vllm.logger import init_logger

from hwplugin import envs
from hwplugin.common.checks import last_words
from hwplugin.common.ranks import agreement
from hwplugin.errors import CommunicationError, HwpluginError, UnsupportedError

logger = init_logger(f"vllm.{__name__}")

# Of the length of the difference, over that of the simpler path's result. int8's roundings come to
# about 0.015, and a misread argument to far more.
TOLERANCE = 0.04
TOKENS = 8
PATIENCE = timedelta(minutes=5)  # other pipeline stages may still be recording their graphs
ALL_OFF = f"{envs.ASCEND_SPEEDUPS.name}=0"


def normal(like: Tensor, *shape: int) -> Tensor:
    """The same on every rank, and it leaves the sampler's generator alone."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(like.dtype).to(like.device)


def gap(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest, over pairs of tensors."""
    gaps = []
    for ours, plain in zip(found, expected, strict=True):
        ours, plain = ours.cpu().float().flatten(), plain.cpu().float().flatten()
        gaps.append((ours - plain).norm() / plain.norm().clamp(min=torch.finfo(plain.dtype).tiny))
    return torch.stack(gaps).max().nan_to_num(torch.inf).item()


def passes(switch: envs.Speedup, what: str, trial: Callable[[], float | None]) -> bool:
    """Every rank must call this. `trial` gives a `gap`, or None where this rank has no use for it.

    If any rank fails, all turn the switch off.
    """
    if not switch.get():
        return False
    found, fault, is_broken = None, "", False
    try:
        with torch.inference_mode():
            found = trial()
        if found is not None and found > TOLERANCE:
            fault = f"its results differ from the simpler path's by {found:.0%}"
    except Exception as error:  # CANN's refusals have no type of their own
        logger.exception("hwplugin could not try %s.", what)
        fault, is_broken = describe(error), True
    wait_for_the_others(fault if is_broken else "")
    world = get_world_group()
    reports = agreement.gather((fault, is_broken, switch.is_forced), world)
    faults, broken, forced = zip(*reports, strict=True)
    if not any(faults):
        if found is not None:
            logger.info("hwplugin uses %s, which passed its check with a gap of %.4f.", what, found)
        return True

    first = next(filter(None, faults))
    ranks = agreement.name_ranks([rank for rank, own in enumerate(faults) if own == first])
    cause = f"The start-up check of {what} failed on {ranks}: {first}."
    if not all(forced):
        turn_off(switch, cause)
        return False
    if any(broken):
        raise refusal_to_go_on(switch, cause)
    logger.warning("%s It stays on because %s=1, so answers may be wrong.", cause, switch.name)
    return True


def wait_for_the_others(fault: str) -> None:
    """A rank that has raised may have left the others in a collective, which they never leave."""
    world = get_world_group()
    if world.world_size == 1:
        return
    arrival = distributed.barrier(world.cpu_group, async_op=True)
    if not fault:
        arrival.wait()
        return
    try:
        arrival.wait(PATIENCE)
    except RuntimeError:
        cause = f"A faster path failed on rank {world.rank} while others wait for it: {fault}."
        last_words.end_worker(CommunicationError(cause, f"Set {ALL_OFF}, and start again."))


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line.rstrip('.')}"


def refusal_to_go_on(switch: envs.Speedup, cause: str) -> UnsupportedError:
    """For a path that was asked for by name."""
    return UnsupportedError(cause, f"Unset {switch.name}. If it still fails, set {ALL_OFF}.")


def turn_off(switch: envs.Speedup, cause: str) -> None:
    logger.warning(
        "%s All ranks go on as with %s=0. If the device has not recovered, set that, or %s to "
        "turn off every faster path, and start again.",
        cause,
        switch.name,
        ALL_OFF,
    )
    switch.set("0")


@contextlib.contextmanager
def naming_the_way_out() -> Iterator[None]:
    """An NPU reports a fault some operators later, so any failure may be a faster path's."""
    try:
        yield
    except Exception as error:
        is_ours = isinstance(error, HwpluginError)
        if not is_ours and any(switch.get() for switch in envs.speedups()):
            advice = f"hwplugin: to see whether one of its faster paths is at fault, set {ALL_OFF}."
            logger.error_once(advice)
            error.add_note(advice)
        raise
