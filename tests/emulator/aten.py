"""torch's own operators on the device: torch_npu allocates, and the CPU kernel gives the values."""

import torch

from tests.emulator import ai_cpu, chips, counters, formats, graphs, memory
from tests.emulator.errors import ContractError, NotEmulatedError
from tests.emulator.runtime import supervised

_CPU = torch.device("cpu")
# A2 and A3 have no fp8, and torch_npu warns that it replaces float64 with float32.
_NO_ARITHMETIC = {
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
}
_NO_ARITHMETIC_ON_310P = {*_NO_ARITHMETIC, torch.bfloat16}
_COPIES = {"aten._to_copy", "aten.clone", "aten.contiguous", "aten.copy_", "aten.to"}
_INDEXING = {"aten.index", "aten.index_put", "aten.index_put_", "aten._index_put_impl_"}
_MATMULS = {"aten.addmm", "aten.bmm", "aten.linear", "aten.matmul", "aten.mm"}
_MANY_ROWS = 8
_ONE_HALF_TYPE = ({torch.float16}, {torch.bfloat16})
_UNTAGGED_DYNAMIC = {"aten.nonzero_numpy", "aten.repeat_interleave", "aten.where"}
# Their CPU kernels clone the storage of the first argument: for an alias, all of memory.
_STORAGE_CLONERS = {"aten.diagonal_scatter", "aten.select_scatter", "aten.slice_scatter"}


def handler_for(name, operator):
    if name in _STORAGE_CLONERS:
        return _compute_on_clone
    if name in _MATMULS and not operator._schema.is_mutable:
        return _multiply
    if name == "aten._local_scalar_dense":
        return _read_scalar
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return _random
    if name in _INDEXING | _UNTAGGED_DYNAMIC or torch.Tag.dynamic_output_shape in operator.tags:
        return _maybe_dynamic
    return compute


def compute(name, operator, args, kwargs):
    return _fill(name, operator, args, kwargs, supervised(operator, args, kwargs), operator)


def _multiply(name, operator, args, kwargs):
    """A CPU multiplies many rows far faster in float32, in which its 16-bit kernels also sum."""

    def reference(*args, **kwargs):
        rows = args[name == "aten.addmm"]
        is_few = rows.numel() < _MANY_ROWS * rows.shape[-1]
        if is_few or {tensor.dtype for tensor in tensors_in(args)} not in _ONE_HALF_TYPE:
            return operator(*args, **kwargs)
        widened = (x.float() if isinstance(x, torch.Tensor) else x for x in args)
        return operator(*widened, **kwargs).to(rows.dtype)

    return _fill(name, operator, args, kwargs, supervised(operator, args, kwargs), reference)


def _compute_on_clone(name, operator, args, kwargs):
    def reference(first, *args, **kwargs):
        return operator(first.clone(), *args, **kwargs)

    return _fill(name, operator, args, kwargs, supervised(operator, args, kwargs), reference)


def view_or_copy(name, operator, args, kwargs):
    """Under inference mode `to`, `reshape` and `contiguous` arrive whole, and may copy."""
    result = supervised(operator, args, kwargs)
    first = result if isinstance(result, torch.Tensor) else next(iter(result), args[0])
    if torch._C._is_alias_of(first, args[0]):
        return result
    return _fill(name, operator, args, kwargs, result, operator)


def on_host(value, frozen=False):
    """An argument as the CPU kernel needs it. `frozen` copies what a capture takes by value."""
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            return memory.alias(value)
        return value.clone() if frozen else value
    if isinstance(value, (list, tuple)):
        return [on_host(item, frozen) for item in value]
    if isinstance(value, torch.device):
        return _CPU
    return value


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def poison_new(outputs, args, kwargs):
    """Spares an output that is one of the arguments, which not every schema admits to."""
    inputs = list(tensors_in((args, tuple(kwargs.values()))))
    for output in outputs:
        if not any(torch._C._is_alias_of(output, tensor) for tensor in inputs):
            memory.poison(output)


