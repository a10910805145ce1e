"""Stand-ins for compiled operators. Each refuses what the real one would, and shapes its result.

A stand-in has its operator's name, and takes those of its arguments that it needs, by their names
in the schema. It may also ask for the `machine`, and for `run`, which calls torch's own form for
meta tensors. The rules come from the operators' C++ and from the messages in the installed
extensions, and never from the code that calls them.
"""

import functools
import inspect

import torch

from tests.stub_driver.ledger import is_meta
from tests.stub_driver.rules import (
    cache,
    collectives,
    custom_all_reduce,
    deep_gemm,
    direct_dcp,
    elementwise,
    flash_attention,
    flash_mla,
    kimi_linear,
    kimi_mla,
    marlin,
    matmuls,
    quantisation,
    routing,
    top_k,
)
from tests.stub_driver.rules.checks import BrokenRuleError, require

LIBRARIES = {
    "_C": (
        direct_dcp,
        elementwise,
        flash_attention,
        kimi_linear,
        kimi_mla,
        marlin,
        matmuls,
        quantisation,
        top_k,
    ),
    "_C_cache_ops": (cache,),
    "_C_custom_ar": (custom_all_reduce,),
    "_flashkda_C": (kimi_linear,),
    "_flashmla_C": (flash_mla,),
    "_flashmla_extension_C": (flash_mla,),
    "_moe_C": (marlin, routing),
    "_vllm_fa2_C": (flash_attention,),
    "_vllm_fa3_C": (flash_attention,),
    "c10d": (collectives,),
    "deep_gemm": (deep_gemm,),
    "symm_mem": (collectives,),
}
ON_THE_HOST = ("mem_handle",)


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


def call(name, arguments, machine, run):
    stand_in, given = find(name), arguments | {"machine": machine, "run": run}
    try:
        for label, value in arguments.items():
            is_on_host = isinstance(value, torch.Tensor) and value.numel() and not is_meta(value)
            require(not is_on_host or label in ON_THE_HOST, f"{label} must be on the card")
        return stand_in(**{label: given[label] for label in parameters(stand_in)})
    except BrokenRuleError as error:
        raise BrokenRuleError(f"{name}: {error}") from None
