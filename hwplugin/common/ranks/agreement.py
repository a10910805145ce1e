"""Lets ranks reach one verdict on a step that any of them may fail."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

from hwplugin.errors import HwpluginError, UnsupportedError

Result = TypeVar("Result")


def gather(value: Result, group: Any) -> list[Result]:
    """Every rank's value. `group` is one of vLLM's coordinators."""
    values = [value] * group.world_size
    if group.world_size > 1:
        distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def on_all_ranks(step: Callable[[], Result], group: Any) -> Result:
    """This rank's result, if every rank's step succeeds. If not, all raise the same error."""
    fault = None
    try:
        result = step()
    except HwpluginError as error:
        fault = (error.cause, error.remedy)
    # Triton and the drivers have many error types, and a rank that raised alone would hang others.
    except Exception as error:
        fault = (f"{type(error).__name__}: {error}.", "See that rank's log.")
    faults = gather((group.rank, fault), group)
    if first := next((found for _, found in faults if found), None):
        ranks = name_ranks([rank for rank, found in faults if found == first])
        raise UnsupportedError(f"On {ranks}: {first[0]}", first[1])
    return result
