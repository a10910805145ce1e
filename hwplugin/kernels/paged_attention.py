"""Attention in plain torch, over a paged cache or over packed sequences, with no host sync.

Shapes come from lengths that the host already knows. Masks come from the device's lengths, so
the host's may be upper bounds.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn import functional

# Long prompts are cut into runs of queries. Each run skips the keys after it, and its mask and
# scores stay small.
MAX_TILE_QUERIES = 128
# Requests share a tile while it gathers at most this many keys, padding included.
MAX_TILE_KEYS = 16384
# Gathering this many keys of padding costs about as much as launching one more tile.
MAX_TILE_PADDING = 512
MAX_SCORE_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Tile:
    """Equally long runs of queries from several requests, attended as one dense batch."""

    rows: torch.Tensor | slice  # the queries' places in the batch, request by request
    slots: torch.Tensor  # [requests, keys], places in the cache
    bias: torch.Tensor  # [requests, 1, queries, keys], 0 where visible and -inf elsewhere
    _indices: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def vector_indices(self, kv_heads: int, heads: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Where keys and values lie in a cache seen as [slots x kv heads x 2, dim].

        They are [requests, kv heads, keys] and [requests x heads, keys], and serve every layer.
        """
        if (kv_heads, heads) not in self._indices:
            kv_head = torch.arange(kv_heads, device=self.slots.device)[:, None]
            keys = (self.slots[:, None] * kv_heads + kv_head) * 2
            values = (keys + 1).repeat_interleave(heads // kv_heads, dim=1).flatten(0, 1)
            self._indices[kv_heads, heads] = keys, values
        return self._indices[kv_heads, heads]


@dataclass(frozen=True)
class _Run:
    request: int
    first_row: int
    queries: int
    later_queries: int  # of the same request
    keys: int  # an upper bound


def plan_tiles(
    query_starts: Sequence[int],
    max_seq_lens: Sequence[int],
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    page_size: int,
    dtype: torch.dtype,
    window: int | None = None,
    row_lens: torch.Tensor | None = None,
) -> list[Tile]:
    """Plan one step of causal attention, once for all layers that share the block table.

    A request's queries are its last tokens. Each sees `window` keys at most, its own included.
    Where the cache holds only a shard, `row_lens` gives each query's number of visible keys.
    """
    runs = sorted(
        _runs(query_starts, max_seq_lens, window, is_shard=row_lens is not None),
        key=lambda run: (run.queries, -run.keys),
    )
    return [
        _build_tile(group, seq_lens, block_table, page_size, dtype, window, row_lens)
        for group in _group_runs(runs)
    ]


def _runs(
    query_starts: Sequence[int], max_seq_lens: Sequence[int], window: int | None, is_shard: bool
) -> Iterator[_Run]:
    for request, (start, end) in enumerate(itertools.pairwise(query_starts)):
        for first_row in range(start, end, MAX_TILE_QUERIES):
            queries = min(MAX_TILE_QUERIES, end - first_row)
            later_queries = 0 if is_shard else end - first_row - queries
            keys = max(1, max_seq_lens[request] - later_queries)
            if window is not None:
                keys = min(keys, window + queries - 1)
            yield _Run(request, first_row, queries, later_queries, keys)


def _group_runs(runs: Sequence[_Run]) -> Iterator[list[_Run]]:
    """Group runs that come longest first, so that a short request never pays for a long one."""
    group: list[_Run] = []
    padding = 0
    for run in runs:
        if group:
            padding += (group[0].keys - run.keys) * run.queries
            too_many_keys = group[0].keys * (len(group) + 1) > MAX_TILE_KEYS
            if run.queries != group[0].queries or padding > MAX_TILE_PADDING or too_many_keys:
                yield group
                group, padding = [], 0
        group.append(run)
    if group:
        yield group


def _build_tile(
    runs: Sequence[_Run],
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    page_size: int,
    dtype: torch.dtype,
    window: int | None,
    row_lens: torch.Tensor | None,
) -> Tile:
    device = seq_lens.device
    queries, keys = runs[0].queries, runs[0].keys
    table = torch.tensor([(run.request, run.first_row, run.later_queries) for run in runs])
    if device.type not in ("cpu", "meta"):  # a copy from pageable memory would wait for the device
        table = table.pin_memory()
    requests, first_rows, later_queries = table.to(device, non_blocking=True).T.unsqueeze(2)

    # Take the last `keys` positions that the run can see. Those before the first visible one
    # repeat it, so no slot is read that another request wrote and that might hold NaN.
    if row_lens is None:
        end = seq_lens[requests] - later_queries
        query_positions = end + torch.arange(-queries, 0, device=device)
    else:
        query_positions = row_lens[first_rows + torch.arange(queries, device=device)] - 1
        end = query_positions[:, -1:] + 1
    key_positions = end + torch.arange(-keys, 0, device=device)
    positions = key_positions.clamp(min=0)
    if window is not None:
        positions = positions.maximum(query_positions[:, :1] - window + 1)
    pages = block_table[requests, positions // page_size].long()

    distance = query_positions[:, None, :, None] - key_positions[:, None, None, :]
    hidden = (distance < 0) | (key_positions < 0)[:, None, None, :]
    if window is not None:
        hidden |= distance >= window
    rows: torch.Tensor | slice = slice(runs[0].first_row, runs[0].first_row + queries)
    if len(runs) > 1:
        rows = (first_rows + torch.arange(queries, device=device)).flatten()
    return Tile(
        rows=rows,
        slots=pages * page_size + positions % page_size,
        bias=torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf),
    )


def write_slots(cache_rows: torch.Tensor, slots: torch.Tensor, values: torch.Tensor) -> None:
    """Store a row for each slot. Padding (slot -1) lands in slot 0, in vLLM's null page."""
    cache_rows.index_copy_(0, slots.clamp(min=0), values[: slots.shape[0]])


def gather_slots(cache_rows: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    return cache_rows.index_select(0, slots.flatten()).unflatten(0, slots.shape)


def attend_one_query(
    query: torch.Tensor, cache_rows: torch.Tensor, tile: Tile, scale: float, soft_cap: float | None
) -> torch.Tensor:
    """Decode, where torch's fused attention has too few queries to be fast.

    Only the keys are gathered. An embedding bag sums the values where they lie.
    """
    requests, heads, dim = query.shape
    kv_heads = cache_rows.shape[1]
    vectors = cache_rows.view(-1, dim)
    key_indices, value_indices = tile.vector_indices(kv_heads, heads)
    keys = gather_slots(vectors, key_indices).float()
    scores = query.reshape(requests, kv_heads, -1, dim).float() @ keys.mT
    weights = _logits(scores, tile.bias, scale, soft_cap).softmax(-1)
    weights = weights.to(query.dtype).view_as(value_indices)
    attended = functional.embedding_bag(
        value_indices, vectors, per_sample_weights=weights, mode="sum"
    )
    return attended.view_as(query)


def attend_many_queries(
    query: torch.Tensor,
    cache_rows: torch.Tensor,
    tile: Tile,
    scale: float,
    soft_cap: float | None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """A head's sink is the logit of one more key, whose value is zero."""
    keys, values = gather_slots(cache_rows, tile.slots).transpose(1, 2).chunk(2, dim=-1)
    query = query.unflatten(0, (keys.shape[0], -1)).transpose(1, 2)
    if soft_cap or sinks is not None:
        scores = query.unflatten(1, (keys.shape[1], -1)).float() @ keys[:, :, None].float().mT
        logits = _logits(scores, tile.bias[:, :, None], scale, soft_cap)
        if sinks is not None:
            column = sinks.float().view(keys.shape[1], -1, 1, 1).expand(*logits.shape[:-1], 1)
            logits = torch.cat((logits, column), dim=-1)
        weights = logits.softmax(-1)[..., : keys.shape[2]]
        attended = (weights @ values[:, :, None].float()).flatten(1, 2).to(query.dtype)
    else:
        attended = functional.scaled_dot_product_attention(
            query, keys, values, tile.bias, scale=scale, enable_gqa=True
        )
    return attended.transpose(1, 2).flatten(0, 1)


def paged_attention(
    query: torch.Tensor,
    cache_rows: torch.Tensor,
    tiles: Sequence[Tile],
    scale: float,
    output: torch.Tensor,
    soft_cap: float | None = None,
    decode: Callable[..., torch.Tensor] = attend_one_query,
    sinks: torch.Tensor | None = None,
) -> None:
    """Grouped-query attention into `output`.

    query and output are [tokens, heads, dim]. cache_rows is [slots, kv heads, key + value].
    """
    for tile in tiles:
        arguments = (query[tile.rows], cache_rows, tile, scale, soft_cap)
        if tile.bias.shape[2] == 1 and sinks is None:
            output[tile.rows] = decode(*arguments)
        else:
            output[tile.rows] = attend_many_queries(*arguments, sinks)


def _logits(
    scores: torch.Tensor, bias: torch.Tensor, scale: float, soft_cap: float | None
) -> torch.Tensor:
    if soft_cap:
        scores, scale = (scores * (scale / soft_cap)).tanh(), soft_cap
    return bias.add(scores, alpha=scale)


def _softmax_with_lse(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A row with no visible key gets zero weights and an LSE of -inf."""
    lse = scores.logsumexp(-1, keepdim=True)
    weights = (scores - lse.clamp(min=torch.finfo(scores.dtype).min)).exp()
    return weights, lse.squeeze(-1)


def paged_mla_decode(
    query: torch.Tensor,
    cache_rows: torch.Tensor,
    tiles: Sequence[Tile],
    scale: float,
    latent_dim: int,
    cache_scale: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Absorbed MLA: every head attends to the same cached row, whose start is also the value.

    query is [rows, heads, latent + rope] and cache_rows is [slots, latent + rope].
    Returns the output [rows, heads, latent] and its float32 LSE [rows, heads].
    """
    rows, heads, _ = query.shape
    output = query.new_zeros(rows, heads, latent_dim)
    lse = query.new_full((rows, heads), -torch.inf, dtype=torch.float32)
    for tile in tiles:
        requests, _, queries, _ = tile.bias.shape
        cached = gather_slots(cache_rows, tile.slots).float()
        if cache_scale is not None:
            cached = cached * cache_scale
        # An empty request has no slot of its own to repeat, and what it read may be NaN.
        cached = cached.masked_fill_(tile.bias[:, :, -1].mT != 0, 0)
        scores = query[tile.rows].reshape(requests, queries * heads, -1).float() @ cached.mT
        scores = scores.unflatten(1, (queries, heads)) * scale + tile.bias.transpose(1, 2)
        weights, tile_lse = _softmax_with_lse(scores)
        attended = weights.flatten(1, 2) @ cached[..., :latent_dim]
        output[tile.rows] = attended.view(-1, heads, latent_dim).to(output.dtype)
        lse[tile.rows] = tile_lse.flatten(0, 1)
    return output, lse


def packed_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_lens: Sequence[int],
    key_lens: Sequence[int],
    scale: float,
    causal: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention over sequences that lie end to end, all as [tokens, heads, dim].

    Returns the output and its float32 LSE [heads, tokens]. Causal sequences have a key for
    each query.
    """
    tokens, heads, _ = query.shape
    output = query.new_zeros(tokens, heads, value.shape[-1])
    lse = query.new_full((heads, tokens), -torch.inf, dtype=torch.float32)
    query_spans = itertools.pairwise(itertools.accumulate(query_lens, initial=0))
    key_spans = itertools.pairwise(itertools.accumulate(key_lens, initial=0))
    for (start, end), (key_start, key_end) in zip(query_spans, key_spans, strict=True):
        if key_start == key_end:
            continue
        keys, values = (x[key_start:key_end].transpose(0, 1).float() for x in (key, value))
        step = max(1, min(MAX_TILE_QUERIES, MAX_SCORE_ELEMENTS // (heads * keys.shape[1])))
        for first in range(start, end, step):
            rows = slice(first, min(first + step, end))
            seen = rows.stop - start if causal else keys.shape[1]
            scores = query[rows].transpose(0, 1).float() @ keys[:, :seen].mT * scale
            if causal:
                later = scores.new_ones(scores.shape[1:], dtype=torch.bool).triu(first - start + 1)
                scores.masked_fill_(later, -torch.inf)
            weights, lse[:, rows] = _softmax_with_lse(scores)
            output[rows] = (weights @ values[:, :seen]).transpose(0, 1)
    return output, lse


def merge_by_lse(
    outputs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge attention over disjoint keys: outputs [tokens, heads, dim], LSEs [heads, tokens].

    A part whose LSE is infinite is empty, and may hold anything.
    """
    stacked = torch.stack(list(lses), dim=-1).float()
    weights, lse = _softmax_with_lse(stacked.masked_fill(stacked.isinf(), -torch.inf))
    weights = weights.transpose(0, 1)[:, :, None]
    parts = torch.stack(list(outputs), dim=-1)
    return torch.where(weights == 0, 0, parts * weights).sum(-1), lse
