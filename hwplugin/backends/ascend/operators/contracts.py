"""What Huawei's fused operators take on A2 and A3. Each `against_*` gives a reason, or None.

The rules are from op-plugin's docs/zh/custom_APIs. torch_npu checks few of them itself.
"""

from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from hwplugin.hardware import ascend
from hwplugin.topology.models.converted import GROUP_UNIT

BLOCK_SIZE = ascend.BLOCK_SIZE
HALF_TYPES = (torch.bfloat16, torch.float16)
CACHE_TYPES = ("auto", "float16", "bfloat16")

LATENT_DIM, ROPE_DIM, PREFILL_HEAD_DIM = 512, 64, 128
GQA_HEAD_DIM = 128
# CANN takes more than the page says. A start-up check tries these.
OTHER_GQA_HEAD_DIMS = (64, 256)
MAX_DECODE_KEYS = ascend.MAX_CONTEXT
MAX_MASKED_MLA_QUERIES = 16
INT8_TILE, INT8_CACHE_BYTES = 128, 656
MAX_FUSED_SWIGLU_OUTPUTS = 10_240
PROLOG_RANKS, PROLOG_HEAD_DIMS = (1536, 2048), (128, 192)
PROLOG_HEADS = tuple(2**power for power in range(8))
MAX_QUERIES_PER_KV_HEAD = 64
MAX_ROW_ELEMENTS = 65_535
MAX_ROTARY_DIM, MAX_ROTARY_HEADS = 894, 999
MAX_GATED_EXPERTS, GROUP_ALIGNMENT = 2048, 32
MAX_LOCAL_EXPERTS = 1024
INT4_PER_WORD = 8
MAX_INDEX_HEADS, INDEX_DIM = 64, 128
TOP_KS = (*range(1, 2049), *range(3072, 8193, 1024))

Counts = TypeVar("Counts", int, NDArray[np.int32])


def blocks_read(keys: Counts) -> Counts:
    """Their sum over a call must not exceed the cache's blocks, though requests may share them."""
    return -(-keys // BLOCK_SIZE)


def against_gqa(
    heads: int, kv_heads: int, dim: int, window: int | None, soft_cap: float | None
) -> str | None:
    if dim not in (GQA_HEAD_DIM, *OTHER_GQA_HEAD_DIMS):
        return f"its head size is {dim}"
    if heads // kv_heads > MAX_QUERIES_PER_KV_HEAD or kv_heads * dim > MAX_ROW_ELEMENTS:
        return f"it has {heads} query heads for {kv_heads} key heads"
    if window is not None:
        return "it has a sliding window, which the operator ignores for a single query"
    return "it caps its logits" if soft_cap else None


def against_vision(dim: int, sequences: int, dtype: torch.dtype) -> str | None:
    """A narrower head is padded with zeros."""
    if dim > GQA_HEAD_DIM or dtype not in HALF_TYPES:
        return f"its heads have {dim} values of {dtype}"
    if sequences > ascend.MAX_REQUESTS:
        return f"a step has more than {ascend.MAX_REQUESTS} images or windows"
    return None


def against_mla_decode(head_size: int) -> str | None:
    if head_size != LATENT_DIM + ROPE_DIM:
        return f"it caches {head_size} values a token, not {LATENT_DIM} + {ROPE_DIM}"
    return None


def can_mask_mla_decode(queries: int, is_sharded: bool) -> bool:
    """The mask takes a request's queries to be its last keys, which those of a shard are not."""
    return queries <= MAX_MASKED_MLA_QUERIES and not is_sharded


def against_prolog(
    hidden: int, rank: int | None, heads: int, head_dim: int, dtype: torch.dtype
) -> str | None:
    if dtype != torch.bfloat16:
        return "it is not in bfloat16"
    if hidden not in ascend.PROLOG_HIDDEN_SIZES or rank not in PROLOG_RANKS:
        return f"its hidden size is {hidden} and its q_lora_rank {rank}"
    if heads not in PROLOG_HEADS or head_dim not in PROLOG_HEAD_DIMS:
        return f"a rank has {heads} heads of {head_dim}"
    return None


def against_mla_prefill(nope_dim: int, rope_dim: int, value_dim: int) -> str | None:
    if (nope_dim, rope_dim, value_dim) != (PREFILL_HEAD_DIM, ROPE_DIM, PREFILL_HEAD_DIM):
        return f"its heads have {nope_dim} + {rope_dim} key and {value_dim} value dimensions"
    return None


def against_sparse_mla(heads: int, dim: int, top_k: int, is_sharded: bool) -> str | None:
    if is_sharded:
        return "DCP needs scores and an LSE, which the operators do not give for a paged cache"
    if heads > MAX_INDEX_HEADS or dim != INDEX_DIM or top_k not in TOP_KS:
        return f"its indexer chooses {top_k} tokens with {heads} heads of {dim}"
    return None


def against_rotary(heads: int, dim: int, amplitude: float) -> str | None:
    if dim > MAX_ROTARY_DIM or heads > MAX_ROTARY_HEADS:
        return f"it rotates {heads} heads of {dim}"
    return "its cosines exceed 1" if amplitude > 1 else None


def against_int8_linear(inputs: int, outputs: int, is_mla_projection: bool) -> str | None:
    if max(inputs, outputs) > MAX_ROW_ELEMENTS:
        return f"it maps {inputs} values to {outputs}"
    # Decode keeps that weight wide anyway.
    return "vLLM would cast the input of MLA's kv_b_proj to int8" if is_mla_projection else None


def against_int4(outputs: int, group: int) -> str | None:
    if outputs % INT4_PER_WORD:
        return f"its sizes are no multiple of {INT4_PER_WORD}"
    if group % GROUP_UNIT:
        return f"a scale would serve {group} inputs, which is no multiple of {GROUP_UNIT}"
    return None


def against_gating(
    experts: int, groups: int, scoring: str, has_bias: bool, renormalize: bool
) -> str | None:
    size = experts // groups
    if size <= 2 or -(-size // GROUP_ALIGNMENT) * GROUP_ALIGNMENT * groups > MAX_GATED_EXPERTS:
        return f"it has {groups} group(s) of {size} experts"
    if scoring == "sigmoid":
        return None if renormalize else "its sigmoid scores are not renormalised"
    return "its softmax scores have a bias" if has_bias else None
