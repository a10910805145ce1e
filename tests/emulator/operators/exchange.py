"""MoE dispatch and combine, which send each token to its experts' ranks and back."""

import dataclasses
import itertools
import zlib

import torch

from tests.emulator import chips, hccl, memory
from tests.emulator.operators import exchange_rules
from tests.emulator.operators.exchange_rules import CONSTRAINTS, HIERARCHY, PARAMETERS, Sizes
from tests.emulator.operators.quantising import quantise
from tests.emulator.operators.registry import reference
from tests.emulator.operators.rules import (
    HALVES,
    emulated,
    require,
    require_dtype,
    require_shape,
)

DYNAMIC_INT8 = 2
ASSIST_WORDS = 128
_UNSENT = -1
# What dispatch leaves for combine is opaque: `assist` only holds a key to this.
_pending = {}
_keys = itertools.count(0x5A5A0000)


@dataclasses.dataclass
class _Dispatched:
    terms: tuple
    ids: torch.Tensor
    weights: torch.Tensor | None
    sources: torch.Tensor  # the rank that each row came from
    ep_counts: torch.Tensor
    expand_scales: torch.Tensor


def _links_and_sizes(group, ranks, rank, experts, ids, hidden, global_bs, algorithm):
    communicator = hccl.named(group)
    require(communicator, f"no communicator of this process is named {group!r}", PARAMETERS)
    links = communicator.links
    rule = f"this is rank {links.rank} of {links.size} in group_ep"
    require((links.rank, links.size) == (rank, ranks), rule, PARAMETERS)
    require_dtype((torch.int32,), PARAMETERS, expert_ids=ids)
    require(ids.dim() == 2 and len(ids), "expert_ids must be (BS, K), with BS above 0", CONSTRAINTS)
    # The page wants the largest BS exactly. vllm-ascend passes the largest that can occur.
    tokens, rest = divmod(global_bs or len(ids) * ranks, ranks)
    require(tokens >= len(ids) and not rest, "global_bs must be 0 or max BS x ranks", PARAMETERS)
    sizes = Sizes(ranks, experts, tokens, hidden, ids.shape[1])
    exchange_rules.check(algorithm, sizes, communicator.buffer_mb, communicator.variable_mb)
    communicator.use_for(hccl.TOKEN_EXCHANGE)
    return links, sizes


def _check_mask(mask, ids, sizes, algorithm):
    if mask is None:
        return
    require_dtype((torch.bool,), PARAMETERS, x_active_mask=mask)
    require(mask.shape in (ids.shape[:1], ids.shape), "the mask is (BS,) or (BS, K)", PARAMETERS)
    if algorithm == HIERARCHY:
        require(chips.current() is not chips.A2, "hierarchy takes no mask on an A2", PARAMETERS)
        require(mask.dim() == 1, "hierarchy takes no mask of 2 axes", PARAMETERS)
    require(sizes.tokens == len(ids), "a mask needs the same BS on all ranks", "tiling")


def _active_ids(ids, mask, experts):
    active = torch.ones_like(ids, dtype=torch.bool)
    if mask is not None:
        in_order = mask.dim() == 2 or not (mask[1:] & ~mask[:-1]).any()
        require(in_order, "the mask's true rows must come first", PARAMETERS)
        active = active & mask.reshape(len(ids), -1)
    valid = (ids >= 0) & (ids < experts)
    require(valid[active].all(), f"expert ids must lie in [0, {experts})", PARAMETERS)
    ids = ids.masked_fill(~active, _UNSENT)
    ordered = ids.sort().values
    repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != _UNSENT)
    require(not repeats.any(), "a token's expert ids must not repeat", PARAMETERS)
    return ids


