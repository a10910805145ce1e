"""The tokens that come before a row of logits: the committed ones, then this step's drafts."""

from typing import NamedTuple

import torch
from torch import Tensor

from hwplugin.portable.runner_kernels.indexing import arange_like, read_clamped

NO_TOKEN = -1


def draft_tokens(input_ids: Tensor, distances: Tensor) -> Tensor:
    """The input `distances` rows up, 1 being the row's own. Only drafts are meaningful."""
    rows = arange_like(distances, len(distances)).unsqueeze(1)
    return input_ids[(rows - distances + 1).clamp(0, len(input_ids) - 1)]


class History(NamedTuple):
    all_token_ids: Tensor
    # The rest have one entry for each row of logits.
    states: Tensor
    input_ids: Tensor
    num_committed: Tensor
    num_drafts: Tensor

    @property
    def lengths(self) -> Tensor:
        return (self.num_committed + self.num_drafts).unsqueeze(1)

    def look_back(self, distances: Tensor, first_position: Tensor | int = 0) -> Tensor:
        """The tokens `distances` before the one being sampled; NO_TOKEN before `first_position`."""
        positions = self.lengths - distances
        tokens = torch.where(
            distances <= self.num_drafts.unsqueeze(1),
            draft_tokens(self.input_ids, distances.expand_as(positions)),
            read_clamped(self.all_token_ids, self.states.unsqueeze(1), positions),
        )
        return torch.where(positions >= first_position, tokens, NO_TOKEN)
