"""Torch forms of the CUDA and Triton operators that vLLM's MLA layer calls around attention."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from hwplugin.kernels.paged_attention import gather_slots, merge_by_lse, write_slots
from hwplugin.kernels.ragged import count_reached
from hwplugin.kernels.sparse.shapes import E4M3_MAX
from hwplugin.kernels.sparse.torch_ops import E4M3, pack_latents
from hwplugin.portable.runner_kernels import TorchKernel

# [pages, page size, width], whole or with the latent and the rope apart.
Cache = Tensor | tuple[Tensor, Tensor]


def _is_fp8(kv_cache_dtype: str) -> bool:
    return kv_cache_dtype.startswith("fp8")


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    rows = torch.cat((kv_c, k_pe), dim=-1)
    if kv_cache_dtype == "fp8_ds_mla":
        rows = pack_latents(kv_c, k_pe)
    elif _is_fp8(kv_cache_dtype):
        rows = (rows.float() / scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3).view(torch.uint8)
        kv_cache = kv_cache.view(torch.uint8)
    write_slots(kv_cache.view(-1, kv_cache.shape[-1]), slot_mapping, rows)


def gather_and_maybe_dequant_cache(
    src_cache: Cache,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    token_to_seq: Tensor,
    num_tokens: int,
    kv_cache_dtype: str,
    scale: Any,
    seq_starts: Tensor | None = None,
) -> None:
    """Copy each request's context, from `seq_starts` on, end to end into `dst`."""
    parts = (src_cache,) if isinstance(src_cache, Tensor) else src_cache
    page_size = parts[0].shape[1]
    requests = token_to_seq[:num_tokens]
    positions = torch.arange(num_tokens, device=dst.device) - cu_seq_lens[requests]
    if seq_starts is not None:
        positions += seq_starts[requests]
    slots = block_table[requests, positions // page_size].long() * page_size + positions % page_size
    targets = dst[:num_tokens].split([part.shape[2] for part in parts], dim=1)
    for part, target in zip(parts, targets, strict=True):
        rows = gather_slots(part.view(-1, part.shape[2]), slots)
        target.copy_(rows.view(E4M3).float() * scale if _is_fp8(kv_cache_dtype) else rows)


def cp_gather_cache(
    src_cache: Cache,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
) -> None:
    """The same for a cache that needs no scale, into a `dst` that has no row to spare."""
    tokens = torch.arange(dst.shape[0], dtype=cu_seq_lens.dtype, device=dst.device)
    requests = count_reached(cu_seq_lens[1:batch_size], tokens)
    gather_and_maybe_dequant_cache(
        src_cache, dst, block_table, cu_seq_lens, requests, len(tokens), "auto", None, seq_starts
    )


def merge_attn_states(
    output: Tensor,
    output_lse: Tensor | None,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    *strides_and_options: Any,
) -> None:
    """The options are for fp8 outputs and for partly cached batches. MLA layers use neither."""
    merged, lse = merge_by_lse((prefix_output, suffix_output), (prefix_lse, suffix_lse))
    output.copy_(merged)
    if output_lse is not None:
        output_lse.copy_(lse)


KERNEL_OVERRIDES: Mapping[str, TorchKernel] = MappingProxyType(
    {
        "vllm.v1.attention.ops.triton_merge_attn_states.merge_attn_states_kernel": TorchKernel(
            merge_attn_states
        )
    }
)