def _choices_for(rank, ids, sizes):
    """Flat positions in `ids` that name an expert of that rank: by expert, and then in order."""
    flat = ids.flatten()
    (places,) = (flat // sizes.local_experts == rank).nonzero(as_tuple=True)
    return places[flat[places].argsort(stable=True)]


def _gather(links, kind, tensor, lengths):
    parts = [tensor.new_empty(length, *tensor.shape[1:]) for length in lengths]
    sends = [(peer, tensor.contiguous()) for peer in range(links.size)]
    links.exchange(kind, sends, list(enumerate(parts)))
    return torch.cat(parts)


def _agreed_lengths(links, terms, tokens, masked):
    mine = torch.tensor([[zlib.crc32(repr(terms).encode()), tokens, masked]])
    digests, lengths, masks = _gather(links, "dispatch", mine, [1] * links.size).T.tolist()
    require(len(set(digests)) == 1, f"ranks differ in their arguments; here {terms}", CONSTRAINTS)
    even = len(set(lengths)) == 1
    require(even or not any(masks), "with unequal BS, every token must be active", PARAMETERS)
    return lengths


def _check_weights(weights, ids):
    require_dtype((torch.float32,), PARAMETERS, expert_scales=weights)
    require_shape(ids.shape, PARAMETERS, expert_scales=weights)


def _untouched(given, kept):
    """Compares bytes, as the unwritten part of a float tensor is NaN."""
    return given.dtype == kept.dtype and given.clone().view(torch.int32).equal(
        kept.view(torch.int32)
    )


@reference("npu_moe_distribute_dispatch_v2", exact=range(2, 7))
def dispatch(
    x,
    expert_ids,
    group_ep,
    ep_world_size,
    ep_rank_id,
    moe_expert_num,
    x_active_mask,
    expert_scales,
    group_tp,
    tp_world_size,
    quant_mode,
    global_bs,
    expert_token_nums_type,
    comm_alg,
):
    emulated(x.dtype != torch.int32, "int4 tokens")
    require_dtype(HALVES, PARAMETERS, x=x)
    require(x.dim() == 2 and len(x) == len(expert_ids), "x must be (BS, H)", PARAMETERS)
    require(tp_world_size in (0, 1), "tp_world_size must be 0 or 1", PARAMETERS)
    require(quant_mode in (0, DYNAMIC_INT8), "quant_mode must be 0 or 2", PARAMETERS)
    algorithm, chip = exchange_rules.algorithm(comm_alg), chips.current()
    group = (group_ep, ep_world_size, ep_rank_id, moe_expert_num)
    links, sizes = _links_and_sizes(*group, expert_ids, x.shape[1], global_bs, algorithm)
    _check_mask(x_active_mask, expert_ids, sizes, algorithm)
    _check_weights(expert_scales, expert_ids)
    weighted = expert_scales is not None
    if algorithm == HIERARCHY:
        require(weighted, "hierarchy needs expert_scales", PARAMETERS)
    elif chip is chips.ASCEND_950:
        require(weighted, "a 950 needs expert_scales", "vllm-ascend")
    elif chip is chips.A3:
        require(not weighted, "on an A3, only hierarchy takes expert_scales", PARAMETERS)
    terms = (group_ep, sizes, x.dtype, algorithm == HIERARCHY)
    # Given the weights, torch_npu adds room for what each server of 8 ranks sums on its own.
    servers = sizes.ranks // 8 if weighted and chip is not chips.ASCEND_950 else 0
    ep_length = sizes.experts + 2 * sizes.tokens * sizes.ranks * sizes.top_k * servers

    def kernel():
        ids = _active_ids(expert_ids, x_active_mask, sizes.experts)
        shared = (*terms, algorithm, quant_mode)
        lengths = _agreed_lengths(links, shared, len(x), bool((ids == _UNSENT).any()))
        all_ids, tokens = (_gather(links, "dispatch", part, lengths) for part in (ids, x))
        places = _choices_for(links.rank, all_ids, sizes)
        owners = torch.arange(sizes.ranks).repeat_interleave(torch.tensor(lengths))
        rows, sources = tokens[places // sizes.top_k], owners[places // sizes.top_k]
        cells = all_ids.flatten()[places] % sizes.local_experts * sizes.ranks + sources
        by_source = cells.bincount(minlength=sizes.experts)
        counts = by_source.view(-1, sizes.ranks).sum(1)
        rows, scales = quantise(rows) if quant_mode else (rows, torch.empty(0, dtype=torch.float32))
        key = next(_keys)
        _pending[key] = kept = _Dispatched(
            terms,
            ids,
            expert_scales.clone() if algorithm == HIERARCHY else None,
            sources,
            memory.padded(by_source.cumsum(0).int(), ep_length),
            memory.padded(torch.full((len(rows),), key, dtype=torch.float32), sizes.rows),
        )
        return (
            memory.padded(rows, sizes.rows),
            memory.padded(scales, sizes.rows),
            torch.full((sizes.rows * ASSIST_WORDS,), key, dtype=torch.int32),
            counts if expert_token_nums_type else counts.cumsum(0),
            kept.ep_counts,
            None,
            kept.expand_scales,
        )

    return kernel


@reference("npu_moe_distribute_combine_v2", renamed={"assist_info_for_combine": "assist"})
def combine(
    expand_x,
    expert_ids,
    assist,
    ep_send_counts,
    expert_scales,
    group_ep,
    ep_world_size,
    ep_rank_id,
    moe_expert_num,
    tp_send_counts,
    x_active_mask,
    expand_scales,
    group_tp,
    tp_world_size,
    global_bs,
    comm_alg,
):
    require_dtype(HALVES, PARAMETERS, expand_x=expand_x)
    require(tp_world_size in (0, 1), "tp_world_size must be 0 or 1", PARAMETERS)
    algorithm, on_a2 = exchange_rules.algorithm(comm_alg), chips.current() is chips.A2
    require(on_a2 or comm_alg in ("", HIERARCHY), "comm_alg must be '' or hierarchy", PARAMETERS)
    group = (group_ep, ep_world_size, ep_rank_id, moe_expert_num)
    links, sizes = _links_and_sizes(*group, expert_ids, expand_x.shape[-1], global_bs, algorithm)
    _check_mask(x_active_mask, expert_ids, sizes, algorithm)
    _check_weights(expert_scales, expert_ids)
    require_shape((sizes.rows, sizes.hidden), PARAMETERS, expand_x=expand_x)
    require_shape((sizes.rows * ASSIST_WORDS,), PARAMETERS, assist_info_for_combine=assist)
    # Elsewhere the page does not want them, but vllm-ascend always passes them.
    needs_scales = on_a2 or algorithm == HIERARCHY
    require(expand_scales is not None or not needs_scales, "expand_scales is needed", PARAMETERS)
    terms = (group_ep, sizes, expand_x.dtype, algorithm == HIERARCHY)

    def matching_dispatch(ids):
        kept = _pending.pop(assist[0].item(), None)
        intact = kept and (assist == assist[0]).all() and _untouched(ep_send_counts, kept.ep_counts)
        intact = intact and (expand_scales is None or _untouched(expand_scales, kept.expand_scales))
        require(intact, "pass each dispatch's outputs once, and untouched", CONSTRAINTS)
        require(kept.terms == terms, f"dispatch had {kept.terms}, not {terms}", CONSTRAINTS)
        require(kept.ids.equal(ids), "the ids and the mask must be those of dispatch", PARAMETERS)
        # Hierarchy sums within a server first, with the weights that dispatch carried there.
        same = kept.weights is None or kept.weights.equal(expert_scales)
        require(same, "hierarchy needs the expert_scales of dispatch", PARAMETERS)
        return kept

    def kernel():
        ids = _active_ids(expert_ids, x_active_mask, sizes.experts)
        sources, peers = matching_dispatch(ids).sources, range(sizes.ranks)
        sends = [(peer, expand_x[: len(sources)][sources == peer]) for peer in peers]
        places = [_choices_for(peer, ids, sizes) for peer in peers]
        parts = [expand_x.new_empty(len(own), sizes.hidden) for own in places]
        links.exchange("combine", sends, list(enumerate(parts)))
        places = torch.cat(places)
        weighted = torch.zeros(ids.numel(), sizes.hidden, dtype=torch.float32)
        weighted[places] = torch.cat(parts) * expert_scales.flatten()[places, None]
        total = weighted.unflatten(0, ids.shape).sum(1)
        # The page promises nothing for a masked token.
        return (total.masked_fill((ids == _UNSENT).all(1, keepdim=True), torch.nan),)

    return kernel
