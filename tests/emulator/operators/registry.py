"""Runs an npu operator through its reference.

A reference takes, as CPU tensors and under the schema's names, the arguments that it models; any
other must have its default. It checks what CANN checks on the host, and returns the kernel: a
function that checks the data and returns the outputs. Only the kernel runs again on a replay.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tests.emulator import aten, chips, counters, faults, formats, graphs, memory, runtime
from tests.emulator.errors import ContractError, NotEmulatedError

_references = {}


@dataclass
class _Reference:
    """Arguments go by the function's names, to which `renamed` maps the schema's."""

    function: Callable
    # The page's table of products, and the chips on which vllm-ascend calls the operator. Few
    # pages list the 950 yet, but there vllm-ascend runs the code that it runs on an A3.
    on: tuple = (chips.A2, chips.A3, chips.ASCEND_950)
    renamed: dict = field(default_factory=dict)
    fixed: dict = field(default_factory=dict)
    # The arguments that may be in NZ. A parameter `in_nz` gets the names of those that are.
    nz: tuple = ()
    # The arguments that must be on the host.
    host: tuple = ()
    # For a planted fault: the arguments that the kernel writes, and the outputs to leave right.
    writes: tuple = ()
    exact: tuple = ()
    # Checks the arguments as the device has them.
    precondition: Callable | None = None
    # The bytes that the operator takes while it runs, where they are known and large.
    workspace: Callable | None = None

    @functools.cached_property
    def modelled(self):
        return set(inspect.signature(self.function).parameters)


def reference(*names, namespace="npu", **traits):
    def register(function):
        for name in names:
            _references[f"{namespace}.{name}"] = _Reference(function, **traits)
        return function

    return register


def run(name, operator, args, kwargs):
    entry = _for_this_chip(name)
    counters.operators[name] += 1
    faults.on_call(name)
    if entry.precondition:
        _naming(name, entry.precondition, *args, **kwargs)
    with runtime.plain_torch():
        arguments = _bind(name, operator, args, kwargs, entry)
        kernel = _naming(name, entry.function, **arguments, **entry.fixed)
    if isinstance(kernel, int):  # a workspace query: the answer is a size
        return memory.poison(args[0].new_empty(kernel, dtype=torch.uint8))
    result = runtime.supervised(operator, args, kwargs)
    if entry.workspace:  # only so that the peak of memory counts it
        args[0].new_empty(entry.workspace(**arguments), dtype=torch.uint8)
    outputs = list(aten.tensors_in((result,)))
    aten.poison_new(outputs, args, kwargs)
    if entry.nz:
        for output in outputs:
            formats.note(output)
    targets = aten.on_host(outputs)
    # Of a list of outputs, the first is the result.
    written = [x for key in entry.writes for x in list(aten.tensors_in([arguments.get(key)]))[:1]]

    def task():
        with runtime.plain_torch():
            values = faults.applied(name, _naming(name, kernel) or (), written, entry.exact)
            # Outputs that the kernel leaves out hold nothing of use, and stay poisoned.
            for target, value in zip(targets, values, strict=False):
                if value is not None:
                    _write(name, target, value)

    graphs.launch(name, task)
    return result


def _for_this_chip(name):
    if name not in _references:
        raise NotEmulatedError(f"{name} has no reference")
    if (chip := chips.current()) is None:
        raise NotEmulatedError(f"{name} on an {chips.name()}")
    if chip not in _references[name].on:
        raise ContractError(f"{name} does not run on an {chips.name()} [page, Products]")
    return _references[name]


def _write(name, target, value):
    if target.shape != value.shape:
        raise NotEmulatedError(f"{name} gives {target.shape}; its reference, {value.shape}")
    target.copy_(value)


def _naming(name, function, /, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except ContractError as error:
        raise ContractError(f"{name}: {error}") from None


@functools.cache
def _defaults(operator):
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def _bind(name, operator, args, kwargs, entry):
    defaults = _defaults(operator)
    given = dict(zip(defaults, args, strict=False)) | kwargs
    arguments, devices, in_nz = {}, set(), set()
    for key, default in defaults.items():
        value, ours = given.get(key, default), entry.renamed.get(key, key)
        tensors = list(aten.tensors_in((value,)))
        if ours not in entry.host:
            devices.update(tensor.device for tensor in tensors)
        elif not all(tensor.is_cpu for tensor in tensors):
            raise ContractError(f"{name}: {key} must be on the host")
        if any(tensor.dtype == torch.bfloat16 for tensor in tensors) and chips.is_310p():
            raise ContractError(
                f"{name}: {key} is bfloat16, which a 310P lacks [page, Constraints]"
            )
        for tensor in formats.in_nz(tensors):
            if ours not in entry.nz:
                raise ContractError(f"{name}: {key} must be in ND, not NZ [page, Parameters]")
            formats.require_whole(name, tensor, may_be_transposed=True)
            in_nz.add(ours)
        if ours in entry.modelled:
            arguments[ours] = aten.on_host(value, frozen=ours in entry.host)
        elif tensors or (value != default and value != []):
            raise NotEmulatedError(f"the argument {key} of {name}")
    if len(devices) > 1:
        raise ContractError(f"{name}: all tensors must be on one device, not on {devices}")
    return arguments | {"in_nz": in_nz} if "in_nz" in entry.modelled else arguments
