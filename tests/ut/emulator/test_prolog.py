"""MLA's fused operators, against complex rotations and torch's own norm."""

import os

import pytest
import torch
from torch.nn import functional

from tests.ut.emulator.calls import (
    assert_near,
    assert_rejected,
    call,
    int8,
    ints,
    nz,
    on_device,
    rand,
)

PROLOG, KV = "npu_mla_prolog_v3", "npu_kv_rmsnorm_rope_cache"
QUANTISED = "npu_kv_quant_sparse_flash_attention"
ANGLES = torch.arange(96.0).view(3, 32)
COS, SIN = (table.repeat(1, 2).bfloat16() for table in (ANGLES.cos(), ANGLES.sin()))
SLOTS = torch.tensor([17, -1, 2])


def rotated(x):
    """Of shape (tokens, heads, 64)."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (32, 2)).contiguous())
    turned = pairs * (1j * ANGLES[:, None]).exp()
    return torch.cat((turned.real, turned.imag), -1)


def normed(x, gamma):
    return functional.rms_norm(x.float(), gamma.shape, gamma.float(), 1e-5)


def cache(width, dtype=torch.bfloat16):
    return torch.zeros(2, 16, 1, width, dtype=dtype, device="npu")


def assert_stored(found, rows):
    expected = torch.zeros(32, rows.shape[-1])
    expected[17], expected[2] = rows[0], rows[2]
    assert_near(found.view(32, -1), expected)


def kv_call():
    return {
        "kv": rand(3, 1, 1, 576),
        "gamma": rand(512),
        "cos": COS[:, None, None],
        "sin": SIN[:, None, None],
        "index": SLOTS,
        "k_cache": cache(64),
        "ckv_cache": cache(512),
        "cache_mode": "PA",
        "is_output_kv": True,
    }


def prolog_call(mode=0, packed=False):
    """Returns the arguments, and the float values of those that may be int8."""
    shapes = {"x": (3, 1024), "w_dq": (1024, 1536), "w_uq_qr": (1536, 384), "w_dkv_kr": (1024, 576)}
    arguments, plain = {}, {}
    for short, shape in shapes.items():
        name = "token_x" if short == "x" else short.replace("w_", "weight_")
        plain[short] = values = rand(*shape)
        if mode >= (1 if short == "w_uq_qr" else 2):
            scale = torch.rand((3, 1) if short == "x" else (1, shape[1])) / 100
            values = int8(*shape)
            arguments[f"dequant_scale_{short}"], plain[short] = scale, values * scale
        arguments[name] = values if short == "x" else nz(values)
    arguments |= {
        "weight_uk": rand(2, 128, 512),
        "rmsnorm_gamma_cq": rand(1536),
        "rmsnorm_gamma_ckv": rand(512),
        "rope_sin": SIN,
        "rope_cos": COS,
        "kv_cache": cache(656, torch.int8) if packed else cache(512),
        "kr_cache": rand(0) if packed else cache(64),
        "cache_index": SLOTS,
        "query_norm_flag": True,
        "weight_quant_mode": mode,
    }
    if packed:
        arguments |= {"kv_cache_quant_mode": 3, "k_nope_clip_alpha": torch.ones(1)}
        arguments |= {"ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1}
    return arguments, {name: values.float() for name, values in plain.items()}


def test_interleave_rope_parts_the_pairs():
    valid = {"x": rand(3, 2, 1, 64), "cos": COS[:, None, None], "sin": SIN[:, None, None]}
    assert_near(call("npu_interleave_rope", **valid)[:, :, 0], rotated(valid["x"][:, :, 0]))
    cases = {
        "contiguous": {"x": rand(3, 2, 1, 192).npu()[..., 128:]},
        "cos must be": {"cos": rand(3, 2, 1, 64)},
        "x must be": {"x": rand(3, 2, 1, 32)},
    }
    assert_rejected("npu_interleave_rope", valid, cases)


def test_the_cache_write_skips_padding_and_still_returns_its_row():
    given = kv_call()
    _, _, ropes, latents = call(KV, **given)
    expected = rotated(given["kv"][:, 0, :, 512:]), normed(given["kv"][..., :512], given["gamma"])
    assert_near(ropes[:, 0], expected[0])
    assert_near(latents, expected[1])
    assert_stored(given["k_cache"], expected[0])
    assert_stored(given["ckv_cache"], expected[1])
    assert call(KV, **given | {"is_output_kv": False})[3].isnan().all()
    cases = {
        "must not repeat": {"index": torch.tensor([0, 0, 5])},
        "outside the cache": {"index": torch.tensor([0, 32, 5])},
        "index must be torch.int64": {"index": SLOTS.int()},
        "k_cache must have shape": {"k_cache": cache(512), "ckv_cache": cache(64)},
    }
    assert_rejected(KV, given, cases)


@pytest.mark.parametrize(("mode", "packed"), [(0, False), (1, True), (2, False)])
def test_the_prolog_is_its_four_paths(mode, packed):
    given, plain = prolog_call(mode, packed)
    query, rope, _, low, scale = call(PROLOG, **given)
    expected = normed(plain["x"] @ plain["w_dq"], given["rmsnorm_gamma_cq"])
    low = low * scale if mode else low.float()
    assert_near(low, expected)
    heads = (low @ plain["w_uq_qr"]).view(3, 2, 192)
    assert_near(rope, rotated(heads[..., 128:]))
    assert_near(query[:, 1], heads[:, 1, :128] @ given["weight_uk"][1].float())
    kv = plain["x"] @ plain["w_dkv_kr"]
    latents, ropes = given["kv_cache"].cpu(), given["kr_cache"]
    if packed:
        ropes = latents.view(torch.bfloat16)[..., 256:320]
        scales = latents.view(torch.float32)[..., 160:].repeat_interleave(128, -1)
        latents = latents[..., :512] * scales
    assert_stored(latents, normed(kv[:, :512], given["rmsnorm_gamma_ckv"]))
    assert_stored(ropes, rotated(kv[:, None, 512:]))


def test_wrong_calls_of_the_prolog():
    cases = {
        "weight_dq must be in NZ": {"weight_dq": int8(1024, 1536)},
        "weight_uk must be in ND": {"weight_uk": nz(rand(2, 128, 512))},
        "must be contiguous": {"weight_dkv_kr": nz(int8(576, 1024)).T},
        "He must be": {"token_x": int8(3, 512)},
        "power of 2": {"weight_uk": rand(3, 128, 512)},
        "rope_cos must be torch.bfloat16": {"rope_cos": COS.half()},
        "dequant_scale_x must have shape": {"dequant_scale_x": torch.rand(3)},
        "k_nope_clip_alpha must be given": {"k_nope_clip_alpha": None},
        "repo modes": {"ckvkr_repo_mode": 0},
        "kr_cache must be empty": {"kr_cache": cache(64)},
    }
    assert_rejected(PROLOG, prolog_call(2, packed=True)[0], cases)


def test_attention_reads_the_packed_cache():
    values, ropes, scales = int8(32, 512), rand(32, 64), torch.rand(32, 4) / 100
    rows = torch.cat([part.view(torch.int8) for part in (values, ropes, scales)], 1)
    packed, query = rows.view(2, 16, 1, 656).npu(), rand(1, 2, 576)
    valid = {
        "query": query,
        "key": packed,
        "value": packed,
        "sparse_indices": ints([[19, 3, -1]]),
        "scale_value": 0.04,
        "key_quant_mode": 2,
        "value_quant_mode": 2,
        "block_table": ints([1, 0]),
        "actual_seq_lengths_query": ints(1),
        "actual_seq_lengths_kv": ints(20),
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "attention_mode": 2,
    }
    keys = torch.cat((values * scales.repeat_interleave(128, 1), ropes), 1)[None, [3, 19]]
    expected = functional.scaled_dot_product_attention(
        query.float(), keys, keys[..., :512], scale=0.04
    )
    assert_near(call(QUANTISED, **valid), expected)
    cases = {"must be 576": {"query": rand(1, 2, 512)}, "must be 2": {"key_quant_mode": 0}}
    assert_rejected(QUANTISED, valid, cases)


def test_the_batched_product_puts_tokens_first():
    valid = {"input": rand(2, 3, 32), "weight": rand(2, 32, 16), "perm_y": (1, 0, 2)}
    expected = torch.einsum("ntl,nlv->tnv", valid["input"].float(), valid["weight"].float())
    assert_near(call("npu_transpose_batchmatmul", **valid), expected)
    swapped = {"input": valid["input"].transpose(0, 1), "perm_x1": (1, 0, 2)}
    assert_near(call("npu_transpose_batchmatmul", **valid | swapped), expected)
    cases = {"multiples of 16": {"weight": rand(2, 32, 8)}, "perm_y": {"perm_y": (0, 1, 2)}}
    assert_rejected("npu_transpose_batchmatmul", valid, cases)


def test_planted_faults_spoil_or_spare_what_is_written_in_place():
    given = on_device(kv_call() | {"is_output_kv": False})
    os.environ["NPU_EMULATOR_FAULTS"] = f"{KV}=refuse"
    with pytest.raises(RuntimeError, match="161002"):
        call(KV, **given)
    assert not given["ckv_cache"].any()
    os.environ["NPU_EMULATOR_FAULTS"] = f"{KV}=wrong"
    call(KV, **given)
    assert_stored(given["ckv_cache"], 1.05 * normed(given["kv"][..., :512], given["gamma"]).cpu())
