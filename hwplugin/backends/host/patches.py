"""What host puts into vLLM. Its runner uses torch's streams and events, and a CPU has none."""

from functools import partial

from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import OPAQUE, Installs, Patch, Phase, Registration

_HOST = frozenset({Backend.HOST})
_STREAMS = "hwplugin.backends.host.streams"
_stream_patch = partial(
    Patch,
    phase=Phase.WORKER,
    backends=_HOST,
    removable_when="vLLM's runner asks the platform for its streams and events.",
)

PATCHES = (
    _stream_patch(
        name="event",
        target="torch:Event",
        replacement=f"{_STREAMS}:Event",
        signature=OPAQUE,
        reason="The runner records an event after each copy of the outputs.",
    ),
    _stream_patch(
        name="stream",
        target="torch:Stream",
        replacement=f"{_STREAMS}:Stream",
        signature=OPAQUE,
        reason="The runner copies outputs on a stream of their own.",
    ),
    _stream_patch(
        name="set-stream",
        target="torch.accelerator:set_stream",
        replacement=f"{_STREAMS}:do_nothing",
        signature="(stream)",
        reason="The runner switches to its copy stream in every step.",
    ),
    _stream_patch(
        name="current-stream",
        target="torch.accelerator:current_stream",
        replacement=f"{_STREAMS}:Stream",
        signature="(device)",
        reason="EPLB waits for it before it moves experts.",
    ),
    _stream_patch(
        name="synchronize",
        target="torch.accelerator:synchronize",
        replacement=f"{_STREAMS}:do_nothing",
        signature="(device)",
        reason="Warm-up and shutdown call it, and it raises without a driver.",
    ),
    _stream_patch(
        name="cuda-stream",
        target="torch.cuda:Stream",
        replacement=f"{_STREAMS}:Stream",
        signature="(device, priority, kwargs)",
        reason="Structured output and pipeline parallelism each create one.",
    ),
    _stream_patch(
        name="cuda-current-stream",
        target="torch.cuda:current_stream",
        replacement=f"{_STREAMS}:Stream",
        signature="(device)",
        reason="The runner asks it for the main stream.",
    ),
    _stream_patch(
        name="cuda-stream-context",
        target="torch.cuda:stream",
        replacement="contextlib:nullcontext",
        signature="(stream)",
        reason="Structured output and pipeline parallelism copy inside this context.",
    ),
    _stream_patch(
        name="record-stream",
        target="torch:Tensor.record_stream",
        replacement=f"{_STREAMS}:do_nothing",
        signature=OPAQUE,
        reason="Pipeline parallelism ties tensors to its stream, which CPU tensors refuse.",
    ),
)

HOST_ATTENTION = Registration(
    "HWPLUGIN_HOST_ATTN", "hwplugin.backends.host.attention.HostAttentionBackend", _HOST
)
_EXPERTS = Registration(
    "UnquantizedFusedMoEMethod", "hwplugin.backends.host.moe.HostMoEMethod", _HOST
)

INSTALLS = Installs(patches=PATCHES, attention_backends=(HOST_ATTENTION,), layers=(_EXPERTS,))
