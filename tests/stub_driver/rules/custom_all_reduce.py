"""vLLM's collectives through IPC memory, in `_C_custom_ar`. A group's handle is its size here."""

import torch

from tests.stub_driver.rules.checks import FLOATS, VECTOR_BYTES, require, typed

IPC_HANDLE_BYTES = 64
SIGNAL_BYTES = 4096
SOME_ADDRESS = 1 << 32  # of memory that only these operators would touch


def meta_size():
    return SIGNAL_BYTES


def allocate_shared_buffer_and_handle():
    return SOME_ADDRESS, torch.zeros(IPC_HANDLE_BYTES, dtype=torch.uint8, device="cpu")


def open_mem_handle(machine):
    require(machine.has_peer_access, "a peer's memory cannot be opened without peer access")
    return SOME_ADDRESS


def init_custom_ar(ipc_tensors, rank):
    ranks = len(ipc_tensors)
    require(ranks % 2 == 0 and ranks <= 16, f"no kernel has {ranks} ranks")
    require(0 <= rank < ranks, f"there is no rank {rank} of {ranks}")
    return ranks


def register_buffer(fa, ipc_tensors):
    require(len(ipc_tensors) == fa, "each rank needs a buffer")


def get_graph_buffer_ipc_meta():
    return [], []


def register_graph_buffers(fa, handles, offsets):
    require(len(handles) == len(offsets) == fa, "each rank needs its handles and offsets")


def dispose():
    pass


def free_shared_buffer():
    pass


def _check_exchange(inp, out, ranks, reg_buffer, reg_buffer_sz_bytes):
    require(ranks in (2, 4, 6, 8), f"no kernel has {ranks} ranks")
    typed(FLOATS, inp=inp)
    typed(inp.dtype, out=out)
    for name, x in (("inp", inp), ("out", out)):
        rest = x.untyped_storage().nbytes() - x.storage_offset() * x.element_size()
        require(x.is_contiguous() or rest == x.nbytes, f"{name} must have no gaps")
        require(x.nbytes % VECTOR_BYTES == 0, f"{name} must fill its loads")
    require(not reg_buffer or inp.nbytes <= reg_buffer_sz_bytes, "inp exceeds the buffer")


def all_reduce(fa, inp, out, reg_buffer, reg_buffer_sz_bytes):
    _check_exchange(inp, out, fa, reg_buffer, reg_buffer_sz_bytes)
    require(out.numel() == inp.numel(), "out must be as large as inp")


def custom_all_gather(fa, inp, out, reg_buffer, reg_buffer_sz_bytes):
    _check_exchange(inp, out, fa, reg_buffer, reg_buffer_sz_bytes)
    require(out.numel() == inp.numel() * fa, "out must hold every rank's inp")


def custom_reduce_scatter(fa, inp, out, reg_buffer, reg_buffer_sz_bytes):
    _check_exchange(inp, out, fa, reg_buffer, reg_buffer_sz_bytes)
    require(out.numel() * fa == inp.numel(), "out must be one rank's part of inp")
