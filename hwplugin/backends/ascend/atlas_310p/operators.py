"""The operators that only a 310P uses. Those of attention are in ATB, Huawei's NNAL package."""

import ctypes
import functools
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from hwplugin.backends.ascend.operators.contracts import BLOCK_SIZE
from hwplugin.errors import InstallationError

ATB_LIBRARY = "libatb.so"
STRIP = 16  # the values of a row that lie together in a tile
MOST_HEAD_DIM = 128  # with blocks of 128 tokens
ROTARY_DIMS = (64, 128)
SWIGLU_ALIGNMENT = 32
_NZ = 29
_MASK_SIZE, _HIDDEN, _CAUSAL_PAGED = 2048, -10_000, 5
_RUNNING_TOTALS, _ONE_OUTPUT, _GROUPS_OF_ROWS = 0, 2, 0


class Caches(NamedTuple):
    keys: Tensor
    values: Tensor


class Requests(NamedTuple):
    block_table: Tensor
    lengths: Tensor  # on the device, so a graph needs no update
    queries: Tensor | None  # int32, on the host. None if each request has one.


def require_atb() -> None:
    """torch_npu would raise an OSError with no message, in the first step."""
    try:
        ctypes.CDLL(ATB_LIBRARY)
    except OSError as error:
        raise InstallationError(
            f"A 310P's attention needs Huawei's NNAL package, which does not load: {error}.",
            "Install NNAL, and run `source set_env.sh` from its atb folder.",
        ) from None


def new_cache(blocks: int, row: int, device: torch.device) -> Tensor:
    """`row` is the values of one token, over all its heads."""
    torch_npu.npu.config.allow_internal_format = True
    shape = (blocks, row // STRIP, BLOCK_SIZE, STRIP)
    cache = torch_npu.empty_with_format(shape, dtype=torch.float16, device=device, acl_format=_NZ)
    return cache.zero_()


@functools.cache
def causal_mask(device: torch.device) -> Tensor:
    mask = torch.full((_MASK_SIZE, _MASK_SIZE), _HIDDEN, dtype=torch.float16, device="cpu")
    return mask.triu(1).to(device)


def write_cache(key: Tensor, value: Tensor, caches: Caches, slots: Tensor) -> None:
    """[tokens, heads, dim], to int32 slots. One of -1 is skipped."""
    key, value = (rows[: len(slots)].contiguous() for rows in (key, value))
    torch_npu._npu_reshape_and_cache(
        key=key, value=value, key_cache=caches.keys, value_cache=caches.values, slot_indices=slots
    )


def attend(
    query: Tensor, caches: Caches, requests: Requests, kv_heads: int, scale: float, output: Tensor
) -> None:
    arguments = {
        "query": query.contiguous(),
        "key_cache": caches.keys,
        "value_cache": caches.values,
        "num_kv_heads": kv_heads,
        "num_heads": query.shape[1],
        "scale_value": scale,
        "block_table": requests.block_table,
        "context_lens": requests.lengths,
        "out": output,
    }
    if requests.queries is None:
        torch_npu._npu_paged_attention(**arguments)
    else:
        mask = causal_mask(query.device)
        torch_npu._npu_paged_attention_splitfuse_v2(
            mask=mask, seq_len=requests.queries, mask_type=_CAUSAL_PAGED, **arguments
        )


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """In halves, and maybe in place. Those are [tokens, heads, dim], cos and sin [tokens, dim]."""
    query, key = torch_npu.npu_apply_rotary_pos_emb(
        query.contiguous()[None], key.contiguous()[None], cos[None, :, None], sin[None, :, None]
    )
    return query[0], key[0]


def sort_by_expert(x: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows by expert, each choice's row, and the running totals of rows. No choice is left out."""
    rows, places, totals, _ = torch_npu.npu_moe_init_routing_v2(
        x.contiguous(),
        chosen,
        active_num=chosen.numel(),
        expert_num=experts,
        active_expert_range=[0, experts],
    )
    return rows, places, totals.long()


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, totals: Tensor) -> Tensor:
    """weight is tiled, [experts, in, out]."""
    return torch_npu.npu_grouped_matmul(
        [x],
        [weight],
        bias=None if bias is None else [bias],
        group_list=totals,
        group_list_type=_RUNNING_TOTALS,
        split_item=_ONE_OUTPUT,
        group_type=_GROUPS_OF_ROWS,
    )[0]


def grouped_int8_linear(x: Tensor, weight: Tensor, scale: Tensor, totals: Tensor) -> Tensor:
    """x is quantised by token. weight is tiled, [experts, out, in], and scale [experts, out]."""
    return torch_npu.npu_quant_grouped_matmul_dequant(
        x, weight, scale, totals, quant_mode="pertoken"
    )
