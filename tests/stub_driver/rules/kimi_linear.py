"""Kimi-K3's linear attention: FlashKDA for prefill, and a fused decode step in `_C`."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    aligned,
    contiguous,
    dense_rows,
    exactly,
    needs_hopper,
    require,
    shaped,
    typed,
)

DIM = 128
STATES = (torch.bfloat16, torch.float32)
PROJECTIONS = 3  # queries, keys and values


def fwd(
    q,
    k,
    v,
    g,
    beta,
    out,
    workspace,
    A_log,
    dt_bias,
    cu_seqlens,
    initial_state,
    final_state,
    machine,
):
    needs_hopper(machine)
    shaped((1, ANY, ANY, DIM), q=q)
    heads = q.shape[2]
    typed(torch.bfloat16, q=q, k=k, v=v, beta=beta)
    shaped(q.shape, k=k, v=v)
    contiguous(token_of_q=q[0, 0], token_of_k=k[0, 0], token_of_v=v[0, 0], workspace=workspace)
    aligned(q=q, k=k, v=v)
    exactly(torch.bfloat16, q.shape, g=g, out=out)
    shaped(q.shape[:3], beta=beta)
    exactly(torch.float32, (heads,), A_log=A_log)
    exactly(torch.float32, (heads, DIM), dt_bias=dt_bias)
    exactly(torch.int32, (ANY,), cu_seqlens=cu_seqlens)
    require(len(cu_seqlens) > 1, "there must be a request")
    shape = (len(cu_seqlens) - 1, heads, DIM, DIM)
    exactly(STATES, shape, initial_state=initial_state, final_state=final_state)


def fused_kda_decode(x, raw_g, state_indices, state, out, output_gate, norm_weight):
    typed(STATES, state=state)
    shaped((ANY, ANY, DIM, DIM), state=state)
    contiguous(slot=state[0])
    tokens, heads = len(x), state.shape[1]
    typed(torch.bfloat16, x=x, output_gate=output_gate)
    shaped((tokens, PROJECTIONS * heads * DIM), x=x)
    dense_rows(x=x, output_gate=output_gate)
    exactly(torch.bfloat16, (1, tokens, heads, DIM), raw_g=raw_g, out=out)
    exactly(torch.int32, (tokens,), state_indices=state_indices)
    require((output_gate is None) == (norm_weight is None), "output_gate goes with norm_weight")
    exactly(torch.float32, (DIM,), norm_weight=norm_weight)
