"""ACL graph replay of decode steps.

A graph freezes the attention operators' host lists of lengths. So each attention call is captured
as a task group behind an event, and is issued again with the step's lengths before every replay.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.distributed.parallel_state import GraphCaptureContext

from hwplugin.backends.ascend.attn.paging import StepLengths
from hwplugin.backends.ascend.operators.ops import AttentionCall, Lengths, unowned

npu = torch_npu.npu


@dataclass(frozen=True)
class _Task:
    call: AttentionCall
    lengths: StepLengths
    workspace: Tensor
    outputs: list[Tensor]
    event: Any

    def issue(self) -> None:
        self.call.into(_padded(self.lengths, self.call), self.workspace, self.outputs)


def _padded(lengths: StepLengths, call: AttentionCall) -> Lengths:
    """Worked out once for all the layers of a step, which give the same sizes."""
    rows, requests, blocks = (len(call.arguments[x]) for x in ("query", "block_table", "key"))
    return lengths.for_graph(rows, rows // requests, blocks)


@functools.cache
def _update_stream() -> Any:
    """One for all graphs: torch_npu hands out only 32 different streams."""
    return npu.Stream()


class DecodeGraph:
    """Takes the place of `torch.cuda.CUDAGraph`."""

    def __init__(self) -> None:
        self.graph = npu.NPUGraph()
        self._tasks: list[tuple[Any, _Task]] = []
        self._workspaces: dict[tuple[Any, ...], Tensor] = {}

    def capture_attention(self, call: AttentionCall, lengths: StepLengths) -> tuple[Tensor, Tensor]:
        # Layers run in turn, so those of one shape share a workspace.
        shape = (call.operator, call.output_shape, call.arguments["key"].shape)
        if shape not in self._workspaces:
            self._workspaces[shape] = call.largest_workspace(_padded(lengths, call))
        # The pool outlives the graphs, and reuses what they do not hold for other layers and sizes.
        outputs = call.new_outputs()
        workspace, *targets = map(unowned, (self._workspaces[shape], *outputs))
        task = _Task(call.without_ownership(), lengths, workspace, targets, npu.ExternalEvent())
        stream = npu.current_stream()
        task.event.wait(stream)
        task.event.reset(stream)
        npu.graph_task_group_begin(stream)
        task.issue()
        self._tasks.append((npu.graph_task_group_end(stream), task))
        return outputs

    def end_capture(self) -> None:
        self._workspaces.clear()

    def replay(self) -> None:
        if self._tasks:  # sparse MLA reads its lengths from the device
            self._update_tasks()
        self.graph.replay()

    def _update_tasks(self) -> None:
        stream = _update_stream()
        # The host runs ahead, and the last replay may still be using these tasks and events.
        stream.wait_stream(npu.current_stream())
        with npu.stream(stream):
            for handle, task in self._tasks:
                npu.graph_task_update_begin(stream, handle)
                task.issue()
                npu.graph_task_update_end(stream)
                task.event.record(stream)


_CAPTURING: ContextVar[DecodeGraph | None] = ContextVar("capturing", default=None)


def attend(call: AttentionCall, lengths: StepLengths) -> tuple[Tensor, Tensor]:
    graph = _CAPTURING.get()
    return graph.capture_attention(call, lengths) if graph else call(lengths.current)


@contextlib.contextmanager
def capture(graph: DecodeGraph, pool: Any = None, stream: Any = None) -> Iterator[None]:
    """Takes the place of `torch.cuda.graph`. vLLM's record of the stream follows CUDA's alone."""
    token = _CAPTURING.set(graph)
    try:
        with npu.graph(graph.graph, pool=pool, stream=npu.current_stream()):
            yield
    finally:
        _CAPTURING.reset(token)
        graph.end_capture()


@contextlib.contextmanager
def capture_stream(device: torch.device, stream: Any = None) -> Iterator[GraphCaptureContext]:
    """Takes the place of vLLM's `graph_capture`."""
    stream = stream or npu.Stream(device)
    stream.wait_stream(npu.current_stream())
    with npu.stream(stream):
        yield GraphCaptureContext(stream)
    npu.current_stream().wait_stream(stream)
