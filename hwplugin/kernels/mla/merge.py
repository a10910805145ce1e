"""The second kernel of MLA decode: it joins the pieces of requests that several workers shared.

Each worker leaves a note on the request that it continued. The merge has one program per worker
and query, so a request that was cut into many pieces has many programs to merge it.
"""

import triton
import triton.language as tl

from hwplugin.kernels.mla.schedule import cut_piece, partial_slot
from hwplugin.kernels.mla.softmax import LN_2, NO_SCORE, normalizer

# A note is (rank, pieces, request); rank 0 says that the worker continued nothing.
NOTE_FIELDS = tl.constexpr(3)
# Up to this many pieces, one program merges a query. Beyond it, this many divide the columns.
FAN_OUT = tl.constexpr(8)
# Values loaded at once. Few registers let many programs, most of them idle, pass quickly.
STEP_VALUES = tl.constexpr(2048)


@triton.jit
def write_note(
    notes: tl.tensor,
    seq_lens: tl.tensor,
    request: tl.tensor,
    end_request: tl.tensor,
    origin: tl.tensor,
    worker: tl.tensor,
    quota: tl.tensor,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Describe a worker's first piece, the only one that can continue a request."""
    busy = request < end_request
    seq_len = tl.load(seq_lens + request, mask=busy, other=0)
    _, _, rank, pieces, _ = cut_piece(seq_len, origin, worker, quota, TILE_KEYS)
    note = notes + worker * NOTE_FIELDS
    tl.store(note, tl.where(busy, rank, 0))
    tl.store(note + 1, pieces)
    tl.store(note + 2, request)


@triton.jit
def _merge_columns(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    first_worker: tl.tensor,
    pieces: tl.tensor,
    first_column: tl.tensor,
    LATENT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Store some columns of one query's output, and return its natural LSE."""
    PIECES: tl.constexpr = STEP_VALUES // COLUMNS
    query = tl.program_id(0)
    queries = tl.num_programs(0)
    columns = first_column + tl.arange(0, COLUMNS)
    peak = tl.full([], NO_SCORE, tl.float32)
    total = tl.full([], 0.0, tl.float32)
    merged = tl.full([COLUMNS], 0.0, tl.float32)
    for base in range(0, pieces, PIECES):
        rank = base + tl.arange(0, PIECES)
        present = rank < pieces
        entry = partial_slot(first_worker + rank, rank) * queries + query
        piece_lse = tl.load(partial_lse + entry, mask=present, other=float("-inf"))
        piece_out = tl.load(
            partial_out + entry[:, None] * LATENT + columns[None, :],
            mask=present[:, None],
            other=0.0,
        )
        new_peak = tl.maximum(peak, tl.max(piece_lse))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(piece_lse - new_peak)
        total = total * decay + tl.sum(weights)
        merged = merged * decay + tl.sum(piece_out * weights[:, None], 0)
        peak = new_peak
    inverse, log2_sum = normalizer(peak, total)
    tl.store(out + columns, merged * inverse)
    return log2_sum * LN_2


@triton.jit
def mla_merge_kernel(
    notes: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    LATENT: tl.constexpr,
    query_stride: tl.tensor = None,
    request_stride: tl.tensor = None,
) -> None:
    """Grid: (queries of a request, workers after the first).

    The output is [requests, queries, latent]. Without a `query_stride` it is contiguous. With that
    alone, it is stored query-major.
    """
    worker = tl.program_id(1) + 1
    note = notes + worker * NOTE_FIELDS
    rank = tl.load(note)
    pieces = tl.load(note + 1)
    request = tl.load(note + 2)
    if (rank == 0) | (rank > tl.where(pieces > FAN_OUT, FAN_OUT, 1)):
        return

    entry = request.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    if query_stride is None:
        out += entry * LATENT
    else:
        out += request.to(tl.int64) * (LATENT if request_stride is None else request_stride)
        out += tl.program_id(0).to(tl.int64) * query_stride
    first = worker - rank
    if pieces > FAN_OUT:
        WIDTH: tl.constexpr = LATENT // FAN_OUT
        column = (rank - 1) * WIDTH
        merged_lse = _merge_columns(
            partial_out, partial_lse, out, first, pieces, column, LATENT, WIDTH
        )
    else:
        merged_lse = _merge_columns(partial_out, partial_lse, out, first, pieces, 0, LATENT, LATENT)
    tl.store(lse + entry, merged_lse, mask=rank == 1)
