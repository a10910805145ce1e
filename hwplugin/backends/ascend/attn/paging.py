"""vLLM's cache and lengths, as the paged operators need them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hwplugin.backends.ascend.operators import contracts
from hwplugin.backends.ascend.operators.contracts import BLOCK_SIZE, blocks_read
from hwplugin.backends.ascend.operators.ops import Lengths


def split_cache(cache: Tensor, heads: int, first_dim: int) -> tuple[Tensor, Tensor]:
    """A layer's memory as two contiguous caches, each [blocks, 128, heads, dim].

    vLLM keeps key and value, or latent and rope, side by side. With a single cache group it never
    reads a block itself, and our KV transfer asks the layer. So the layout is the layer's choice.
    """
    blocks, second_dim = cache.shape[0], cache.shape[-1] - first_dim
    memory = cache.as_strided((cache.numel(),), (1,))
    first, second = memory.split([blocks * BLOCK_SIZE * heads * d for d in (first_dim, second_dim)])
    shape = (blocks, BLOCK_SIZE, heads)
    return first.view(*shape, first_dim), second.view(*shape, second_dim)


def interleave_cache(cache: Tensor, heads: int, dim: int) -> tuple[Tensor, Tensor]:
    """As `split_cache`, but every page keeps to its own memory, so cache groups may share it.

    Blocks of keys and of values take turns. The two caches overlap, one block apart, and only
    their even blocks are used.
    """
    blocks = cache.as_strided((cache.numel(),), (1,)).view(-1, BLOCK_SIZE, heads, dim)
    return blocks[:-1], blocks[1:]


def interleaved_slots(slots: Tensor) -> Tensor:
    return (2 * slots - slots % BLOCK_SIZE).clamp_(min=-1)


def interleaved_table(pages: Tensor, page_tokens: int) -> Tensor:
    """One of vLLM's pages may be several of the operator's blocks."""
    span = 2 * page_tokens // BLOCK_SIZE
    within = torch.arange(0, span, 2, dtype=pages.dtype, device=pages.device)
    return (pages[..., None] * span + within).flatten(1)


class StepLengths:
    """The lengths of the step in hand. A metadata builder keeps one, and its graphs read it.

    They are the host's upper bounds, which are exact for the target model. From its second draft
    on, a draft model also reads the tokens just rejected, which can only make a draft worse.
    """

    def __init__(self) -> None:
        self.current = Lengths((), ())
        self._for_graphs: dict[tuple[int, int, int], Lengths] = {}

    def set(self, query_ends: Sequence[int], keys: Sequence[int]) -> None:
        # An empty shard or a padding request reads one key, and its result is dropped.
        self.current = Lengths(query_ends, [max(1, count) for count in keys])
        self._for_graphs.clear()

    def for_graph(self, rows: int, queries: int, blocks: int) -> Lengths:
        sizes = (rows, queries, blocks)
        if sizes not in self._for_graphs:
            self._for_graphs[sizes] = _cut_to_one_call(self.for_decode(rows, queries), blocks)
        return self._for_graphs[sizes]

    def for_decode(self, rows: int, queries: int = 1) -> Lengths:
        """Every `queries` rows need a request, so a graph's padding gets some too."""
        requests = rows // queries
        keys = [max(queries, count) for count in self.current.keys[:requests]]
        keys += [queries] * (requests - len(keys))
        return Lengths(range(queries, rows + 1, queries), keys)


def _cut_to_one_call(lengths: Lengths, blocks: int) -> Lengths:
    """For a graph, whose attention cannot be several calls.

    The target model runs such a step eagerly, so only drafts lose keys here, and get worse.
    """
    most = contracts.MAX_DECODE_KEYS if lengths.needs_pieces() else max(lengths.keys)
    if sum(map(blocks_read, lengths.keys)) > blocks:
        most = min(most, blocks // len(lengths.keys) * BLOCK_SIZE)
    return Lengths(lengths.query_ends, [min(most, count) for count in lengths.keys])
