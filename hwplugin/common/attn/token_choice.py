"""How the ranks share the indexer's work, and all end with the same choice of tokens."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from vllm.distributed import GroupCoordinator, get_dcp_group, get_tp_group

from hwplugin.kernels.sparse.shapes import Rows, SparseKernels

MAX_GATHERED_CANDIDATES = 1 << 22  # of all shards, in one exchange
# A shard offers its candidates as int32 [OFFER_PARTS, rows, count]: scores, then positions.
OFFER_PARTS = 2


@dataclass(frozen=True)
class Scoring:
    """One indexer's inputs for a step, on one rank."""

    kernels: SparseKernels
    queries: Tensor
    weights: Tensor
    cache: Tensor
    rows: Rows

    def __getitem__(self, rows: slice) -> "Scoring":
        return replace(
            self, queries=self.queries[rows], weights=self.weights[rows], rows=self.rows[rows]
        )

    def choose(self, chosen: Tensor) -> None:
        """Score every row against this rank's shard, and merge with the other shards' choices."""
        count, shards = chosen.shape[1], self.rows.shard.ranks
        step = rows_per_exchange(shards, count)
        for first in range(0, len(self.rows), step):
            part, out = self[first : first + step], chosen[first : first + step]
            if shards == 1:
                part._choose_here(torch.empty_like(out, dtype=torch.float32), out)
                continue
            offer = out.new_empty(OFFER_PARTS, *out.shape)
            part.make_offer(offer)
            offers = gather_by_rank(get_dcp_group(), offer.flatten(0, 1))
            self.merge_offers(offers.unflatten(1, (OFFER_PARTS, -1)), out)

    def choose_in_turns(self, chosen: Tensor) -> None:
        """The same, with the TP ranks that hold the same keys taking turns at the rows.

        Turns, and not stretches, because later rows of a prompt have more keys to score.
        """
        group, shard = get_tp_group(), self.rows.shard
        holders = group.world_size // shard.ranks
        turn = group.rank_in_group // shard.ranks  # a DCP group's ranks are neighbours
        mine = self[turn::holders]
        rows, count = chosen.shape
        own = chosen.new_empty(-(-rows // group.world_size) * shard.ranks, count)
        mine.choose(own[: len(mine.rows)])
        # A DCP group's ranks now hold the same choices, so each sends only its part of them.
        everyones = group.all_gather(own.chunk(shard.ranks)[shard.rank], dim=0)
        chosen.copy_(everyones.view(holders, -1, count).transpose(0, 1).flatten(0, 1)[:rows])

    def make_offer(self, offer: Tensor) -> None:
        self._choose_here(offer[0].view(torch.float32), offer[1])

    def merge_offers(self, offers: Tensor, chosen: Tensor) -> None:
        """Each of the sequence's best tokens is among the best of its own shard."""
        scores, positions = offers.unbind(1)
        self.kernels.merge_choices(scores.view(torch.float32), positions, chosen.shape[1], chosen)

    def _choose_here(self, scores: Tensor, positions: Tensor) -> None:
        inputs = (self.queries, self.weights, self.cache, self.rows)
        self.kernels.choose_tokens(*inputs, positions.shape[1], out=(scores, positions))


def rows_per_exchange(shards: int, count: int) -> int:
    return max(1, MAX_GATHERED_CANDIDATES // (shards * count))


def gather_by_rank(group: GroupCoordinator, own: Tensor) -> Tensor:
    """[ranks, *own.shape]. Only the first dimension of `own` may depend on the step.

    With VLLM_USE_NCCL_SYMM_MEM, vLLM keeps a buffer for good for each shape of the others.
    """
    return group.all_gather(own, dim=0).unflatten(0, (group.world_size, -1))
