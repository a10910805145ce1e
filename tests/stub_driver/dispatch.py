"""The two torch modes that make meta tensors behave as a card's do."""

import functools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.stub_driver import rules
from tests.stub_driver.ledger import ATEN, COLLECTIVE, COMPILED, is_meta, meta_tensors
from tests.stub_driver.rules.checks import require

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
CUDA_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
AS_ON_A_CARD = {"device": CUDA, "is_cuda": True, "is_meta": False}
# As a token and as a count of tokens, it lets a request advance.
EVERY_VALUE = 1
# Besides views, these run no kernel.
BOOKKEEPING = frozenset(
    {
        aten._unsafe_view,
        aten.empty,
        aten.empty_like,
        aten.empty_strided,
        aten.new_empty,
        aten.new_empty_strided,
        aten.resize_,
        aten.set_,
    }
)
COLLECTIVE_LIBRARIES = ("c10d", "symm_mem", "_C_custom_ar")


def is_gpu(device):
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int


@functools.cache
def is_composite(operator):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE)


@functools.cache
def runs_a_kernel(operator):
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return not is_view and operator.overloadpacket not in BOOKKEEPING


class LooksLikeCuda(TorchFunctionMode):
    """So that vLLM takes the paths that it takes on a card."""

    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and is_meta(args[0]):
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in AS_ON_A_CARD:
                return AS_ON_A_CARD[attribute]
        if name == "data_ptr" and is_meta(args[0]):
            return self.memory.address_of(args[0])
        if name == "get_device" and is_meta(args[0]):
            return CUDA.index
        if name in ("pin_memory", "record_stream", "weak_ref_tensor"):
            return args[0]
        if name == "is_pinned":
            return True
        if name in ("cuda", "get_cuda_view_from_cpu_tensor"):
            return args[0].to("meta")
        if name == "tolist" and is_meta(args[0]):
            return args[0].cpu().tolist()
        kwargs.pop("pin_memory", None)
        if is_gpu(kwargs.get("device")):
            kwargs["device"] = "meta"
        if name == "to":
            args = ["meta" if is_gpu(value) else value for value in args]
        return function(*args, **kwargs)


class Operators(TorchDispatchMode):
    def __init__(self, ledger, machine, function_mode):
        super().__init__()
        self.ledger, self.machine, self.function_mode = ledger, machine, function_mode

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = self._run(operator, args, kwargs or {})
        for tensor in meta_tensors(result):
            self.ledger.memory.start_of(tensor.untyped_storage())
        return result

    def _run(self, operator, args, kwargs):
        if operator.namespace in ("aten", "prim", "prims"):
            return self._run_aten(operator, args, kwargs)
        if operator.namespace.startswith("vllm"):  # written in Python
            with torch._C._EnableTorchFunction(), self.function_mode, self:
                return operator.redispatch(CUDA_KEY, *args, **kwargs)
        return self._run_compiled(operator, args, kwargs)

    def _run_compiled(self, operator, args, kwargs):
        name, is_launch = operator.name(), bool(meta_tensors((args, kwargs)))
        if is_launch:
            kind = COLLECTIVE if operator.namespace in COLLECTIVE_LIBRARIES else COMPILED
            self.ledger.launch(kind, name, (args, kwargs))
        run = functools.partial(operator, *args, **kwargs)
        is_on_gloo = operator.namespace == "c10d" and not is_launch
        if rules.find(name) and not is_on_gloo:
            arguments = rules.by_name(operator._schema, args, kwargs)
            with self.ledger.noting_refusals():
                return rules.call(name, arguments, self.machine, run)
        with self.ledger.noting_refusals():
            require(not is_launch, f"{name} has no rules")
        return run()

    def _run_aten(self, operator, args, kwargs):
        if operator.overloadpacket in (aten.allclose, aten.equal) and is_meta(args[0]):
            return True
        # Inference mode leaves these whole, and only their parts show what is launched.
        if is_composite(operator) and meta_tensors(args):
            with self:
                return operator._op_dk(COMPOSITE, *args, **kwargs)
        if operator is aten._local_scalar_dense.default and is_meta(args[0]):
            return self._read(args[0]).item()
        if operator is aten.copy_.default and is_meta(args[1]) and not is_meta(args[0]):
            return args[0].copy_(self._read(args[1]))
        is_to_host = str(kwargs.get("device")) == "cpu"
        if operator is aten._to_copy.default and is_to_host and is_meta(args[0]):
            return operator(self._read(args[0]), **kwargs)
        result = operator(*args, **kwargs)
        written = meta_tensors(args if result is None else result)
        if runs_a_kernel(operator) and any(tensor.numel() for tensor in written):
            self.ledger.launch(ATEN, operator.overloadpacket.__name__, (args, kwargs))
        return result

    def _read(self, tensor):
        if self.ledger.is_capturing:
            self.ledger.faults.add("a graph's capture waits for the device")
        return torch.full(tensor.shape, EVERY_VALUE, dtype=tensor.dtype, device="cpu")
