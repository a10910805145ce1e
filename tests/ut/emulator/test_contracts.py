"""Each wrong call is rejected for its own reason, and the call it was made from is accepted."""

import pytest
import torch

from tests.ut.emulator import calls
from tests.ut.emulator.calls import V1, V2, call, causal, gqa, int8, ints, mla_decode, rand


def changed(valid, **changes):
    return lambda: valid() | changes


def cast(valid, name, dtype):
    def wrong():
        arguments = valid()
        return arguments | {name: arguments[name].to(dtype)}

    return wrong


def causal_gqa():
    return gqa() | causal()


def attention_cases():
    lower = causal()["atten_mask"].T.contiguous()
    return [
        (gqa, changed(gqa, softmax_scaling=1.0), "keyword|expected at most"),
        (gqa, changed(gqa, input_layout="TDN"), "no layout TDN"),
        (mla_decode, lambda: mla_decode(heads=20), "heads must be 1, 2, 4"),
        (mla_decode, lambda: mla_decode(latent=256), "D must be 512 or 128"),
        (mla_decode, lambda: mla_decode(rope=128), "query_rope must have shape"),
        (gqa, lambda: gqa(keys=(30, 7), block=24), "multiple of 16"),
        (gqa, cast(gqa, "block_table", torch.int64), "block_table must be torch.int32"),
        (gqa, lambda: gqa(dtype=torch.float32), "query must be torch.float16"),
        (causal_gqa, lambda: gqa() | causal(512), "2048 x 2048"),
        (gqa, changed(gqa, actual_seq_lengths=[3, 1]), "running totals"),
        (gqa, changed(gqa, actual_seq_lengths=[1, 3]), "up to T=4"),
        (calls.mla_prefill, changed(calls.mla_prefill, actual_seq_lengths_kv=[5, 9]), "up to T"),
        (causal_gqa, changed(causal_gqa, atten_mask=lower), "above its diagonal"),
        (causal_gqa, changed(causal_gqa, atten_mask=None), "needs a mask"),
        (gqa, changed(gqa, key=rand(2, 128, 256), value=rand(2, 128, 256)), "all 3 blocks"),
        (lambda: gqa(size=64), lambda: gqa(size=96), "head sizes"),
        (gqa, lambda: gqa(keys=(257, 7)), "too narrow"),
        (gqa, changed(gqa, block_table=ints([0, 4], [1, 1])), "outside the cache"),
        (gqa, changed(gqa, block_table=ints([0, 1], [2, 3], [0, 0])), "B rows"),
        (gqa, changed(gqa, key=rand(4, 256, 128).mT), "key must be contiguous"),
        (gqa, changed(gqa, pse_shift=rand(1, 4, 3, 130)), "not emulated: the argument pse_shift"),
        (lambda: mla_decode((16, 1)) | causal(), lambda: mla_decode((17, 1)) | causal(), "16 q"),
    ]


def scatter_cases():
    valid = calls.scatter
    return [
        (valid, changed(valid, cache_mode="PA_NZ"), "not emulated"),
        (valid, changed(valid, slot_mapping=ints(1, 1, 2)), "must not repeat"),
        (valid, changed(valid, slot_mapping=ints(1, 256, 2)), "outside the cache"),
        (valid, cast(valid, "value", torch.float16), "value must be torch.bfloat16"),
    ]


def norm_cases():
    valid = calls.add_rms_norm
    return [
        (valid, changed(valid, gamma=rand(16)), "gamma must have shape"),
        (valid, cast(valid, "gamma", torch.float32), "gamma must be torch.bfloat16"),
        (valid, changed(valid, x1=rand(0, 32), x2=rand(0, 32)), "not be empty"),
    ]


def gating_cases():
    valid = calls.gating
    return [
        (valid, changed(valid, group_count=8), "more than 2 experts"),
        (valid, changed(valid, renorm=1), "renorm must be 0"),
        (valid, changed(valid, k=9), "k must fit"),
        (valid, cast(valid, "x", torch.bfloat16), "bias must be torch.bfloat16"),
    ]


def routing_cases():
    valid = calls.routing
    return [
        (valid, cast(valid, "expert_idx", torch.int64), "expert_idx must be torch.int32"),
        (valid, changed(valid, active_expert_range=[2, 5]), "out of range"),
        (valid, changed(valid, expert_num=3), "exceeds expert_num"),
        (valid, changed(valid, row_idx_type=1), "not emulated"),
    ]


