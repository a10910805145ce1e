"""MLA decode in plain float32 torch: the oracle for the Triton kernel."""

import torch

from hwplugin.kernels.mla.shapes import FP8_DTYPES, decode_shape


def mla_decode_reference(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
    *,
    cache_scale: torch.Tensor | None = None,
    causal: bool = True,
    row_lens: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """What `mla_decode` computes. It reads the lengths on the host, so it is not for serving."""
    shape = decode_shape(q_latent, q_rope, cache, block_table, seq_lens, cache_scale, row_lens)
    device = q_latent.device
    queries = torch.cat([q_latent, q_rope], dim=-1).float()
    out = torch.zeros(q_latent.shape, dtype=torch.float32, device=device)
    lse = torch.full(q_latent.shape[:2], -torch.inf, dtype=torch.float32, device=device)

    for request, seq_len in enumerate(seq_lens.tolist()):
        keys = _read_keys(cache, block_table[request], seq_len, cache_scale)
        for token in range(shape.query_len):
            row = request * shape.query_len + token
            if row_lens is not None:
                visible = int(row_lens[row])
            else:
                visible = seq_len - (shape.query_len - 1 - token if causal else 0)
            if visible > 0:
                scores = queries[row] @ keys[:visible].T * scale
                out[row] = scores.softmax(dim=-1) @ keys[:visible, : shape.latent_dim]
                lse[row] = scores.logsumexp(dim=-1)
    return out.to(q_latent.dtype), lse


def _read_keys(
    cache: torch.Tensor, pages: torch.Tensor, count: int, cache_scale: torch.Tensor | None
) -> torch.Tensor:
    positions = torch.arange(count, device=cache.device)
    slots = pages[positions // cache.shape[1]].long(), positions % cache.shape[1]
    if cache.dtype not in FP8_DTYPES:
        return cache[slots].float()
    assert cache_scale is not None
    return cache.view(torch.uint8)[slots].view(torch.float8_e4m3fn).float() * cache_scale.view(())
