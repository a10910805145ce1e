"""The torch_npu operators of the simpler paths. `contracts` says which shapes may come here."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch_npu
from torch import Tensor

from hwplugin.backends.ascend.chip import chip_in_use
from hwplugin.backends.ascend.operators import contracts, int8
from hwplugin.backends.ascend.operators.contracts import BLOCK_SIZE, blocks_read
from hwplugin.backends.ascend.operators.int8 import Quantised
from hwplugin.kernels.paged_attention import merge_by_lse

# One mask of this size stands for a causal mask of any length.
_MASK_SIZE = 2048
_QUERIES = frozenset({"query", "query_rope"})
_UNMASKED, _CAUSAL_FROM_THE_END = 0, 3
_ABSORBED_MLA = 2
_SOFTMAX, _SIGMOID = 0, 1
_GROUP_BY_BEST, _GROUP_BY_BEST_TWO = 0, 1
_RUNNING_TOTALS, _COUNTS = 0, 1
_UNQUANTISED, _INT8_BY_TOKEN = -1, 1
_INT8_BY_TILE = 2
_LSE_FLAGS = frozenset({"softmax_lse_flag", "return_softmax_lse"})
_ONE_OUTPUT, _GROUPS_OF_ROWS = 2, 0


@dataclass(frozen=True)
class Lengths:
    """The attention operators take these from the host."""

    query_ends: Sequence[int]  # running totals
    keys: Sequence[int]  # for each request if the keys are paged, or else running totals

    def needs_pieces(self) -> bool:
        """Only a call in which no request has several queries is limited in its keys."""
        if max(self.keys) <= contracts.MAX_DECODE_KEYS:
            return False
        return all(end - start == 1 for start, end in itertools.pairwise([0, *self.query_ends]))


@dataclass(frozen=True)
class AttentionCall:
    """An attention call but for its lengths, so that a graph can issue it again with new ones."""

    operator: Any
    measure_workspace: Callable[..., Tensor]
    length_names: tuple[str, str]
    arguments: dict[str, Any]
    output_shape: tuple[int, ...]
    lse_shape: tuple[int, ...]

    def __call__(self, lengths: Lengths) -> tuple[Tensor, Tensor]:
        if "block_table" not in self.arguments:
            return self.operator(**self._with(lengths))
        spans = list(_spans_within(lengths.keys, blocks=self.arguments["key"].shape[0]))
        if len(spans) > 1:
            parts = (self._for_requests(lengths, *span) for span in spans)
            outputs, lses = zip(*parts, strict=True)
            return torch.cat(outputs, self._token_axis), torch.cat(lses)
        if lengths.needs_pieces():
            return self._in_pieces(lengths)
        return self.operator(**self._with(lengths))

    @property
    def _token_axis(self) -> int:
        return 1 if self.arguments["input_layout"] == "TND_NTD" else 0

    def _in_pieces(self, lengths: Lengths) -> tuple[Tensor, Tensor]:
        """Attends to as many keys at a time as a decode call takes, and merges by the LSE."""
        size, table = contracts.MAX_DECODE_KEYS, self.arguments["block_table"]
        with_lse = self.arguments | dict.fromkeys(_LSE_FLAGS & self.arguments.keys(), True)
        outputs, lses = [], []
        for first in range(0, max(lengths.keys), size):
            blocks = table[:, first // BLOCK_SIZE : (first + size) // BLOCK_SIZE].contiguous()
            keys = [min(size, max(1, count - first)) for count in lengths.keys]
            piece = replace(self, arguments=with_lse | {"block_table": blocks})
            output, lse = piece(Lengths(lengths.query_ends, keys))
            has_ended = torch.tensor([count <= first for count in lengths.keys], pin_memory=True)
            has_ended = has_ended.to(lse.device, non_blocking=True)
            outputs.append(output.movedim(self._token_axis, 0))
            lses.append(lse[..., 0].T.masked_fill(has_ended, -torch.inf))
        merged, lse = merge_by_lse(outputs, lses)
        return merged.to(output.dtype).movedim(0, self._token_axis), lse.T[..., None]

    def _for_requests(self, lengths: Lengths, first: int, end: int) -> tuple[Tensor, Tensor]:
        start, *ends = [0, *lengths.query_ends][first : end + 1]
        arguments = {**self.arguments, "block_table": self.arguments["block_table"][first:end]}
        for name in _QUERIES & arguments.keys():
            arguments[name] = arguments[name][start : ends[-1]]
        part = Lengths([total - start for total in ends], lengths.keys[first:end])
        return replace(self, arguments=arguments)(part)

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        query = self.arguments["query"]
        lse = query.new_empty(self.lse_shape, dtype=torch.float32)
        return query.new_empty(self.output_shape), lse

    def largest_workspace(self, lengths: Lengths) -> Tensor:
        return self.measure_workspace(**self._with(lengths))

    def into(self, lengths: Lengths, workspace: Tensor, outputs: Sequence[Tensor]) -> None:
        self.operator.out(**self._with(lengths), workspace=workspace, out=list(outputs))

    def without_ownership(self) -> "AttentionCall":
        arguments = dict(self.arguments)
        for name in _QUERIES & arguments.keys():
            arguments[name] = unowned(arguments[name])
        return replace(self, arguments=arguments)

    def _with(self, lengths: Lengths) -> dict[str, Any]:
        queries, keys = self.length_names
        return {**self.arguments, queries: list(lengths.query_ends), keys: list(lengths.keys)}


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it from a graph's pool."""
    return torch_npu._C._weak_ref_tensor(tensor)


