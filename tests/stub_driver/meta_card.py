"""A card whose tensors are on the meta device: all that torch would ask the CUDA runtime."""

import contextlib
import ctypes
from collections import defaultdict
from unittest import mock

import torch
import torch._dynamo  # it lists torch's own functions when it is imported
import torch.fx.experimental._config

from tests.stub_driver.dispatch import CUDA, LooksLikeCuda, Operators
from tests.stub_driver.ledger import Ledger
from tests.stub_driver.machines import CARDS_PER_NODE

GENERATOR_STATE_BYTES = 16  # a seed and an offset
INERT_IN_EITHER = ("current_stream", "set_stream", "synchronize", "empty_cache")


class Inert:
    """A stream, an event or a device guard."""

    cuda_stream = 0
    device = CUDA

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: True

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


def inert(*names):
    """A class for each name, because Dynamo tells torch's functions apart by identity."""
    return {name: type(name, (Inert,), {}) for name in names}


def raw_stream(index):
    return Inert.cuda_stream


class Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls, "cpu")


class CardGenerator(Inert):
    def get_state(self):
        return torch.zeros(GENERATOR_STATE_BYTES, dtype=torch.uint8, device="cpu")


class DlTensor(ctypes.Structure):
    """The start of DLPack's record."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("dimensions", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


def graphs(ledger):
    class Graph(Inert):
        def capture_begin(self, *args, **kwargs):
            ledger.begin_capture()

        def capture_end(self):
            self.capture = ledger.end_capture()

        def replay(self):
            ledger.replay(self.capture)

    @contextlib.contextmanager
    def capturing(graph, *args, **kwargs):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    return {
        "CUDAGraph": Graph,
        "graph": capturing,
        "graph_pool_handle": lambda: (0, 1),
        "is_current_stream_capturing": lambda: ledger.is_capturing,
    }


def statistics(memory):
    def memory_stats(device=None):
        now, peak = memory.live_bytes, memory.peak_bytes
        counts = {
            f"{kind}_bytes.all.{when}": count
            for kind in ("allocated", "reserved")
            for when, count in (("current", now), ("peak", peak))
        }
        return defaultdict(int, counts)

    def reset_peak(device=None):
        memory.peak_bytes = memory.live_bytes

    return {
        "memory_stats": memory_stats,
        "reset_peak_memory_stats": reset_peak,
        "memory_allocated": lambda device=None: memory.live_bytes,
        "memory_reserved": lambda device=None: memory.live_bytes,
        "max_memory_allocated": lambda device=None: memory.peak_bytes,
        "max_memory_reserved": lambda device=None: memory.peak_bytes,
    }


@contextlib.contextmanager
def addresses(memory):
    read_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    host_address = torch.UntypedStorage.data_ptr

    def data_ptr(storage):
        return memory.start_of(storage) if storage.device.type == "meta" else host_address(storage)

    def from_dlpack(capsule):
        """vLLM wraps the pages that it has mapped in this way, as a row of bytes."""
        record = DlTensor.from_address(read_capsule(capsule, b"dltensor"))
        return memory.view_of_mapped(record.data, record.shape[0])

    with (
        mock.patch.object(torch.UntypedStorage, "data_ptr", data_ptr),
        mock.patch.object(torch, "from_dlpack", from_dlpack),
    ):
        yield


@contextlib.contextmanager
def meta_card(machine):
    """Enter before vLLM is imported."""
    properties = machine.properties()
    ledger = Ledger(properties.total_memory)
    function_mode = LooksLikeCuda(ledger.memory)

    def free_and_total(device=None):
        return properties.total_memory - ledger.memory.used_bytes, properties.total_memory

    def set_fraction(fraction, device=None):
        ledger.memory.limit_bytes = fraction * properties.total_memory

    either = {
        **statistics(ledger.memory),
        "is_available": lambda: True,
        "device_count": lambda: CARDS_PER_NODE,
    }
    with (
        mock.patch.multiple(torch, **inert("Stream", "Event"), Generator=Generator),
        mock.patch.multiple(
            torch.cuda,
            **either,
            **graphs(ledger),
            **inert(*INERT_IN_EITHER, "Stream", "Event", "stream", "device", "set_device"),
            **inert("init", "_lazy_init", "MemPool", "use_mem_pool"),
            get_device_properties=lambda device=None: properties,
            can_device_access_peer=lambda device, peer: machine.has_peer_access,
            current_device=lambda: CUDA.index,
            set_per_process_memory_fraction=set_fraction,
            mem_get_info=free_and_total,
            default_generators=(CardGenerator(),),
        ),
        mock.patch.multiple(
            torch.accelerator,
            **either,
            **inert(*INERT_IN_EITHER, "set_device_index", "device_index"),
            current_device_index=lambda: CUDA.index,
            get_memory_info=free_and_total,
        ),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", raw_stream),
        addresses(ledger.memory),
        torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True),
        function_mode,
        Operators(ledger, machine, function_mode),
    ):
        yield ledger
