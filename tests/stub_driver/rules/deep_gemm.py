"""DeepGEMM, which serves fp8 weights and vLLM's own indexer on sm90 and sm120."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    FP8,
    HOPPER,
    VECTOR_BYTES,
    ceil_div,
    contiguous,
    dense_rows,
    exactly,
    needs_hopper,
    require,
    round_up,
    shaped,
    typed,
)

BLOCK = 128
FP4_PAIRS = torch.int8
SCALES_PER_WORD = 4  # from Blackwell on, a scale is one byte of exponent
SCALE_BYTES = 4
LOGITS_ROW_MULTIPLE = 256


def _check_scales(scales, rows, columns, rows_per_scale, groups=(), columns_per_scale=BLOCK):
    typed((torch.float32, torch.int32), scales=scales)
    if scales.dtype == torch.int32:
        columns_per_scale *= SCALES_PER_WORD
    sizes = (ceil_div(rows, rows_per_scale), ceil_div(columns, columns_per_scale))
    shaped((*groups, *sizes), scales=scales)
    if scales.dtype == torch.int32:
        is_by_column = scales.stride(-2) == 1 or rows == 1
        step = round_up(rows, VECTOR_BYTES // SCALE_BYTES)
        require(is_by_column and scales.stride(-1) == step, "packed scales must be column-major")


def _column_major(like, groups, rows, columns, dtype):
    padded = round_up(rows, VECTOR_BYTES // SCALE_BYTES)
    return like.new_empty(*groups, columns, padded, dtype=dtype).transpose(-1, -2)[..., :rows, :]


def _check_product(a, sfa, b, sfb, d, recipe_b, machine):
    needs_hopper(machine)
    *groups, width, row_bytes = b.shape
    typed(FP8, a=a)
    typed(FP8 if machine.capability == HOPPER else (FP8, FP4_PAIRS), b=b)
    depth = 2 * row_bytes if b.dtype == FP4_PAIRS else row_bytes
    shaped((ANY, depth), a=a)
    shaped((len(a), width), d=d)
    dense_rows(a=a, b=b, d=d)
    require(not groups or b.stride(0) == width * row_bytes, "the experts' weights must be packed")
    if machine.capability == HOPPER:
        typed(torch.float32, sfa=sfa, sfb=sfb)
    _check_scales(sfa, len(a), depth, 1)
    rows_per_scale = BLOCK if sfb.dtype == torch.float32 else 1
    _check_scales(sfb, width, depth, rows_per_scale, groups, recipe_b[1] if recipe_b else BLOCK)


def fp8_fp4_gemm_nt(a, sfa, b, sfb, d, recipe_b, machine):
    shaped((ANY, ANY), b=b)
    typed((torch.bfloat16, torch.float32), d=d)
    _check_product(a, sfa, b, sfb, d, recipe_b, machine)


def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a, sfa, b, sfb, d, grouped_layout, use_psum_layout, recipe_b, machine
):
    shaped((ANY, ANY, ANY), b=b)
    typed(torch.bfloat16, d=d)
    exactly(torch.int32, (len(b if use_psum_layout else a),), grouped_layout=grouped_layout)
    _check_product(a, sfa, b, sfb, d, recipe_b, machine)


def transform_sf_into_required_layout(
    sf, mn, k, recipe, num_groups, is_sfa, disable_ue8m0_cast, machine
):
    needs_hopper(machine)
    require((is_sfa is not None) == (len(recipe) == 3), "is_sfa goes with a recipe of three")
    rows_per_scale, groups = recipe[1 if is_sfa is False else 0], [num_groups] if num_groups else []
    _check_scales(sf, mn, k, rows_per_scale, groups, recipe[-1])
    if sf.dtype == torch.int32:
        return sf
    if machine.capability > HOPPER and not disable_ue8m0_cast:
        return _column_major(sf, groups, mn, ceil_div(sf.shape[-1], SCALES_PER_WORD), torch.int32)
    return sf if rows_per_scale > 1 else _column_major(sf, groups, *sf.shape[-2:], sf.dtype)


def _check_queries(q, weights, machine):
    needs_hopper(machine)
    *rows, heads, dim = q.shape
    typed(FP8, q=q)
    contiguous(q=q)
    require(heads in (32, 64) and dim in (32, 64, 128), f"no kernel has {heads} heads of {dim}")
    typed(torch.float32, weights=weights)
    shaped((torch.Size(rows).numel(), heads), weights=weights)
    dense_rows(weights=weights)


def _logits(weights, keys, dtype):
    return weights.new_empty(len(weights), round_up(keys, LOGITS_ROW_MULTIPLE), dtype=dtype)[
        :, :keys
    ]


def fp8_fp4_mqa_logits(
    q, kv, kv_sf, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, machine
):
    shaped((ANY, ANY, ANY), q=q)
    _check_queries(q, weights, machine)
    exactly(FP8, (ANY, q.shape[2]), kv=kv)
    exactly(torch.float32, (len(kv),), kv_sf=kv_sf)
    exactly(torch.int32, (len(q),), starts=cu_seq_len_k_start, ends=cu_seq_len_k_end)
    return _logits(weights, max_seqlen_k or len(kv), torch.float32)


def get_paged_mqa_logits_metadata(context_lens, block_kv, num_sms, machine):
    needs_hopper(machine)
    exactly(torch.int32, (ANY, ANY), context_lens=context_lens)
    require(block_kv in (32, 64), f"no kernel has pages of {block_kv}")
    return context_lens.new_empty(num_sms + 1, 2)


def fp8_fp4_paged_mqa_logits(
    q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, machine
):
    shaped((ANY, ANY, ANY, ANY), q=q)
    _check_queries(q, weights, machine)
    token_bytes = q.shape[3] + SCALE_BYTES
    typed(torch.uint8, kv_cache=kv_cache)
    shaped((ANY, ANY, 1, token_bytes), kv_cache=kv_cache)
    contiguous(weights=weights, page=kv_cache[0])
    exactly(torch.int32, q.shape[:2], context_lens=context_lens)
    typed(torch.int32, block_table=block_table)
    shaped((len(q), ANY), block_table=block_table)
    dense_rows(block_table=block_table)
    exactly(torch.int32, (ANY, 2), schedule_meta=schedule_meta)
    return _logits(weights, max_context_len, torch.float32)


# The real forms of these ask the CUDA runtime about the card.
def get_num_sms(machine):
    return machine.card.multiprocessors


def get_theoretical_mk_alignment_for_contiguous_layout():
    return BLOCK


def set_pdl():
    pass