def _spans_within(keys: Sequence[int], blocks: int) -> Iterator[tuple[int, int]]:
    """Runs of requests for one call each. Only heavy sharing of prefixes makes several."""
    first = total = 0
    for request, count in enumerate(map(blocks_read, keys)):
        if total and total + count > blocks:
            yield first, request
            first, total = request, 0
        total += count
    yield first, len(keys)


@functools.cache
def causal_mask(device: torch.device) -> Tensor:
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8, device=device).triu(1)


def _attention(
    query: Tensor, value_dim: int, causal: bool, wants_lse: bool, **arguments: Any
) -> AttentionCall:
    tokens, heads, _ = query.shape
    arguments |= {
        "query": query.contiguous(),
        "num_heads": heads,
        "input_layout": "TND",
        "sparse_mode": _CAUSAL_FROM_THE_END if causal else _UNMASKED,
        "atten_mask": causal_mask(query.device) if causal else None,
        "softmax_lse_flag": wants_lse,
    }
    return AttentionCall(
        torch_npu.npu_fused_infer_attention_score,
        torch_npu._npu_fused_infer_attention_score_get_max_workspace,
        ("actual_seq_lengths", "actual_seq_lengths_kv"),
        arguments,
        (tokens, heads, value_dim),
        (tokens, heads, 1) if wants_lse else (1,),
    )


def paged_gqa(
    query: Tensor, keys: Tensor, values: Tensor, block_table: Tensor, scale: float
) -> AttentionCall:
    """Causal. The query is [tokens, heads, dim], the caches [blocks, 128, kv heads, dim]."""
    return _attention(
        query,
        values.shape[3],
        causal=True,
        wants_lse=False,
        key=keys.flatten(2),
        value=values.flatten(2),
        block_table=block_table,
        block_size=BLOCK_SIZE,
        num_key_value_heads=keys.shape[2],
        scale=scale,
    )


def attend_both_ways(
    query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float
) -> Tensor:
    """All are [tokens, heads, dim], and hold sequences that lie end to end."""
    return _attention(
        query,
        value.shape[2],
        causal=False,
        wants_lse=False,
        key=key.contiguous(),
        value=value.contiguous(),
        num_key_value_heads=key.shape[1],
        scale=scale,
    )(lengths)[0]


