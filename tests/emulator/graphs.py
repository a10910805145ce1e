"""Graph capture, task updates and replay.

A task is a name and a function of no arguments. The function holds device addresses and copies
of its host arguments, so a replay sees new device data and the old host values.
"""

import threading
from ctypes import POINTER, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field

import torch

from tests.emulator import counters
from tests.emulator.errors import ContractError, NotEmulatedError
from tests.emulator.runtime import implements, library


@dataclass
class _Span:
    """The tasks from `start` up to `stop` in a graph."""

    graph: list
    start: int
    stop: int | None = None


@dataclass
class _Update:
    stream: int
    group: _Span
    tasks: list = field(default_factory=list)


class _Open(threading.local):
    graph = None
    group = None
    update = None


_open = _Open()
# A handle is a position in one of these, from 1.
_graphs = []
_groups = []


def recording(stream=None):
    """The list that takes the tasks of this stream, or None if they run at once."""
    if _open.graph is None and _open.update is None:
        return None
    stream = stream or torch.npu.current_stream().npu_stream
    if _open.update and _open.update.stream == stream:
        return _open.update.tasks
    return _open.graph if library.emulator_add_step(stream) else None


def launch(name, task, stream=None):
    if (tasks := recording(stream)) is None:
        task()
    else:
        tasks.append((name, task))


@implements("aclmdlRICaptureBegin", c_void_p)
def _begin_capture(stream):
    if _open.graph is not None:
        raise NotEmulatedError("a capture inside another")
    _open.graph = []
    _graphs.append(_open.graph)
    library.emulator_set_capture(stream, len(_graphs))


@implements("aclmdlRICaptureEnd", c_void_p, POINTER(c_size_t))
def _end_capture(stream, handle):
    unjoined = library.emulator_unjoined()
    library.emulator_set_capture(stream, 0)
    handle[0] = len(_graphs)
    unfinished, _open.graph, _open.group = _open.group, None, None
    if unfinished:
        raise ContractError("the capture ended inside a task group")
    if unjoined:
        raise ContractError(
            f"{unjoined} stream(s) joined the capture and never rejoined the capturing stream "
            "[rt_error_codes.h, ACL_ERROR_RT_STREAM_UNJOINED]"
        )


@implements("aclmdlRIExecuteAsync", c_size_t)
def _replay(handle):
    counters.replays += 1
    for name, task in _graphs[handle - 1]:
        counters.replayed[name] += 1
        task()


@implements("aclmdlRICaptureTaskGrpBegin", c_void_p)
def _begin_group(stream):
    if _open.group or not library.emulator_is_captured(stream):
        raise ContractError("a task group needs a capturing stream with no open group")
    _open.group = _Span(_open.graph, len(_open.graph))


@implements("aclmdlRICaptureTaskGrpEnd", c_void_p, POINTER(c_size_t))
def _end_group(stream, handle):
    group, _open.group = _open.group, None
    if not group:
        raise ContractError("no task group is open")
    group.stop = len(group.graph)
    _groups.append(group)
    handle[0] = len(_groups)


@implements("aclmdlRICaptureTaskUpdateBegin", c_void_p, c_size_t)
def _begin_update(stream, handle):
    if _open.update or library.emulator_is_captured(stream):
        raise ContractError("an update needs a stream that is neither capturing nor updating")
    _open.update = _Update(stream, _groups[handle - 1])


@implements("aclmdlRICaptureTaskUpdateEnd", c_void_p)
def _end_update(stream):
    update, _open.update = _open.update, None
    if not update or update.stream != stream:
        raise ContractError("no update is open on this stream")
    graph, span = update.group.graph, slice(update.group.start, update.group.stop)
    old, new = ([name for name, _ in tasks] for tasks in (graph[span], update.tasks))
    if old != new:
        raise ContractError(f"an update must repeat the group's tasks {old}, but issued {new}")
    graph[span] = update.tasks
    counters.updates += 1


# An ExternalEvent is a word of device memory. `record` writes 1; `wait` waits for 1 and writes 0.
@implements("aclrtValueWrite", POINTER(c_uint64), c_uint64, c_uint32, c_void_p)
def _write_value(address, value, flags, stream):
    launch("event.write", lambda: address.__setitem__(0, value), stream)


@implements("aclrtValueWait", POINTER(c_uint64), c_uint64, c_uint32, c_void_p)
def _wait_for_value(address, value, flags, stream):
    def wait():
        if address[0] != value:
            raise ContractError("an ExternalEvent was not recorded; a card would wait for ever")

    launch("event.wait", wait, stream)
