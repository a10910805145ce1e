"""The fused operators that prepare MLA's queries and write its cache."""

import torch

from tests.emulator.operators.cache import written_slots
from tests.emulator.operators.elementwise import normalise
from tests.emulator.operators.matmul import product
from tests.emulator.operators.quantising import quantise
from tests.emulator.operators.registry import reference
from tests.emulator.operators.rotary import rotate_pairs_apart
from tests.emulator.operators.rules import (
    HALVES,
    emulated,
    require,
    require_contiguous,
    require_dtype,
    require_shape,
)

PARAMETERS = "page, Parameters"
CONSTRAINTS = "page, Constraints"
SCENARIOS = "page, Constraints, scenarios"
SLOTS = "aclnnKvRmsNormRopeCache, Constraints"

LATENT, ROPE, TILE, PACKED = 512, 64, 128, 656
PLAIN, INT8_UP_PROJECTION, ALL_INT8 = 0, 1, 2
INT8_BY_TILE = 3
_HIDDEN_SIZES = (*range(1024, 8193, 1024), 7680)
_TILED = ("weight_dq", "weight_uq_qr", "weight_dkv_kr")


def pack(latents, ropes):
    """Each token's bytes: the int8 latent, the rope as it is, and a float32 scale for each tile."""
    values, scales = quantise(latents.unflatten(-1, (-1, TILE)))
    parts = (values.flatten(-2), ropes, scales)
    return torch.cat([part.contiguous().view(torch.int8) for part in parts], -1)


def unpack(rows, rope_dtype):
    values, ropes, scales = (x.contiguous() for x in rows.tensor_split((LATENT, LATENT + TILE), -1))
    latents = values.unflatten(-1, (-1, TILE)) * scales.view(torch.float32)[..., None]
    return latents.flatten(-2), ropes.view(rope_dtype).float()


def _store(slots, source, *writes):
    """Each write is a cache of shape (blocks, block size, 1, width) and its new rows."""
    kept, places = written_slots(slots, writes[0][0].shape[:2].numel(), source)
    for cache, rows in writes:
        cache.flatten(0, 2)[places] = rows[kept].to(cache.dtype)


@reference("npu_kv_rmsnorm_rope_cache", writes=("k_cache", "ckv_cache"))
def kv_rmsnorm_rope_cache(
    kv, gamma, cos, sin, index, k_cache, ckv_cache, epsilon, cache_mode, is_output_kv
):
    emulated(cache_mode in ("PA", "PA_BNSD"), f"cache_mode {cache_mode}")
    caches = {"k_cache": k_cache, "ckv_cache": ckv_cache}
    require_dtype(HALVES, PARAMETERS, kv=kv)
    require_dtype((kv.dtype,), PARAMETERS, gamma=gamma, cos=cos, sin=sin, **caches)
    require_dtype((torch.int64,), PARAMETERS, index=index)
    require(kv.dim() == k_cache.dim() == 4, "kv and the caches must have 4 axes", PARAMETERS)
    (batch, _, tokens, _), pages = kv.shape, k_cache.shape[:2]
    require_shape((batch, 1, tokens, LATENT + ROPE), PARAMETERS, kv=kv)
    require_shape((LATENT,), PARAMETERS, gamma=gamma)
    require_shape((batch, 1, tokens, ROPE), PARAMETERS, cos=cos, sin=sin)
    require_shape((batch * tokens,), PARAMETERS, index=index)
    require_shape((*pages, 1, ROPE), PARAMETERS, k_cache=k_cache)
    require_shape((*pages, 1, LATENT), PARAMETERS, ckv_cache=ckv_cache)
    require(pages[1] % 16 == 0, "the block size must be a multiple of 16", SLOTS)
    emulated(all(cache.is_contiguous() for cache in caches.values()), "a cache with gaps")
    # The page wants a block for each row of the batch. CANN's page sets no such limit, and
    # vllm-ascend makes each token of a prompt a row.

    def kernel():
        latents = normalise(kv[..., :LATENT].float(), gamma, epsilon)[0]
        ropes = rotate_pairs_apart(kv[..., LATENT:], cos, sin)
        _store(index, SLOTS, (k_cache, ropes.flatten(0, 2)), (ckv_cache, latents.flatten(0, 2)))
        return (None, None, ropes, latents) if is_output_kv else None

    return kernel


