"""The pack and merge steps of the DCP merges in plain torch, with no host sync."""

import torch
from torch.nn import functional

from hwplugin.kernels.dcp.partials import Partials
from hwplugin.kernels.ragged import count_reached


def pack(partials: Partials, values: torch.Tensor | None, lses: torch.Tensor) -> None:
    lse = partials.lse.T.float().nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    if not partials.natural_log:
        lse *= partials.lse_scale
    if (starts := partials.query_starts) is not None and partials.seq_lens is not None:
        tokens = torch.arange(lse.shape[1], dtype=starts.dtype, device=starts.device)
        # Padding rows fall to a further request, which has no keys.
        keys = functional.pad(partials.seq_lens, (1, 1))
        lse.masked_fill_(keys[count_reached(starts, tokens)] == 0, -torch.inf)
    lses.copy_(lse)
    if values is not None:
        values.copy_(partials.values.transpose(0, 1))


def merge(values: torch.Tensor, lses: torch.Tensor, out: torch.Tensor, first_rank: int = 0) -> None:
    # A row that is empty on every rank gets NaN weights, which are not above 0 either.
    weights = lses.softmax(0)[first_rank : first_rank + values.shape[0], ..., None]
    out.copy_(torch.where(weights > 0, values * weights, 0).sum(0))
