"""MLA decode over a paged latent cache: the launcher of the Triton kernels."""

import torch
import triton.language as tl
from triton.runtime.jit import JITFunction

from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.kernels.mla.attention import mla_attention_kernel
from hwplugin.kernels.mla.merge import NOTE_FIELDS, mla_merge_kernel
from hwplugin.kernels.mla.schedule import count_keys_kernel
from hwplugin.kernels.mla.shapes import FP8_DTYPES, DecodeShape, decode_shape
from hwplugin.kernels.mla.softmax import MMA_ROWS
from hwplugin.kernels.mla.tiling import (
    TUNED_HEAD_SHAPE,
    Card,
    Tiling,
    Workload,
    card_of,
    serving_tiling,
    tilings,
)
from hwplugin.kernels.mla.tune_file import tuned_card

INTERPRETED = not isinstance(mla_attention_kernel, JITFunction)
HEAD_SHAPES = ((512, 64), (256, 64), (512, 0))
PAGE_MULTIPLE = 16
MIN_CAPABILITY = 80
NATIVE_FP8_CAPABILITY = 89

_WORD_BYTES = 4
_FULL_LATENT = 512
MAX_REGISTERS = 255
# Triton vectorises, and compiles anew, according to whether a pointer has this alignment.
_ALIGNMENT = 16
DOT_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def supports_shape(latent_dim: int, rope_dim: int) -> bool:
    return (latent_dim, rope_dim) in HEAD_SHAPES


def workspace_bytes(
    rows: int, heads: int, latent_dim: int, device: torch.device | str | Card
) -> int:
    """Enough workspace for any call with at most `rows` rows, at any context length."""
    card = device if isinstance(device, Card) else tuned_card(torch.device(device))
    options = [*tilings(card, fp8=False), *tilings(card, fp8=True)]
    options += [tiling for _, tiling in card.tuned]
    workers = max(card.multiprocessors * tiling.residents for tiling in options)
    held = max(card.multiprocessors * tiling.residents * tiling.queries for tiling in options)
    return sum(_scratch_sizes(workers, min(held, workers * rows * heads), latent_dim))


