"""The contract of npu_fused_infer_attention_score and its v2. Sections are those of both pages."""

import itertools
import math
from dataclasses import dataclass

import torch

from tests.emulator.operators.rules import (
    HALVES,
    emulated,
    require,
    require_contiguous,
    require_dtype,
    require_shape,
)

PARAMETERS = "page, Parameters"
MLA = "page, MLA constraints"
TND = "page, TND constraints"
PAGED = "page, PageAttention constraints"
DECODE = "page, Q_S=1 constraints"

LATENT, ROPE, MASK_SIZE = 512, 64, 2048
UNMASKED, CAUSAL, BAND = 0, 3, 4
_LAYOUTS = {
    *("BSH", "BSND", "BNSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
}


@dataclass
class Call:
    """The arguments that are modelled, under v1's names."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    query_rope: torch.Tensor | None
    key_rope: torch.Tensor | None
    atten_mask: torch.Tensor | None
    block_table: torch.Tensor | None
    actual_seq_lengths: list[int] | None
    actual_seq_lengths_kv: list[int] | None
    num_heads: int
    num_key_value_heads: int
    scale: float
    pre_tokens: int
    next_tokens: int
    input_layout: str
    sparse_mode: int
    block_size: int
    softmax_lse_flag: bool
    version: int
    workspace: torch.Tensor | None = None
    out: list[torch.Tensor] | None = None

    @property
    def packed(self):
        return self.input_layout.startswith("TND")

    @property
    def paged(self):
        return self.block_table is not None

    @property
    def absorbed(self):
        return self.query.shape[-1] == LATENT

    @property
    def kv_heads(self):
        return self.num_key_value_heads or self.num_heads

    def head_size(self, tensor):
        joined = self.paged and tensor.dim() == 3
        return tensor.shape[-1] // self.kv_heads if joined else tensor.shape[-1]


def check(call):
    """Returns the query length and the KV length of each request."""
    _check_tensors(call)
    _check_heads(call)
    _check_kv_shapes(call)
    queries, keys = _packed_lengths(call) if call.packed else _batched_lengths(call)
    if call.paged:
        _check_pages(call, queries, keys)
    if call.absorbed:
        _check_absorbed(call, queries)
    else:
        _check_head_sizes(call)
    _check_mask(call)
    return queries, keys


def _check_tensors(call):
    layout = call.input_layout
    require(layout in _LAYOUTS, f"there is no layout {layout}", PARAMETERS)
    emulated(layout in ("TND", "TND_NTD", "BNSD", "BNSD_NBSD"), f"attention in layout {layout}")
    require(call.query.dim() == (3 if call.packed else 4), f"query is not {layout}", PARAMETERS)
    others = {name: getattr(call, name) for name in ("key", "value", "query_rope", "key_rope")}
    require_dtype(HALVES, PARAMETERS, query=call.query)
    emulated(call.key.dtype not in (torch.int8, torch.int32), "a quantised KV cache")
    require_dtype((call.query.dtype,), PARAMETERS, **others)
    require_contiguous(PARAMETERS, query=call.query, atten_mask=call.atten_mask, **others)
    has_rope = call.query_rope is not None
    require(has_rope == (call.key_rope is not None), "query_rope and key_rope go together", MLA)
    if has_rope:
        require(call.query.numel() and call.key.numel(), "MLA takes no empty tensor", f"v2 {MLA}")
        require(call.query.shape[-1] in (128, LATENT), "with rope, D must be 512 or 128", MLA)
        require_shape((*call.query.shape[:-1], ROPE), MLA, query_rope=call.query_rope)
    emulated(call.packed or (has_rope and call.absorbed), f"{layout} outside absorbed MLA")


def _check_heads(call):
    heads = call.query.shape[1]
    require(call.num_heads == heads, f"the query has {heads} heads: say so", PARAMETERS)
    require(0 < heads <= 256, "there are 1 to 256 query heads", "page, Axis ranges")
    require(heads % call.kv_heads == 0, "the KV heads must divide the query heads", PARAMETERS)
    if call.absorbed:
        require(heads in (1, 2, 4, 8, 16, 32, 64, 128), "query heads must be 1, 2, 4 ... 128", MLA)
        require(call.kv_heads == 1, "there must be one KV head", MLA)
    else:
        require(heads // call.kv_heads <= 64, "a KV head serves at most 64 heads", PARAMETERS)


def _check_kv_shapes(call):
    key, heads, size = call.key, call.kv_heads, call.query.shape[-1]
    emulated(key.dim() != 5, "a KV cache in NZ format")
    emulated(call.paged or call.packed, "unpaged attention in a batched layout")

    def shape(width):
        if not call.paged:
            return len(key), heads, width
        if key.dim() == 3:
            return len(key), call.block_size, heads * width
        return len(key), heads, call.block_size, width

    source = PAGED if call.paged else PARAMETERS
    require_shape(shape(size), source, key=key)
    # The TND section lets unpaged values be narrower than their keys.
    require_shape(shape(size if call.paged else call.value.shape[-1]), source, value=call.value)
    require_shape(shape(ROPE), MLA, key_rope=call.key_rope)


def _differences(totals, name, rows):
    lengths = [end - start for start, end in itertools.pairwise([0, *totals])]
    require(min(lengths) >= 0, f"{name} lengths must be running totals", TND)
    require(totals[-1] == rows, f"{name} lengths must be running totals up to T={rows}", "tiling")
    return lengths


def _packed_lengths(call):
    queries, keys = call.actual_seq_lengths, call.actual_seq_lengths_kv
    require(queries and keys, "both lists of lengths must be given", TND)
    require(len(queries) == len(keys), "the lists of lengths must be equally long", TND)
    require(len(queries) <= 4096, "there are at most 4096 requests", TND)
    queries = _differences(queries, "query", len(call.query))
    return queries, keys if call.paged else _differences(keys, "KV", len(call.key))


def _batched_lengths(call):
    batch, _, tokens, _ = call.query.shape
    keys = call.actual_seq_lengths_kv
    require(keys, "the KV lengths must be given", PAGED)
    require(len(keys) == 1 or len(keys) >= batch, "give 1 KV length, or B or more", PARAMETERS)
    # With one token the query lengths have no effect (Q_S=1 constraints).
    whole = tokens == 1 or set(call.actual_seq_lengths or ()) <= {tokens}
    emulated(whole, "padded query rows in a batched layout")
    return [tokens] * batch, keys * batch if len(keys) == 1 else keys[:batch]


def _check_pages(call, queries, keys):
    table, size = call.block_table, call.block_size
    require_dtype((torch.int32,), PARAMETERS, block_table=table)
    require(size % 16 == 0 and 0 < size <= 1024, "block_size is a multiple of 16 to 1024", TND)
    require(table.dim() == 2 and len(table) == len(keys), "block_table must have B rows", PAGED)
    require(min(keys) >= 0, "a KV length is negative", PARAMETERS)
    require(table.shape[1] >= math.ceil(max(keys) / size), "block_table is too narrow", PAGED)
    # A block that requests share, as a cached prefix, counts once for each of them.
    used = sum(math.ceil(length / size) for length in keys)
    require(len(call.key) >= used, f"the cache must have all {used} blocks that are read", PAGED)
    if call.key.dim() == 3:
        require(call.key.shape[-1] <= 65535, "KV heads x D is at most 65535", PAGED)
    elif not call.absorbed:
        grouped = call.kv_heads < call.num_heads
        require(grouped, "MHA takes only caches of shape (blocks, block_size, H)", f"v2 {TND}")
    if max(queries) == 1:
        require(max(keys) <= 262144, "a decode's KV length is at most 262144", DECODE)
        require(call.key.numel() < 2**31, "a cache's element count must fit int32", f"v2 {DECODE}")


def _check_absorbed(call, queries):
    require(call.query_rope is not None, "D=512 needs query_rope and key_rope", TND)
    emulated(call.paged, "absorbed MLA without pages")
    require(max(queries) <= 16, "a request has at most 16 query tokens at D=512", "tiling")
    require(call.version == 2 or not call.softmax_lse_flag, "v1 has no LSE at D=512", f"v1 {MLA}")
    # The pages want several tokens for an NBSD output, but the tiling has a rule for just one.
    if not call.packed:
        modes = (UNMASKED, BAND) if max(queries) == 1 else (CAUSAL, BAND)
        require(call.sparse_mode in modes, f"sparse_mode must be in {modes} here", "tiling")


def _check_head_sizes(call):
    require(call.input_layout == "TND", "TND_NTD needs D=512", TND)
    allowed = [(128, 128)]
    if call.query_rope is None:
        # The page wants equal head counts for 64. CANN's newer tiling takes any ratio.
        allowed += [(192, 128), (64, 64)]
        # The page omits 256, with which vllm-ascend serves Qwen3-Next and Qwen3.5 in this layout.
        allowed += [(256, 256)] if call.paged else []
        if call.kv_heads == call.num_heads and not call.paged:
            allowed.append((192, 192))
    sizes = call.query.shape[-1], call.head_size(call.value)
    require(sizes in allowed, f"key and value head sizes {sizes} are not in {allowed}", f"v2 {TND}")


def _check_mask(call):
    mask, mode = call.atten_mask, call.sparse_mode
    require(mode in (0, 1, 2, 3, 4, 9), f"there is no sparse_mode {mode}", PARAMETERS)
    emulated(mode in (UNMASKED, CAUSAL, BAND), f"sparse_mode {mode}")
    if mode == UNMASKED:
        require(mask is None, "sparse_mode 0 takes no mask here", f"v2 {TND}")
        return
    require(mask is not None, f"sparse_mode {mode} needs a mask", PARAMETERS)
    require_dtype((torch.bool, torch.int8, torch.uint8), PARAMETERS, atten_mask=mask)
    shapes = [(1,) * ones + (MASK_SIZE, MASK_SIZE) for ones in range(3)]
    require(mask.shape in shapes, "the mask must be 2048 x 2048", PARAMETERS)