def _check_weights(x, weights, weight_uk, mode, in_nz):
    require(mode in range(6), "weight_quant_mode must be from 0 to 5", PARAMETERS)
    emulated(mode <= ALL_INT8, "fp8 weights")
    for name in _TILED:
        require(name in in_nz, f"{name} must be in NZ", PARAMETERS)
    down_q, up_q, down_kv = weights
    down, up = (torch.int8 if mode >= least else torch.bfloat16 for least in (2, 1))
    require_dtype((down,), SCENARIOS, token_x=x, weight_dq=down_q, weight_dkv_kr=down_kv)
    require_dtype((up,), SCENARIOS, weight_uq_qr=up_q)
    emulated(x.dim() != 3, "token_x as (B, S, He)")
    require(x.dim() == 2 and weight_uk.dim() == 3, "token_x has 2 axes, weight_uk 3", PARAMETERS)
    hidden, rank, (heads, size, _) = x.shape[1], down_q.shape[-1], weight_uk.shape
    require(hidden in _HIDDEN_SIZES, f"He must be one of {_HIDDEN_SIZES}", CONSTRAINTS)
    require(rank in (1536, 2048), "Hcq must be 1536 or 2048", CONSTRAINTS)
    require(heads in [2**n for n in range(8)], "N must be a power of 2 to 128", CONSTRAINTS)
    require(size in (128, 192), "D must be 128 or 192", CONSTRAINTS)
    require_shape((hidden, rank), PARAMETERS, weight_dq=down_q)
    require_shape((rank, heads * (size + ROPE)), PARAMETERS, weight_uq_qr=up_q)
    require_shape((heads, size, LATENT), PARAMETERS, weight_uk=weight_uk)
    require_shape((hidden, LATENT + ROPE), PARAMETERS, weight_dkv_kr=down_kv)
    require_contiguous(PARAMETERS, token_x=x, **dict(zip(_TILED, weights, strict=True)))


def _check_scale(name, scale, shape, wanted):
    rule = f"{name} must be {'given' if wanted else 'left out'} in this mode"
    require((scale is not None) == wanted, rule, SCENARIOS)
    require_dtype((torch.float32,), SCENARIOS, **{name: scale})
    require_shape(shape, PARAMETERS, **{name: scale})
    require_contiguous(PARAMETERS, **{name: scale})


def _check_caches(kv_cache, kr_cache, mode, weight_mode, storage_modes):
    require(mode in range(4), "kv_cache_quant_mode must be from 0 to 3", PARAMETERS)
    emulated(mode in (PLAIN, INT8_BY_TILE), "a cache with calibrated scales")
    require(kv_cache.dim() == 4, "kv_cache must have 4 axes", PARAMETERS)
    pages = kv_cache.shape[:2]
    require(pages[1] in range(16, 1025, 16), "a block holds 16 to 1024, in 16s", CONSTRAINTS)
    require_contiguous(PARAMETERS, kv_cache=kv_cache, kr_cache=kr_cache)
    require_dtype((torch.bfloat16,), SCENARIOS, kr_cache=kr_cache)
    require_dtype((torch.int8 if mode else torch.bfloat16,), SCENARIOS, kv_cache=kv_cache)
    require_shape((*pages, 1, PACKED if mode else LATENT), CONSTRAINTS, kv_cache=kv_cache)
    wanted = (1, 1) if mode else (0, 0)
    require(storage_modes == wanted, f"the two repo modes must be {wanted} here", CONSTRAINTS)
    if mode:
        require(weight_mode != PLAIN, "an int8 cache needs int8 weights", SCENARIOS)
        # The page gives it a shape in every mode, but this is the form known to work.
        require(not kr_cache.numel(), "kr_cache must be empty when combined", "vllm-ascend")
    else:
        require_shape((*pages, 1, ROPE), PARAMETERS, kr_cache=kr_cache)


def _project(x, x_scale, weight, weight_scale):
    token_scale = None if x_scale is None else x_scale.flatten()
    return product(x, weight, None, weight_scale, token_scale)