def _fill(name, operator, args, kwargs, result, reference):
    counters.operators[name] += 1
    outputs = list(tensors_in((result,)))
    if outputs and outputs[0].is_meta:
        return result
    _check_dtypes(name, args, kwargs, outputs)
    _check_formats(name, args, outputs)
    if outputs and ai_cpu.takes(name, args, kwargs, outputs[0]):
        counters.note_ai_cpu(name)
    if kwargs.get("alpha", 1) != 1 and outputs[0].dtype == torch.int32:
        raise ContractError(f"{name} with an alpha computes int32 in float32 (ops-math, aclnn_add)")
    if name.startswith("aten.index_fill") and chips.is_310p():
        raise ContractError(f"{name} does not run on a 310P [vllm-ascend, device_op.py]")
    tasks = graphs.recording()
    # A captured copy reads pinned memory when it is replayed; other host tensors are scalars.
    frozen = tasks is not None and name not in _COPIES
    host_args = [on_host(value, frozen) for value in args]
    host_kwargs = {key: on_host(value, frozen) for key, value in kwargs.items()}
    if "pin_memory" in host_kwargs:
        host_kwargs["pin_memory"] = False
    in_place = operator._schema.is_mutable
    targets = [] if in_place else [on_host(output) for output in outputs]

    def task():
        values = reference(*host_args, **host_kwargs)
        for target, value in zip(targets, tensors_in((values,)), strict=not in_place):
            if target.shape != value.shape:
                raise NotEmulatedError(f"{name} gives {target.shape}; on the CPU, {value.shape}")
            target.copy_(value)
        return values

    if tasks is None:
        values = task()
        return result if outputs or in_place else values
    tasks.append((name, task))
    if not in_place:
        poison_new(outputs, args, kwargs)
    return result


def _check_dtypes(name, args, kwargs, outputs):
    tensors = [*tensors_in(args), *outputs]
    on_device = {tensor.dtype for tensor in tensors if not tensor.is_cpu}
    if outputs and not outputs[0].is_cpu:
        on_device.add(kwargs.get("dtype"))
        on_device.update(value for value in args if isinstance(value, torch.dtype))
    if barred := on_device & (_NO_ARITHMETIC_ON_310P if chips.is_310p() else _NO_ARITHMETIC):
        only_moves_bytes = name in _COPIES and {tensor.dtype for tensor in tensors} == barred
        if only_moves_bytes:
            return
        if chips.current() is chips.ASCEND_950 and torch.float64 not in barred:
            raise NotEmulatedError(f"{name} in fp8")
        raise ContractError(f"{name}: the device has no {barred.pop()} arithmetic")


def _check_formats(name, args, outputs):
    """torch_npu converts a whole NZ tensor for a kernel that wants ND, and may answer in NZ."""
    if tiled := formats.in_nz(tensors_in(args)):
        for tensor in tiled:
            formats.require_whole(name, tensor, may_be_transposed=name in _MATMULS)
        for output in outputs:
            formats.note(output)


def _read_scalar(name, operator, args, kwargs):
    counters.operators[name] += 1
    return operator(*args, **kwargs)


def _random(name, operator, args, kwargs):
    """Seeds the CPU from the device generator's state, which torch_npu then advances."""
    if name == "aten.scaled_dot_product_attention":  # tagged for its dropout
        return compute(name, operator, args, kwargs)
    if chips.is_310p():
        raise ContractError(f"{name}: a 310P has no random numbers [vllm-ascend, _310p/sample]")
    if graphs.recording() is not None:
        raise NotEmulatedError(f"{name}, which is random, in a graph")
    given = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator))
    torch.npu.init()
    generator = next(given, None) or torch.npu.default_generators[torch.npu.current_device()]
    seed = hash((generator.initial_seed(), generator.get_offset())) % 2**32

    def reference(*args, **kwargs):
        # Not every overload takes a generator, so the default one is borrowed.
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        args = [None if isinstance(value, torch.Generator) else value for value in args]
        if "generator" in kwargs:
            kwargs["generator"] = None
        try:
            return operator(*args, **kwargs)
        finally:
            torch.default_generator.set_state(state)

    return _fill(name, operator, args, kwargs, supervised(operator, args, kwargs), reference)


def _depends_on_data(name, args, kwargs):
    if name in _INDEXING:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    if name == "aten.repeat_interleave":
        counts = args[min(1, len(args) - 1)]
        return isinstance(counts, torch.Tensor) and kwargs.get("output_size") is None
    if name == "aten.one_hot":
        return len(args) == 1 or args[1] < 0
    return name != "aten.where" or len(args) == 1


def _maybe_dynamic(name, operator, args, kwargs):
    """A size that depends on data costs a sync inside CANN. With no kernels it cannot be had."""
    if not _depends_on_data(name, args, kwargs):
        return compute(name, operator, args, kwargs)
    if "out" in kwargs:
        raise NotEmulatedError(f"{name} with out=")
    counters.operators[name] += 1
    torch.npu.current_stream().synchronize()
    values = operator(*on_host(args), **{key: on_host(value) for key, value in kwargs.items()})
    _check_formats(name, args, ())
    if ai_cpu.takes(name, args, kwargs, args[0]):
        counters.note_ai_cpu(name)
    if operator._schema.is_mutable:
        return args[0]
    device = next(tensor.device for tensor in tensors_in(args) if not tensor.is_cpu)

    def upload(value):
        result = torch.empty(value.shape, dtype=value.dtype, device=device)
        memory.alias(result).copy_(value)
        return result

    return torch.utils._pytree.tree_map_only(torch.Tensor, upload, values)