def mla_prefill(
    query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """All are [tokens, heads, dim]. Returns the output, and the LSE as [heads, tokens]."""
    # Older CANN releases take this form in bf16 alone.
    key, value = (part.bfloat16().contiguous() for part in (key, value))
    output, lse = _attention(
        query.bfloat16(),
        value.shape[2],
        causal,
        wants_lse=True,
        key=key,
        value=value,
        num_key_value_heads=key.shape[1],
        scale=scale,
    )(lengths)
    return output.to(query.dtype), lse.squeeze(2).T.contiguous()


def mla_decode(
    query: Tensor,
    query_rope: Tensor,
    latents: Tensor,
    ropes: Tensor,
    block_table: Tensor,
    scale: float,
    wants_lse: bool,
) -> AttentionCall:
    """With heads that number a power of two. The output is head-major.

    If there are more queries than requests, each request's are its last keys.
    """
    tokens, heads, dim = query.shape
    is_masked = tokens > len(block_table)
    latents, ropes = (cache.view(-1, 1, BLOCK_SIZE, cache.shape[-1]) for cache in (latents, ropes))
    arguments = {
        "query": query.contiguous(),
        "key": latents,
        "value": latents,
        "query_rope": query_rope.contiguous(),
        "key_rope": ropes,
        "block_table": block_table,
        "block_size": BLOCK_SIZE,
        "num_query_heads": heads,
        "num_key_value_heads": 1,
        "softmax_scale": scale,
        "input_layout": "TND_NTD",
        "sparse_mode": _CAUSAL_FROM_THE_END if is_masked else _UNMASKED,
        "atten_mask": causal_mask(query.device) if is_masked else None,
        "return_softmax_lse": wants_lse,
    }
    return AttentionCall(
        torch_npu.npu_fused_infer_attention_score_v2,
        torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace,
        ("actual_seq_qlen", "actual_seq_kvlen"),
        arguments,
        (heads, tokens, dim),
        (tokens, heads, 1) if wants_lse else (1,),
    )


@dataclass(frozen=True)
class PagedRequests:
    """The sparse operators take their lengths from the device."""

    query_ends: Tensor
    keys: Tensor
    block_table: Tensor


def choose_tokens(
    queries: Tensor, weights: Tensor, cache: Tensor, requests: PagedRequests, count: int
) -> Tensor:
    """[tokens, count] positions, with each row's padding last."""
    return torch_npu.npu_lightning_indexer(
        queries.contiguous(),
        cache.unsqueeze(2),
        weights.to(queries.dtype).contiguous(),  # older CANN releases take no float32
        actual_seq_lengths_query=requests.query_ends,
        actual_seq_lengths_key=requests.keys,
        block_table=requests.block_table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=count,
        sparse_mode=_CAUSAL_FROM_THE_END,
    )[0][:, 0]


def sparse_mla(
    latent: Tensor,
    rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    chosen: Tensor,
    requests: PagedRequests,
    scale: float,
) -> Tensor:
    return torch_npu.npu_sparse_flash_attention(
        latent.contiguous(),
        latent_cache,
        latent_cache,
        chosen[:, None],
        scale,
        block_table=requests.block_table,
        actual_seq_lengths_query=requests.query_ends,
        actual_seq_lengths_kv=requests.keys,
        query_rope=rope.contiguous(),
        key_rope=rope_cache,
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_mode=_CAUSAL_FROM_THE_END,
        attention_mode=_ABSORBED_MLA,
    )[0]


def sparse_mla_int8(
    query: Tensor, cache: Tensor, chosen: Tensor, requests: PagedRequests, scale: float
) -> Tensor:
    """The query is [tokens, heads, 576], and the cache [blocks, 128, 1, 656]."""
    return torch_npu.npu_kv_quant_sparse_flash_attention(
        query,
        cache,
        cache,
        chosen[:, None],
        scale,
        _INT8_BY_TILE,
        _INT8_BY_TILE,
        block_table=requests.block_table,
        actual_seq_lengths_query=requests.query_ends,
        actual_seq_lengths_kv=requests.keys,
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_mode=_CAUSAL_FROM_THE_END,
        attention_mode=_ABSORBED_MLA,
    )


def write_cache(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """[tokens, heads, dim] into [blocks, 128, heads, dim]. The kernel skips a slot of -1."""
    key, value = (rows[: slots.shape[0]].contiguous() for rows in (key, value))
    torch_npu.npu_scatter_pa_kv_cache(
        key, value, keys, values, slots.contiguous(), cache_mode="Norm"
    )


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, epsilon)[0]


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normed, total


def swiglu(x: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(x.contiguous())


def rotate(x: Tensor, cos: Tensor, sin: Tensor, in_halves: bool) -> Tensor:
    """x is [tokens, heads, dim], cos and sin [tokens, dim]. Only the token axis has no limit."""
    cos, sin = cos[None, :, None], sin[None, :, None]
    mode = "half" if in_halves else "interleave"
    return torch_npu.npu_rotary_mul(x[None].contiguous(), cos, sin, rotary_mode=mode)[0]


def choose_experts(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    groups: int,
    top_groups: int,
    sigmoid: bool,
    factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """float32 weights and int32 experts. Sigmoid weights come renormalised, softmax ones do not."""
    weights, experts, _ = torch_npu.npu_moe_gating_top_k(
        logits.float(),
        top_k,
        bias=None if bias is None else bias.float(),
        k_group=top_groups,
        group_count=groups,
        group_select_mode=_GROUP_BY_BEST if bias is None else _GROUP_BY_BEST_TWO,
        norm_type=_SIGMOID if sigmoid else _SOFTMAX,
        routed_scaling_factor=factor,
    )
    return weights, experts


def sort_own(
    x: Tensor, chosen: Tensor, own: range, experts: int, as_int8: bool
) -> tuple[Tensor | Quantised, Tensor, Tensor]:
    """Rows by expert, each choice's row, and the count of rows of each expert in `own`.

    A choice of another expert has the row -1, and as many of the last rows are left unwritten.
    The id `experts` stands for none.
    """
    rows, places, counts, scales = torch_npu.npu_moe_init_routing_v2(
        x.contiguous(),
        chosen,
        active_num=chosen.numel(),
        expert_num=experts + 1,
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
        active_expert_range=[own.start, own.stop],
        quant_mode=_INT8_BY_TOKEN if as_int8 else _UNQUANTISED,
    )
    return Quantised(rows, scales) if as_int8 else rows, places, counts


def sort_by_expert(x: Tensor, experts: Tensor, local_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """`sort_own` for local ids, where `local_experts` stands for all that are elsewhere."""
    rows, places, counts = sort_own(x, experts, range(local_experts), local_experts, as_int8=False)
    assert isinstance(rows, Tensor)
    return rows, places, counts


def grouped_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, counts: Tensor, scale: Tensor | None = None
) -> Tensor:
    """weight is [experts, out, in]. If it is int8, `scale` is [experts, out]."""
    options: dict[str, Any] = {}
    if bias is not None:
        options["bias"] = [bias.float() if x.dtype == torch.bfloat16 else bias]
    if scale is not None:
        options["output_dtype"] = x.dtype
        x, token_scale = torch_npu.npu_dynamic_quant(x)
        options |= {"scale": [scale], "per_token_scale": [token_scale]}
    return _grouped_matmul(x, weight.transpose(1, 2), counts, **options)


def grouped_int8_linear(
    x: Quantised, weight: Tensor, scale: Tensor, counts: Tensor, dtype: torch.dtype
) -> Tensor:
    """weight is int8 [experts, in, out], and `scale` [experts, out]."""
    return _grouped_matmul(
        x.values, weight, counts, scale=[scale], per_token_scale=[x.scales], output_dtype=dtype
    )


def weight_only_grouped_linear(
    x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor, counts: Tensor
) -> Tensor:
    """With (weight + offset) * scale, where those two are [experts, out] in the type of x.

    weight is int8 [experts, out, in], or else comes from `int4_words`. Those two may then be
    [experts, groups, out].
    """
    weight = weight.transpose(1, 2) if weight.dtype == torch.int8 else weight
    return _grouped_matmul(x, weight, counts, antiquant_scale=[scale], antiquant_offset=[offset])


def int4_words(pairs: Tensor) -> Tensor:
    """From [..., out / 2, in] bytes, each with the even row low, to int32 [..., in, out / 8]."""
    return pairs.mT.contiguous().view(torch.int32)


def _grouped_matmul(x: Tensor, weight: Tensor, counts: Tensor, **options: object) -> Tensor:
    return torch_npu.npu_grouped_matmul(
        [x],
        [weight],
        group_list=counts,
        # A lone count is refused, but it is also its own running total.
        group_list_type=_COUNTS if counts.shape[0] > 1 else _RUNNING_TOTALS,
        split_item=_ONE_OUTPUT,
        group_type=_GROUPS_OF_ROWS,
        **options,
    )[0]


def grouped_scale_dtype(dtype: torch.dtype) -> torch.dtype:
    """What `grouped_linear` needs its int8 weights' scales in, for an output of `dtype`."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def sum_by_token(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its choices' rows. weights are [tokens, choices]."""
    return torch_npu.npu_moe_token_unpermute(rows, places, probs=weights)


def sum_own(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """`sum_by_token` for the places of `sort_own`. Unwritten rows, maybe NaN, are not read."""
    if chip_in_use().skips_negative_places:
        return sum_by_token(rows, places, weights)
    # The other chips skip a choice whose weight is 0.
    weights = weights.masked_fill(places.view_as(weights) < 0, 0)
    return sum_by_token(rows, places.clamp(min=0), weights)


def int8_linear(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """x is [tokens, in] and is quantised by token. weight is int8 [in, out], scale [out]."""
    return int8.linear(int8.quantise(x), weight, scale, x.dtype)


def weight_only_linear(x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """With (weight + offset) * scale, where those two are [out] or [groups, out].

    weight is int8 [out, in], or else comes from `int4_words`.
    """
    return torch_npu.npu_weight_quant_batchmatmul(
        x.contiguous(),
        weight.T if weight.dtype == torch.int8 else weight,
        scale,
        offset,
        antiquant_group_size=x.shape[1] // len(scale) if scale.ndim == 2 else 0,
    )
