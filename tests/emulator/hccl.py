"""HCCL's C interface, as hccl.h in the torch-npu wheel declares it.

torch_npu's real process group runs on top. A receive blocks the host, where a card would block
only the stream.
"""

import ctypes
import os
import threading
import uuid
from ctypes import POINTER, c_char, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass

import torch

from tests.emulator import chips, graphs, memory
from tests.emulator.errors import ContractError, NotEmulatedError
from tests.emulator.links import Links
from tests.emulator.runtime import implements

_DTYPES = {
    0: torch.int8,
    1: torch.int16,
    2: torch.int32,
    3: torch.float16,
    4: torch.float32,
    5: torch.int64,
    6: torch.uint64,
    7: torch.uint8,
    8: torch.uint16,
    9: torch.uint32,
    10: torch.float64,
    11: torch.bfloat16,
}
# hccl.h, HcclAllReduce: the other types can be moved but not reduced.
_REDUCIBLE = {_DTYPES[code] for code in (0, 1, 2, 3, 4, 5, 11)}
_REDUCTIONS = (torch.add, torch.mul, torch.maximum, torch.minimum)
_SIZES = POINTER(c_uint64)
_ON_310P = "vllm-ascend, patch_distributed.py"
_DEFAULT_BUFFER_MB = 200
_NOT_SET = 0xFFFFFFFF
COLLECTIVES, TOKEN_EXCHANGE = "collectives", "dispatch and combine"
_communicators = {}
_strdup = ctypes.CDLL(None).strdup
_strdup.restype = c_size_t


@dataclass
class Communicator:
    """`group` is torch's name for the process group. An `expansion_mode` of 0 is the default."""

    name: str
    links: Links
    group: str
    buffer_mb: int
    variable_mb: int
    expansion_mode: int
    use: str | None = None

    def use_for(self, use):
        if self.use not in (None, use):
            raise ContractError(
                f"a group for {TOKEN_EXCHANGE} can have no other use "
                "[npu_moe_distribute_dispatch_v2's page, Constraints]"
            )
        self.use = use


def communicators():
    """Those of this process. torch_npu makes one when a group is first used or asked its name."""
    return list(_communicators.values())


def named(name):
    return next((found for found in _communicators.values() if found.name == name), None)


class _Config(ctypes.Structure):
    """The start of HcclCommConfig."""

    _fields_ = (
        ("reserved", c_char * 24),
        ("buffer_mb", c_uint32),
        ("deterministic", c_uint32),
        ("group", c_char * 128),
        ("label", c_char * 128),
        ("expansion_mode", c_uint32),
    )


class _Item(ctypes.Structure):
    _fields_ = (
        ("is_receive", c_int),
        ("address", c_void_p),
        ("count", c_uint64),
        ("dtype", c_int),
        ("peer", c_uint32),
    )


class _Group(threading.local):
    """Between HcclGroupStart and HcclGroupEnd, receives wait until all sends are out."""

    depth = 0
    receives = ()


_group = _Group()


def _buffer(address, count, dtype):
    if dtype not in _DTYPES:
        raise NotEmulatedError(f"HCCL data type {dtype}")
    return memory.at(address, (count,), (1,), _DTYPES[dtype])


def _parts(links, address, count, dtype):
    """One of `count` elements for each rank, end to end."""
    return list(enumerate(_buffer(address, links.size * count, dtype).view(links.size, count)))


def _ragged_parts(links, address, counts, starts, dtype):
    spans = [(starts[rank], starts[rank] + counts[rank]) for rank in range(links.size)]
    whole = _buffer(address, max(stop for _, stop in spans), dtype)
    return [(rank, whole[start:stop]) for rank, (start, stop) in enumerate(spans)]


def _to_all(links, tensor):
    return [(rank, tensor) for rank in range(links.size)]


def _collective(name, *argument_types):
    """The function gets the links in place of the last two arguments, and returns the task."""

    def register(prepare):
        @implements(name, *argument_types, c_size_t, c_void_p)
        def call(*arguments):
            *rest, handle, stream = arguments
            _communicators[handle].use_for(COLLECTIVES)
            task = prepare(_communicators[handle].links, *rest)
            if _group.depth and prepare is _receive:
                _group.receives += ((f"hccl.{name}", task, stream),)
            else:
                graphs.launch(f"hccl.{name}", task, stream)

        return prepare

    return register


def _moving(links, kind, sends, receives):
    return lambda: links.exchange(kind, sends, receives)


def _reducing(links, kind, sends, result, operation):
    reduce = _REDUCTIONS[operation]
    no_product = reduce is torch.mul and result.dtype in (torch.bfloat16, torch.int16)
    if no_product or result.dtype not in _REDUCIBLE:
        raise ContractError(f"HCCL cannot {reduce.__name__} {result.dtype} (CANN, HcclAllReduce)")
    # The chip has no bfloat16 at all; the source is for int64.
    if chips.is_310p() and result.dtype in (torch.int64, torch.bfloat16):
        raise ContractError(f"a 310P cannot reduce {result.dtype} [{_ON_310P}]")

    def task():
        parts = result.new_empty(links.size, len(result))
        links.exchange(f"{kind} ({reduce.__name__})", sends, list(enumerate(parts)))
        for part in parts[1:]:
            reduce(parts[0], part, out=parts[0])
        result.copy_(parts[0])

    return task


@implements("HcclGetRootInfo", c_void_p)
def _name_communicator(root_info):
    name = f"hccl-{uuid.uuid4().hex}\0".encode()
    ctypes.memmove(root_info, name, len(name))


