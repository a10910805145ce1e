"""What the simulated card was asked to run, and what was wrong with it."""

import contextlib
from dataclasses import dataclass, field

import torch

from tests.stub_driver.memory import Memory

TRITON, COMPILED, ATEN, COLLECTIVE = "triton", "compiled", "aten", "collective"


def is_meta(value):
    if not isinstance(value, torch.Tensor):
        return False
    with torch._C.DisableTorchFunction():
        return value.is_meta


def meta_tensors(value):
    if isinstance(value, torch.Tensor):
        return [value] if is_meta(value) else []
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in meta_tensors(item)]
    return []


@dataclass(eq=False)
class Capture:
    """A graph replays its launches at the addresses that they had."""

    first_own_address: int
    # The start of each storage that it reads or writes, and the first launch that does.
    storages: dict[int, str] = field(default_factory=dict)


class Ledger:
    def __init__(self, total_bytes):
        self.memory = Memory(total_bytes)
        self.operators, self.kernels, self.faults = set(), set(), set()
        self.replays = 0
        self.capture = None
        # Each is told of a launch's kind, name and arguments, or of a capture.
        self.on_launch, self.on_replay = [], []
        self._graph_pools = []

    @property
    def is_capturing(self):
        return self.capture is not None

    def launch(self, kind, name, arguments=()):
        if kind == COMPILED:
            self.operators.add(name)
        elif kind == TRITON:
            self.kernels.add(name)
        if self.capture:
            for tensor in meta_tensors(arguments):
                if tensor.numel():
                    start = self.memory.start_of(tensor.untyped_storage())
                    self.capture.storages.setdefault(start, name)
        for listener in self.on_launch:
            listener(kind, name, arguments)

    @contextlib.contextmanager
    def noting_refusals(self):
        """vLLM catches some errors and carries on, which must not hide a broken rule."""
        try:
            yield
        except RuntimeError as error:
            self.faults.add(str(error))
            raise

    def begin_capture(self):
        self.capture = Capture(self.memory.next_address)

    def end_capture(self):
        capture, self.capture = self.capture, None
        self._graph_pools.append(range(capture.first_own_address, self.memory.next_address))
        return capture

    def replay(self, capture):
        self.replays += 1
        for start, name in capture.storages.items():
            # What was allocated during a capture stays with the graphs' pool.
            if not self.memory.holds(start) and not any(start in x for x in self._graph_pools):
                self.faults.add(f"a graph replays {name} on memory that was freed")
        for listener in self.on_replay:
            listener(capture)
