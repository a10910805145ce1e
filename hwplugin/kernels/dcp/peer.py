"""The binding of the peer merge, whose protocol is in csrc/peer_protocol.h."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_void_p

import torch

from hwplugin.errors import BadInputError, CommunicationError, UnsupportedError
from hwplugin.kernels import native
from hwplugin.kernels.dcp.partials import Partials
from hwplugin.topology.checks.merges import PEER_MAX_RANKS

MAX_RANKS = PEER_MAX_RANKS
HANDLE_BYTES = 128
# A batch that is larger takes several rounds.
SLOT_BYTES = 16 * 1024 * 1024
DIM_MULTIPLE = 16
VECTOR_BYTES = 16
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ROW_TOO_LARGE = -4
_USE_A2A = "Set HWPLUGIN_DCP_MERGE=a2a."
_Strides = c_int64 * 2


class _Call(ctypes.Structure):
    _fields_ = (
        ("pools", c_void_p * MAX_RANKS),
        *((name, c_int64) for name in ("world", "rank", "slot_bytes", "timeout_ms")),
        *((name, c_void_p) for name in ("partial", "lse", "out")),
        *((name, c_int64) for name in ("tokens", "heads", "dim")),
        *((name, _Strides) for name in ("partial_strides", "lse_strides", "out_strides")),
        ("lse_scale", c_float),
        ("seq_lens", c_void_p),
        ("query_starts", c_void_p),
        ("requests", c_int64),
    )


def dtype_flag(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise UnsupportedError(f"The peer merge has no {dtype} form.", _USE_A2A)
    return f"-D{str(dtype).removeprefix('torch.').upper()}"


def host_library(dtype: torch.dtype) -> ctypes.CDLL:
    return native.load(native.gcc(), "peer_host.c", [dtype_flag(dtype)])


def cuda_library(dtype: torch.dtype, capabilities: Sequence[int]) -> ctypes.CDLL:
    return native.load(native.nvcc(capabilities), "peer_cuda.cu", [dtype_flag(dtype)])


class PeerPools:
    """This rank's pool and, after `attach`, the others'. All ranks must make the same calls."""

    def __init__(
        self,
        library: ctypes.CDLL,
        dtype: torch.dtype,
        device: torch.device,
        rank: int,
        world: int,
        timeout_seconds: float,
        slot_bytes: int = SLOT_BYTES,
    ) -> None:
        if world > MAX_RANKS:
            raise UnsupportedError(
                f"The peer merge takes at most {MAX_RANKS} ranks, not {world}.", _USE_A2A
            )
        if not 0 <= rank < world or slot_bytes <= 0 or slot_bytes % VECTOR_BYTES:
            raise BadInputError(
                f"The peer merge got rank {rank} of {world}, and slots of {slot_bytes} bytes.",
                f"Pass a rank of the group, and a positive multiple of {VECTOR_BYTES} bytes.",
            )
        for function in (library.peer_create, library.peer_attach):
            function.argtypes = (c_int64, c_int, POINTER(c_void_p), c_char_p)
        library.peer_release.argtypes = (c_int64, c_void_p, c_char_p)
        library.peer_merge.argtypes = (POINTER(_Call), c_void_p)
        library.peer_describe.restype = c_char_p
        self._library, self._dtype, self._device = library, dtype, _as_on_tensors(device)
        self._call = _Call(
            world=world, rank=rank, slot_bytes=slot_bytes, timeout_ms=round(timeout_seconds * 1000)
        )
        self._is_attached = False
        handle = ctypes.create_string_buffer(HANDLE_BYTES)
        self._map(library.peer_create, rank, handle)
        self.handle = handle.raw

    def attach(self, handles: Sequence[bytes]) -> None:
        call = self._call
        if [len(handle) for handle in handles] != [HANDLE_BYTES] * call.world:
            raise BadInputError(
                f"These {len(handles)} handles are not those of {call.world} ranks' pools.",
                "Pass every rank's handle, in order.",
            )
        if [rank for rank, pool in enumerate(call.pools) if pool] != [call.rank]:
            raise BadInputError("Pools are attached once, before they close.", "Make new ones.")
        for rank, handle in enumerate(handles):
            if rank != call.rank:
                self._map(self._library.peer_attach, rank, handle)
        self._is_attached = True

    def close(self) -> None:
        """On CUDA, only once no rank is merging."""
        call, self._is_attached = self._call, False
        for rank, pool in enumerate(call.pools):
            if pool:
                own_handle = self.handle if rank == call.rank else None
                self._library.peer_release(call.slot_bytes, pool, own_handle)
                call.pools[rank] = None

    def merge(self, partials: Partials, out: torch.Tensor) -> None:
        """Merge every rank's partials for this rank's heads into `out` [tokens, heads, dim]."""
        values, lse, call = partials.values, partials.lse.float(), self._call
        self._check(partials, out)
        call.tokens, call.heads, call.dim = values.shape
        call.partial, call.partial_strides = values.data_ptr(), values.stride()[:2]
        call.lse, call.lse_strides = lse.data_ptr(), lse.stride()
        call.out, call.out_strides = out.data_ptr(), out.stride()[:2]
        call.lse_scale = partials.lse_scale
        call.query_starts = None
        if partials.seq_lens is not None and partials.query_starts is not None:
            lens = partials.seq_lens.int().contiguous()
            starts = partials.query_starts.int().contiguous()
            call.seq_lens, call.query_starts = lens.data_ptr(), starts.data_ptr()
            call.requests = lens.shape[0]
        stream = torch.cuda.current_stream(self._device).cuda_stream if values.is_cuda else None
        status = self._library.peer_merge(call, stream)
        if status == _ROW_TOO_LARGE:
            raise UnsupportedError(f"In the peer merge, {self._describe(status)}.", _USE_A2A)
        if status:
            raise CommunicationError(
                f"The peer merge failed on rank {call.rank}: {self._describe(status)}.",
                "See the other ranks' logs. HWPLUGIN_RANK_TIMEOUT sets how long a rank waits.",
            )

    def _check(self, partials: Partials, out: torch.Tensor) -> None:
        """C sees addresses alone, so what it assumes is checked here."""
        if not self._is_attached:
            raise BadInputError("The pools are not attached.", "Attach every rank's handle first.")
        values = partials.values
        tokens, heads, dim = values.shape
        lanes = VECTOR_BYTES // self._dtype.itemsize
        tensors = (values, partials.lse, out, partials.seq_lens, partials.query_starts)
        if (
            dim % DIM_MULTIPLE
            or not heads * dim
            or heads % self._call.world
            or out.shape != (tokens, heads // self._call.world, dim)
            or any(x is not None and x.device != self._device for x in tensors)
            or any(x.dtype != self._dtype or not _is_aligned(x, lanes) for x in (values, out))
        ):
            raise BadInputError(
                f"The peer merge of {self._call.world} ranks in {self._dtype} got {values.dtype} "
                f"[{tokens}, {heads}, {dim}] with strides {values.stride()} on {values.device}, "
                f"for an output of {tuple(out.shape)}.",
                f"It needs heads that divide among the ranks, a dim that is a multiple of "
                f"{DIM_MULTIPLE}, and rows aligned to {VECTOR_BYTES} bytes. {_USE_A2A}",
            )

    def _map(self, function: "ctypes._NamedFuncPointer", rank: int, handle: object) -> None:
        pool = c_void_p()
        if status := function(self._call.slot_bytes, self._device.index or 0, byref(pool), handle):
            raise UnsupportedError(
                f"The pool of rank {rank} could not be mapped: {self._describe(status)}.", _USE_A2A
            )
        self._call.pools[rank] = pool

    def _describe(self, status: int) -> str:
        return self._library.peer_describe(status).decode()


def _as_on_tensors(device: torch.device) -> torch.device:
    if device.type != "cuda":
        return torch.device(device.type)
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _is_aligned(tensor: torch.Tensor, lanes: int) -> bool:
    token_stride, head_stride, column_stride = tensor.stride()
    return column_stride == 1 and not (
        token_stride % lanes or head_stride % lanes or tensor.data_ptr() % VECTOR_BYTES
    )