@implements("HcclCommInitRootInfo", c_uint32, c_char_p, c_uint32, POINTER(c_size_t))
def _join(size, name, rank, handle):
    _join_with_config(size, name, rank, [_Config(buffer_mb=_NOT_SET)], handle)


@implements(
    "HcclCommInitRootInfoConfig", c_uint32, c_char_p, c_uint32, POINTER(_Config), POINTER(c_size_t)
)
def _join_with_config(size, name, rank, config, handle):
    config = config[0]
    variable_mb = int(os.environ.get("HCCL_BUFFSIZE") or _DEFAULT_BUFFER_MB)
    handle[0] = _strdup(name)  # never freed: torch_npu may ask for the name once Python has gone
    _communicators[handle[0]] = Communicator(
        name.decode(),
        Links(name.decode(), size, rank),
        config.group.decode(),
        variable_mb if config.buffer_mb == _NOT_SET else config.buffer_mb,
        variable_mb,
        config.expansion_mode,
    )


@implements("pad_row", c_void_p, c_size_t, c_void_p, c_size_t)
def _pad_row(source, source_bytes, target, target_bytes):
    def task():
        ctypes.memset(target, 0, target_bytes)
        ctypes.memmove(target, source, source_bytes)

    graphs.launch("aten.constant_pad_nd", task)


@implements("HcclGroupStart")
def _start_group():
    _group.depth += 1


@implements("HcclGroupEnd")
def _end_group():
    _group.depth -= 1
    if not _group.depth:
        receives, _group.receives = _group.receives, ()
        for receive in receives:
            graphs.launch(*receive)


@_collective("HcclAllReduce", c_void_p, c_void_p, c_uint64, c_int, c_int)
def _all_reduce(links, source, target, count, dtype, operation):
    sends = _to_all(links, _buffer(source, count, dtype))
    return _reducing(links, "all-reduce", sends, _buffer(target, count, dtype), operation)


@_collective("HcclReduce", c_void_p, c_void_p, c_uint64, c_int, c_int, c_uint32)
def _reduce(links, source, target, count, dtype, operation, root):
    sends = _to_all(links, _buffer(source, count, dtype))
    result = _buffer(target if links.rank == root else None, count, dtype)
    return _reducing(links, f"reduce to {root}", sends, result, operation)


@_collective("HcclReduceScatter", c_void_p, c_void_p, c_uint64, c_int, c_int)
def _reduce_scatter(links, source, target, count, dtype, operation):
    sends = _parts(links, source, count, dtype)
    return _reducing(links, "reduce-scatter", sends, _buffer(target, count, dtype), operation)


@_collective("HcclReduceScatterV", c_void_p, _SIZES, _SIZES, c_void_p, c_uint64, c_int, c_int)
def _reduce_scatter_ragged(links, source, counts, starts, target, count, dtype, operation):
    sends = _ragged_parts(links, source, counts, starts, dtype)
    return _reducing(links, "reduce-scatter", sends, _buffer(target, count, dtype), operation)


@_collective("HcclAllGather", c_void_p, c_void_p, c_uint64, c_int)
def _all_gather(links, source, target, count, dtype):
    sends = _to_all(links, _buffer(source, count, dtype))
    return _moving(links, "all-gather", sends, _parts(links, target, count, dtype))


@_collective("HcclAllGatherV", c_void_p, c_uint64, c_void_p, _SIZES, _SIZES, c_int)
def _all_gather_ragged(links, source, count, target, counts, starts, dtype):
    sends = _to_all(links, _buffer(source, count, dtype))
    return _moving(links, "all-gather", sends, _ragged_parts(links, target, counts, starts, dtype))


@_collective("HcclAlltoAll", *(c_void_p, c_uint64, c_int) * 2)
def _all_to_all(links, *sides):
    return _moving(links, "all-to-all", _parts(links, *sides[:3]), _parts(links, *sides[3:]))


@_collective("HcclAlltoAllV", *(c_void_p, _SIZES, _SIZES, c_int) * 2)
def _all_to_all_ragged(links, *sides):
    sends, receives = _ragged_parts(links, *sides[:4]), _ragged_parts(links, *sides[4:])
    return _moving(links, "all-to-all", sends, receives)


@_collective("HcclBroadcast", c_void_p, c_uint64, c_int, c_uint32)
def _broadcast(links, address, count, dtype, root):
    if chips.is_310p():
        raise ContractError(f"a 310P cannot broadcast [{_ON_310P}]")
    tensor = _buffer(address, count, dtype)
    sends = _to_all(links, tensor) if links.rank == root else []
    return _moving(links, "broadcast", sends, [(root, tensor)])


@_collective("HcclSend", c_void_p, c_uint64, c_int, c_uint32)
def _send(links, address, count, dtype, peer):
    return _moving(links, "transfer", [(peer, _buffer(address, count, dtype))], [])


@_collective("HcclRecv", c_void_p, c_uint64, c_int, c_uint32)
def _receive(links, address, count, dtype, peer):
    return _moving(links, "transfer", [], [(peer, _buffer(address, count, dtype))])


@_collective("HcclBatchSendRecv", POINTER(_Item), c_uint32)
def _batch(links, items, count):
    sends, receives = [], []
    for item in items[:count]:
        side = receives if item.is_receive else sends
        side.append((item.peer, _buffer(item.address, item.count, item.dtype)))
    return _moving(links, "transfer", sends, receives)
