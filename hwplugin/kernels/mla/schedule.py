"""How MLA decode divides a batch among a fixed number of workers, on the device.

The requests are laid end to end on a line of work units: a set-up charge, then one unit per tile
of keys. Each worker takes an equal stretch of the line. Every program works its own stretch out
from the lengths, which costs less than one more kernel launch would.
"""

import triton
import triton.language as tl

# Loading a request's queries and storing its output take about as long as this many keys.
SETUP_KEYS = tl.constexpr(64)
# Below this, writing and merging a partial result costs more than another worker saves.
MIN_QUOTA_KEYS = tl.constexpr(64)
SCAN_WIDTH = tl.constexpr(256)


@triton.jit
def _request_units(seq_len: tl.tensor, TILE_KEYS: tl.constexpr) -> tl.tensor:
    # An empty request keeps one tile, so that some worker writes its zeros.
    return SETUP_KEYS // TILE_KEYS + tl.maximum((seq_len + TILE_KEYS - 1) // TILE_KEYS, 1)


@triton.jit
def _scan_units(
    seq_lens: tl.tensor, base: tl.tensor, requests: tl.tensor, TILE_KEYS: tl.constexpr
) -> tl.tensor:
    index = base + tl.arange(0, SCAN_WIDTH)
    lengths = tl.load(seq_lens + index, mask=index < requests, other=0)
    return tl.where(index < requests, _request_units(lengths, TILE_KEYS), 0)


@triton.jit
def claim_stretch(
    seq_lens: tl.tensor,
    requests: tl.tensor,
    worker: tl.tensor,
    workers: tl.tensor,
    TILE_KEYS: tl.constexpr,
) -> tl.tuple:
    """Return the units per worker, this worker's range of requests, and the first one's origin.

    The range holds the requests that have a tile, and not just their set-up, in the stretch.
    """
    total = 0
    for base in range(0, requests, SCAN_WIDTH):
        total += tl.sum(_scan_units(seq_lens, base, requests, TILE_KEYS))
    quota = tl.maximum((total + workers - 1) // workers, MIN_QUOTA_KEYS // TILE_KEYS)

    first = 0
    end = 0
    origin = 0
    scanned = 0
    for base in range(0, requests, SCAN_WIDTH):
        units = _scan_units(seq_lens, base, requests, TILE_KEYS)
        ends = scanned + tl.cumsum(units, 0)
        finished = (units > 0) & (ends <= worker * quota)
        begun = (units > 0) & (ends - units + SETUP_KEYS // TILE_KEYS < (worker + 1) * quota)
        first += tl.sum(finished.to(tl.int32))
        end += tl.sum(begun.to(tl.int32))
        origin += tl.sum(tl.where(finished, units, 0))
        scanned += tl.sum(units)
    return quota, first, end, origin


@triton.jit
def cut_piece(
    seq_len: tl.tensor,
    origin: tl.tensor,
    worker: tl.tensor,
    quota: tl.tensor,
    TILE_KEYS: tl.constexpr,
) -> tl.tuple:
    """Return this worker's piece of a request.

    That is its key range, its rank among the request's pieces, the number of pieces, and the
    origin of the next request.
    """
    first_tile = origin + SETUP_KEYS // TILE_KEYS
    next_origin = origin + _request_units(seq_len, TILE_KEYS)
    start = tl.maximum(worker * quota - first_tile, 0) * TILE_KEYS
    stop = tl.minimum(
        (tl.minimum((worker + 1) * quota, next_origin) - first_tile) * TILE_KEYS, seq_len
    )
    first_worker = first_tile // quota
    pieces = (next_origin - 1) // quota - first_worker + 1
    return start, stop, worker - first_worker, pieces, next_origin


@triton.jit
def load_piece(
    seq_lens: tl.tensor,
    request: tl.tensor,
    origin: tl.tensor,
    worker: tl.tensor,
    quota: tl.tensor,
    TILE_KEYS: tl.constexpr,
) -> tl.tuple:
    """Return a zero that the compiler cannot see through, and the result of `cut_piece`.

    The loop over keys needs every register. So a kernel calls this both before and after that
    loop, and adds the zero to whatever the compiler would otherwise work out once and keep.
    """
    seq_len = tl.load(seq_lens + tl.cast(request, tl.uint32), volatile=True)
    zero = tl.minimum(seq_len, 0)
    return zero, cut_piece(seq_len, origin, worker + zero, quota, TILE_KEYS)


@triton.jit
def partial_slot(worker: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Only the two ends of a stretch can cut a request, so two slots per worker suffice."""
    return 2 * worker + (rank == 0).to(tl.int32)


@triton.jit(do_not_specialize=["requests"])
def count_keys_kernel(
    seq_lens: tl.tensor, requests: tl.tensor, counts: tl.tensor, TILE_KEYS: tl.constexpr
) -> None:
    """Walk the schedule as the attention kernel does, and store each worker's number of keys."""
    worker = tl.program_id(0)
    quota, first_request, end_request, origin = claim_stretch(
        seq_lens, requests, worker, tl.num_programs(0), TILE_KEYS
    )
    keys = 0
    for request in range(first_request, end_request):
        seq_len = tl.load(seq_lens + request)
        start, stop, _, _, origin = cut_piece(seq_len, origin, worker, quota, TILE_KEYS)
        keys += stop - start
    tl.store(counts + worker, keys)