def mla_decode(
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
    workspace: torch.Tensor | None = None,
    card: Card | None = None,
    tiling: Tiling | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attend from each request's query tokens to its cached keys, with no host sync.

    Only the last dimension of each tensor has to be contiguous.

    Args:
        q_latent: [rows, heads, latent]; rows are requests x query tokens, request-major.
        q_rope: [rows, heads, rope].
        cache: [pages, page_size, latent + rope] in the queries' dtype, or fp8 e4m3 (also as
            uint8). The latent part of a key is its value too.
        block_table: int32 [requests, max_pages]. Entries past a request's length are not read.
        seq_lens: int32 [requests], counting the query tokens; 0 for padding.
        scale: the factor on the scores.
        cache_scale: one float32, the factor on an fp8 cache. Other caches ignore it.
        causal: hide from each query token the query tokens that follow it.
        row_lens: int32 [rows], each row's number of visible keys. It overrides `causal`.
        workspace: flat uint8 of at least `workspace_bytes`, with any content. None allocates.
        card: lay the work out for this card instead of the tensors' own.
        tiling: use this one instead of the card's.

    Returns:
        The output [rows, heads, latent] in the queries' dtype, and the natural log-sum-exp
        [rows, heads] in float32. A row with no visible key gets zeros and -inf.
    """
    shape = decode_shape(q_latent, q_rope, cache, block_table, seq_lens, cache_scale, row_lens)
    check_support(shape, q_latent)
    check_strides(
        q_latent=q_latent,
        q_rope=q_rope,
        cache=cache,
        block_table=block_table,
        seq_lens=seq_lens,
        row_lens=row_lens,
    )
    dtype, device = q_latent.dtype, q_latent.device
    card = card or tuned_card(device)
    fp8 = cache.dtype in FP8_DTYPES
    if INTERPRETED and dtype == torch.bfloat16:
        # The interpreter can only widen bfloat16, so torch does the rounding on the way out.
        q_latent, q_rope = q_latent.float(), q_rope.float()
    if shape.rope_dim == 0:
        # It is never read, and an empty tensor's strides would only cause recompiles.
        q_rope = q_latent
    dot_dtype = q_latent.dtype
    if fp8:
        cache = view_fp8(cache, card)
        # Every card widens e4m3 to float16 far more cheaply than to bfloat16.
        dot_dtype = torch.float32 if dtype == torch.float32 else torch.float16

    out = torch.empty(q_latent.shape, dtype=q_latent.dtype, device=device)
    lse = torch.empty(q_latent.shape[:2], dtype=torch.float32, device=device)
    if shape.rows == 0:
        return out.to(dtype), lse

    head_shape = (shape.latent_dim, shape.rope_dim)
    tiling = tiling or serving_tiling(
        card, _workload(fp8, shape.queries), head_shape, shape.page_size
    )
    query_tiles, workers = tiling.grid(card, shape.queries)
    notes, partial_out, partial_lse = carve_workspace(workspace, workers, shape, device)
    # In the lighter forms, ptxas would spill to make room for programs that we never launch.
    has_spare_registers = shape.latent_dim < _FULL_LATENT or (
        tiling.queries == MMA_ROWS.value and not fp8
    )
    mla_attention_kernel[query_tiles, workers](
        q_latent,
        *q_latent.stride()[:2],
        q_rope,
        *q_rope.stride()[:2],
        cache,
        *cache.stride()[:2],
        cache_scale if fp8 else None,
        block_table,
        block_table.stride(0),
        seq_lens,
        limits=seq_lens if row_lens is None else row_lens,
        per_row=int(row_lens is not None),
        causal=int(causal and row_lens is None),
        scale=float(scale),
        requests=shape.requests,
        query_len=shape.query_len,
        heads=shape.heads,
        notes=notes,
        partial_out=partial_out,
        partial_lse=partial_lse,
        out=out,
        lse=lse,
        LATENT=shape.latent_dim,
        ROPE=shape.rope_dim,
        PAGE_SIZE=shape.page_size,
        DOT=DOT_DTYPES[dot_dtype],
        **tiling.kernel_options(shape.latent_dim),
        maxnreg=MAX_REGISTERS if has_spare_registers else None,
    )
    if workers > 1:
        mla_merge_kernel[shape.queries, workers - 1](
            notes, partial_out, partial_lse, out, lse, LATENT=shape.latent_dim
        )
    return out.to(dtype), lse


def keys_per_program(seq_lens: torch.Tensor, queries: int, card: Card, fp8: bool) -> torch.Tensor:
    """How many cached keys each program of `mla_decode` loads, as [query tiles, workers]."""
    tiling = serving_tiling(card, _workload(fp8, queries), TUNED_HEAD_SHAPE)
    query_tiles, workers = tiling.grid(card, queries)
    counts = torch.empty(workers, dtype=torch.int32, device=seq_lens.device)
    count_keys_kernel[(workers,)](seq_lens, len(seq_lens), counts, TILE_KEYS=tiling.keys)
    return counts.expand(query_tiles, workers)


def _workload(fp8: bool, queries: int) -> Workload:
    return Workload("dense", "fp8" if fp8 else "plain", queries)


def view_fp8(cache: torch.Tensor, card: Card) -> torch.Tensor:
    """The cache as e4m3 where Triton has that type, and else as words that the kernel unpacks."""
    if card.capability >= NATIVE_FP8_CAPABILITY:
        return cache.view(torch.float8_e4m3fn)
    if any(step % _WORD_BYTES for step in (cache.storage_offset(), *cache.stride()[:2])):
        raise BadInputError(
            f"The fp8 cache has strides {cache.stride()} and offset {cache.storage_offset()}.",
            f"Start every token's row at a multiple of {_WORD_BYTES} bytes.",
        )
    return cache.view(torch.int32)


def _scratch_sizes(workers: int, held_queries: int, latent_dim: int) -> list[int]:
    """Bytes for the notes, and for two partial results of each query that a worker holds."""
    words = (workers * NOTE_FIELDS.value, 2 * held_queries * latent_dim, 2 * held_queries)
    return [-(-count * _WORD_BYTES // _ALIGNMENT) * _ALIGNMENT for count in words]


def carve_workspace(
    workspace: torch.Tensor | None, workers: int, shape: DecodeShape, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    # A lone worker cuts no request, however many queries it holds.
    held_queries = workers * shape.queries if workers > 1 else 1
    sizes = _scratch_sizes(workers, held_queries, shape.latent_dim)
    needed = sum(sizes)
    if workspace is None:
        workspace = torch.empty(needed, dtype=torch.uint8, device=device)
    elif (
        workspace.dtype != torch.uint8
        or workspace.stride() != (1,)
        or workspace.device != device
        or workspace.numel() < needed
        or workspace.data_ptr() % _ALIGNMENT
    ):
        raise BadInputError(
            f"The workspace ({workspace.dtype}, {list(workspace.shape)}, on {workspace.device}) "
            f"is not {needed} or more contiguous, {_ALIGNMENT}-aligned bytes on {device}.",
            "Pass a flat uint8 tensor of workspace_bytes(), or None.",
        )
    notes, partial_out, partial_lse = workspace[:needed].split_with_sizes(sizes)
    return notes.view(torch.int32), partial_out.view(torch.float32), partial_lse.view(torch.float32)


def check_support(shape: DecodeShape, q_latent: torch.Tensor) -> None:
    if not supports_shape(shape.latent_dim, shape.rope_dim):
        raise UnsupportedError(
            f"The MLA kernel has no form for latent {shape.latent_dim} + rope {shape.rope_dim}.",
            f"Use another MLA backend; this one takes (latent, rope) in {HEAD_SHAPES}.",
        )
    if shape.page_size == 0 or shape.page_size % PAGE_MULTIPLE:
        raise UnsupportedError(
            f"The MLA kernel cannot read pages of {shape.page_size} tokens.",
            f"Use a block size that is a multiple of {PAGE_MULTIPLE}.",
        )
    if INTERPRETED:
        return
    if q_latent.is_cpu:
        raise UnsupportedError(
            "The MLA kernel was given CPU tensors, and Triton's interpreter is off.",
            "Move them to a GPU, or set TRITON_INTERPRET=1 before Triton is imported.",
        )
    if q_latent.dtype == torch.float32:
        raise UnsupportedError(
            "The MLA kernel takes float32 only in Triton's interpreter.",
            "Use bfloat16 or float16 on a GPU.",
        )
    if q_latent.is_cuda and card_of(q_latent.device).capability < MIN_CAPABILITY:
        raise UnsupportedError(
            f"The MLA kernel needs sm{MIN_CAPABILITY} or later.",
            "Use another MLA backend on this card.",
        )


def check_strides(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
            raise BadInputError(
                f"The last dimension of {name} has stride {tensor.stride(-1)}.",
                "Make that dimension contiguous.",
            )