@reference(
    "npu_mla_prolog_v3",
    renamed={"token_x": "x", "rmsnorm_gamma_cq": "gamma_cq", "rmsnorm_gamma_ckv": "gamma_ckv"},
    nz=_TILED,
    writes=("kv_cache", "kr_cache"),
)
def mla_prolog(
    x,
    weight_dq,
    weight_uq_qr,
    weight_uk,
    weight_dkv_kr,
    gamma_cq,
    gamma_ckv,
    rope_sin,
    rope_cos,
    kv_cache,
    kr_cache,
    cache_index,
    dequant_scale_x,
    dequant_scale_w_dq,
    dequant_scale_w_uq_qr,
    dequant_scale_w_dkv_kr,
    k_nope_clip_alpha,
    rmsnorm_epsilon_cq,
    rmsnorm_epsilon_ckv,
    query_norm_flag,
    weight_quant_mode,
    kv_cache_quant_mode,
    ckvkr_repo_mode,
    quant_scale_repo_mode,
    in_nz,
):
    mode, storage_modes = weight_quant_mode, (ckvkr_repo_mode, quant_scale_repo_mode)
    _check_weights(x, (weight_dq, weight_uq_qr, weight_dkv_kr), weight_uk, mode, in_nz)
    _check_caches(kv_cache, kr_cache, kv_cache_quant_mode, mode, storage_modes)
    tokens, (rank, width), packed = len(x), weight_uq_qr.shape, kv_cache_quant_mode != PLAIN
    _check_scale("dequant_scale_x", dequant_scale_x, (tokens, 1), mode == ALL_INT8)
    _check_scale("dequant_scale_w_dq", dequant_scale_w_dq, (1, rank), mode == ALL_INT8)
    _check_scale("dequant_scale_w_uq_qr", dequant_scale_w_uq_qr, (1, width), mode != PLAIN)
    kv_shape = (1, LATENT + ROPE)
    _check_scale("dequant_scale_w_dkv_kr", dequant_scale_w_dkv_kr, kv_shape, mode == ALL_INT8)
    _check_scale("k_nope_clip_alpha", k_nope_clip_alpha, (1,), packed)
    tables = {"rope_sin": rope_sin, "rope_cos": rope_cos}
    others = {"weight_uk": weight_uk, "gamma_cq": gamma_cq, "gamma_ckv": gamma_ckv, **tables}
    require(cache_index is not None, "a paged cache needs cache_index", PARAMETERS)
    require_dtype((torch.bfloat16,), SCENARIOS, **others)
    require_dtype((torch.int64,), PARAMETERS, cache_index=cache_index)
    require_contiguous(PARAMETERS, cache_index=cache_index, **others)
    require_shape((rank,), PARAMETERS, gamma_cq=gamma_cq)
    require_shape((LATENT,), PARAMETERS, gamma_ckv=gamma_ckv)
    require_shape((tokens, ROPE), PARAMETERS, **tables)
    require_shape((tokens,), PARAMETERS, cache_index=cache_index)

    def write_cache():
        kv = _project(x, dequant_scale_x, weight_dkv_kr, dequant_scale_w_dkv_kr)
        latents = normalise(kv[:, :LATENT], gamma_ckv, rmsnorm_epsilon_ckv)[0]
        ropes = rotate_pairs_apart(kv[:, LATENT:], rope_cos, rope_sin).bfloat16()
        if packed:
            emulated(k_nope_clip_alpha.item() == 1, "clipping, whose formula the page lacks")
            _store(cache_index, PARAMETERS, (kv_cache, pack(latents, ropes)))
        else:
            _store(cache_index, PARAMETERS, (kv_cache, latents), (kr_cache, ropes))

    def kernel():
        write_cache()
        low = _project(x, dequant_scale_x, weight_dq, dequant_scale_w_dq)
        low = normalise(low, gamma_cq, rmsnorm_epsilon_cq)[0]
        low, scale = (low.bfloat16(), None) if mode == PLAIN else quantise(low)
        heads = _project(low, scale, weight_uq_qr, dequant_scale_w_uq_qr)
        heads = heads.unflatten(1, (len(weight_uk), -1))
        query = torch.einsum("tnd,ndl->tnl", heads[..., :-ROPE], weight_uk.float())
        rope = rotate_pairs_apart(heads[..., -ROPE:], rope_cos[:, None], rope_sin[:, None])
        if not query_norm_flag:
            return query, rope
        return query, rope, None, low, None if scale is None else scale[:, None]

    return kernel
