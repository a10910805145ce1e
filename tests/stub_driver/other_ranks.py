"""The seven ranks that are not there. Each says on the host what the first one says."""

import contextlib
import ctypes
import re
from types import SimpleNamespace
from unittest import mock

import torch
from torch import distributed
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)

from hwplugin.diagnostics.meta_device.stand_ins import FAKE_BACKEND
from tests.stub_driver.ledger import COLLECTIVE, is_meta
from tests.stub_driver.rules.checks import require

NCCL_VERSION = 23007
# The bytes of an element, by the number that nccl.h gives its type.
NCCL_ELEMENT_BYTES = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)


class MirrorStore(distributed.Store):
    """A key that ends in another rank's number holds what the first rank wrote."""

    def __init__(self):
        super().__init__()
        self.values = distributed.HashStore()

    @staticmethod
    def _own(key):
        return re.sub(r"/\d+$", "/0", key)

    def set(self, key, value):
        self.values.set(key, value)

    def add(self, key, amount):
        return self.values.add(key, amount)

    def get(self, key):
        return self.values.get(self._own(key))

    def check(self, keys):
        return self.values.check([self._own(key) for key in keys])

    def wait(self, keys, timeout=None):
        require(self.check(keys), f"nobody would ever write {keys}")


@contextlib.contextmanager
def process_groups():
    """torch's fake backend opens no socket, and fills a gather with copies of this rank's part."""
    init, new_group = distributed.init_process_group, distributed.new_group
    device_all_reduce, store = distributed.all_reduce, MirrorStore()

    last_sent = []

    def join(*, world_size, rank, **others):
        init(FAKE_BACKEND, store=store, rank=rank, world_size=world_size)

    def all_reduce(tensor, op=distributed.ReduceOp.SUM, group=None, **options):
        if is_meta(tensor) or op != distributed.ReduceOp.SUM:
            return device_all_reduce(tensor, op, group, **options)
        ranks = distributed.get_world_size(group)
        # Where each rank has a place of its own, each fills it.
        has_places = tensor.shape == (ranks,) and not tensor[1:].any()
        tensor.copy_(tensor[0].clone() if has_places else tensor * ranks)
        return None

    def broadcast_objects(objects, src=0, **options):
        if src == distributed.get_rank():
            last_sent[:] = objects
        else:
            objects[:] = last_sent

    with mock.patch.multiple(
        distributed,
        init_process_group=join,
        new_group=lambda ranks, **options: new_group(ranks),
        all_reduce=all_reduce,
        broadcast_object_list=broadcast_objects,
    ):
        yield


def nccl_library(ledger):
    """It is given addresses and counts, so it can only check that the memory is there."""

    def exchange(name, sent, sent_count, received, received_count, dtype):
        ledger.launch(COLLECTIVE, f"nccl::{name}")
        for buffer, count in ((sent, sent_count), (received, received_count)):
            with ledger.noting_refusals():
                is_there = ledger.memory.holds(buffer.value, count * NCCL_ELEMENT_BYTES[dtype])
                require(is_there, f"NCCL's {name} reaches beyond a buffer")

    def unique_id():
        from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId

        return ncclUniqueId()

    def all_reduce(sent, received, count, dtype, operation, ranks, stream):
        exchange("all_reduce", sent, count, received, count, dtype)

    def all_gather(sent, received, count, dtype, ranks, stream):
        exchange("all_gather", sent, count, received, count * ranks.value, dtype)

    def reduce_scatter(sent, received, count, dtype, operation, ranks, stream):
        exchange("reduce_scatter", sent, count * ranks.value, received, count, dtype)

    return SimpleNamespace(
        ncclGetRawVersion=lambda: NCCL_VERSION,
        ncclGetVersion=lambda: str(NCCL_VERSION),
        ncclGetUniqueId=unique_id,
        ncclCommInitRank=lambda ranks, unique_id, rank: ctypes.c_void_p(ranks),
        ncclCommAbort=lambda ranks: None,
        ncclAllReduce=all_reduce,
        ncclAllGather=all_gather,
        ncclReduceScatter=reduce_scatter,
    )


@contextlib.contextmanager
def symmetric_memory(machine, memory):
    from torch._C._distributed_c10d import _SymmetricMemory
    from torch.distributed import _symmetric_memory as library

    allocated = set()

    def empty(*size, dtype=None, device=None):
        tensor = torch.empty(*size, dtype=dtype, device=device)
        allocated.add(memory.start_of(tensor.untyped_storage()))
        return tensor

    def rendezvous(tensor, group):
        start = memory.start_of(tensor.untyped_storage())
        require(start in allocated, "only symmetric memory can be shared")
        require(machine.has_peer_access, "a peer's memory cannot be mapped without peer access")

        def get_buffer(rank, sizes, dtype, storage_offset=0):
            return (
                tensor.flatten()
                .view(dtype)[storage_offset:][: torch.Size(sizes).numel()]
                .view(sizes)
            )

        return SimpleNamespace(
            multicast_ptr=start if machine.has_multicast else 0,
            barrier=lambda *args, **kwargs: None,
            get_buffer=get_buffer,
        )

    with (
        mock.patch.multiple(library, empty=empty, rendezvous=rendezvous),
        mock.patch.object(
            _SymmetricMemory, "has_multicast_support", return_value=machine.has_multicast
        ),
    ):
        yield


@contextlib.contextmanager
def other_ranks(ledger, machine):
    from vllm.distributed.device_communicators import pynccl
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    library = nccl_library(ledger)
    with (
        process_groups(),
        symmetric_memory(machine, ledger.memory),
        mock.patch.object(pynccl, "NCCLLibrary", return_value=library),
        # It would wait for its readers.
        mock.patch.object(MessageQueue, "create_from_process_group", return_value=None),
    ):
        yield
