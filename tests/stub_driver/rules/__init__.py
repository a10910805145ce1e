"""Stand-ins for compiled operators. Each refuses what the real one would, and shapes its result.

A stand-in has its operator's name, and takes those of its arguments that it needs, by their names
in the schema. It may also ask for the `machine`. The rules come from the operators' C++ and from
the messages in the installed extensions, and never from the code that calls them.
"""

import functools
import inspect

import torch

from tests.stub_driver.ledger import is_meta
from tests.stub_driver.rules import deep_gemm
from tests.stub_driver.rules.checks import BrokenRuleError, require

LIBRARIES = {
    "deep_gemm": (deep_gemm,),
}


@functools.cache
def find(name):
    """None for an operator without rules."""
    library, operator = name.split(".")[0].split("::")
    found = (getattr(module, operator, None) for module in LIBRARIES.get(library, ()))
    return next(filter(None, found), None)


@functools.cache
def parameters(stand_in):
    return tuple(inspect.signature(stand_in).parameters)


def by_name(schema, args, kwargs):
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def call(name, arguments, machine):
    stand_in, given = find(name), arguments | {"machine": machine}
    try:
        for label, value in arguments.items():
            is_on_host = isinstance(value, torch.Tensor) and value.numel() and not is_meta(value)
            require(not is_on_host, f"{label} must be on the card")
        return stand_in(**{label: given[label] for label in parameters(stand_in)})
    except BrokenRuleError as error:
        raise BrokenRuleError(f"{name}: {error}") from None