def unpermute_cases():
    valid = calls.unpermute
    return [
        (valid, cast(valid, "sorted_indices", torch.int64), "must be torch.int32"),
        (valid, changed(valid, sorted_indices=ints(-1, 0, 1, 2, 3, 5)), "out of range"),
        (valid, changed(valid, sorted_indices=ints(0, 0, 1, 2, 3, 5)), "must not repeat"),
    ]


def grouped_cases():
    valid, quantised = calls.grouped, calls.grouped_int8
    return [
        (valid, changed(valid, group_type=None), "group_type must be"),
        (valid, changed(valid, weight=[rand(3, 32, 8)]), "K differs"),
        (valid, cast(valid, "group_list", torch.int32), "group_list must be torch.int64"),
        (valid, changed(valid, group_list=torch.tensor([2, 2, 3])), "more rows than x"),
        (valid, changed(valid, weight=[rand(1, 16, 8)], group_list=torch.tensor([6])), "length 1"),
        (quantised, changed(quantised, scale=[torch.rand(3, 8)]), "scale must be torch.bfloat16"),
    ]


def quant_matmul_cases():
    valid = calls.quant_matmul
    return [
        (valid, changed(valid, x2=int8(16, 16)), "K differs"),
        (valid, changed(valid, pertoken_scale=torch.rand(3, 1)), "pertoken_scale must have shape"),
        (valid, changed(valid, output_dtype=torch.float16, bias=rand(16).half()), "bias must be"),
        (valid, changed(valid, output_dtype=None), "not emulated"),
    ]


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        (V1, attention_cases),
        (V2, attention_cases),
        ("npu_scatter_pa_kv_cache", scatter_cases),
        ("npu_add_rms_norm", norm_cases),
        ("npu_moe_gating_top_k", gating_cases),
        ("npu_moe_init_routing_v2", routing_cases),
        ("npu_moe_token_unpermute", unpermute_cases),
        ("npu_grouped_matmul", grouped_cases),
        ("npu_quant_matmul", quant_matmul_cases),
    ],
)
def test_wrong_calls_are_rejected(name, cases):
    for valid, wrong, reason in cases():
        call(name, **valid())
        with pytest.raises(RuntimeError, match=reason):
            call(name, **wrong())


def test_only_v2_gives_the_lse_of_absorbed_mla():
    call(V2, **mla_decode(), softmax_lse_flag=True)
    with pytest.raises(RuntimeError, match="v1 has no LSE"):
        call(V1, **mla_decode(), softmax_lse_flag=True)


def test_rms_norm_needs_a_gamma_of_the_right_size_on_the_device():
    x = rand(3, 32).npu()
    torch.ops.npu.npu_rms_norm(x, rand(32).npu())
    with pytest.raises(RuntimeError, match="gamma must have shape"):
        torch.ops.npu.npu_rms_norm(x, rand(16).npu())
    with pytest.raises(RuntimeError, match="on one device"):
        torch.ops.npu.npu_rms_norm(x, rand(32))


def test_swiglu_needs_a_contiguous_input():
    x = rand(3, 32).npu()
    torch.ops.npu.npu_swiglu(x)
    with pytest.raises(RuntimeError, match="contiguous"):
        torch.ops.npu.npu_swiglu(x[:, :16])


def test_rotary_mul_limits_its_layout_and_its_tables():
    table = rand(1, 1000, 1, 8).cos()
    call("npu_rotary_mul", rand(1, 1000, 2, 8), table, table, "interleave")
    with pytest.raises(RuntimeError, match="below 1000"):
        call("npu_rotary_mul", rand(500, 1000, 2, 8), table, table, "interleave")
    with pytest.raises(RuntimeError, match=r"\[-1, 1\]"):
        call("npu_rotary_mul", rand(1, 1000, 2, 8), table * 1.2, table)


def test_dynamic_quant_takes_no_float32():
    call("npu_dynamic_quant", rand(3, 32))
    with pytest.raises(RuntimeError, match=r"x must be torch\.float16"):
        call("npu_dynamic_quant", torch.rand(3, 32))
