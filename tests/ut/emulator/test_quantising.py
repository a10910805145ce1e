"""The operators that end by quantising: their values, once scaled back, and their refusals."""

import torch
from torch.nn import functional

from tests.ut.emulator import calls
from tests.ut.emulator.calls import assert_near, assert_rejected, call, int8, ints, nz, rand


def assert_quantised(values, scales, expected):
    """Rows past those expected must be unwritten."""
    rows = len(expected)
    assert values[:rows].abs().amax(1).eq(127).all()
    for row in range(rows):
        assert_near(values[row] * scales[row], expected[row], 0.006)
    assert scales[rows:].isnan().all()


def swiglu(x):
    half = x.shape[1] // 2
    return functional.silu(x[:, :half].float()) * x[:, half:]


def test_routing_quantises_the_rows_of_a_later_range_of_experts():
    valid = calls.routing() | {"quant_mode": 1, "active_expert_range": [2, 4]}
    rows, places, counts, scales = call("npu_moe_init_routing_v2", **valid)
    assert (places.tolist(), counts.tolist()) == ([2, -1, -1, 0, 1, 3], [2, 2])
    assert_quantised(rows, scales, valid["x"][[1, 2, 0, 2]])
    cases = {"x must be": {"x": int8(3, 8)}, "smoothing scale": {"scale": torch.rand(3)}}
    assert_rejected("npu_moe_init_routing_v2", valid, cases)


def test_unpermute_does_not_read_the_row_of_a_zero_weight():
    rows = rand(4, 8)
    rows[[0, 3]] = torch.nan
    valid = {"permuted_tokens": rows, "sorted_indices": ints(2, 0, 0, 1)}
    valid["probs"] = torch.tensor([[2.0, 0], [0, 1]])
    assert_near(call("npu_moe_token_unpermute", **valid), torch.stack((2 * rows[2], rows[1])))
    cases = {
        "must not repeat": {"sorted_indices": ints(1, 0, 0, 1)},
        "out of range": {"sorted_indices": ints(2, -1, 0, 1)},
    }
    assert_rejected("npu_moe_token_unpermute", valid, cases)


def test_the_norm_returns_values_sum_and_scale():
    name, valid = "npu_add_rms_norm_dynamic_quant", calls.add_rms_norm()
    values, _, total, scales, _ = call(name, **valid)
    assert total.equal(valid["x1"] + valid["x2"])
    exact = valid["x1"].float() + valid["x2"]
    assert_quantised(values, scales, functional.rms_norm(exact, (32,), valid["gamma"].float()))
    assert_rejected(name, valid, {"gamma must be": {"gamma": torch.rand(32)}})


def test_swiglu_gates_with_the_right_half_unless_told():
    name, x = "npu_dequant_swiglu_quant", rand(3, 128)
    assert_quantised(*call(name, x, quant_mode=1), swiglu(x.roll(64, 1)))
    valid = {
        "x": int8(4, 128).int(),
        "weight_scale": torch.rand(2, 128) / 20,
        "activation_scale": torch.rand(4, 1),
        "group_index": torch.tensor([1, 2]),
        "activate_left": True,
        "quant_mode": 1,
    }
    wide = (valid["x"] * valid["activation_scale"])[:3] * valid["weight_scale"][[0, 1, 1]]
    assert_quantised(*call(name, **valid), swiglu(wide))
    cases = {
        "static": {"quant_mode": 0},
        "goes with int32": {"x": rand(4, 128)},
        "activation_scale must have shape": {"activation_scale": torch.rand(4)},
        "multiple of 64": {"x": int8(4, 64).int(), "weight_scale": torch.rand(2, 64)},
    }
    assert_rejected(name, valid, cases)


def test_the_fused_expert_matmul():
    name, weight = "npu_grouped_matmul_swiglu_quant_v2", int8(3, 32, 64)
    valid = {
        "x": int8(4, 32),
        "weight": [nz(weight)],
        "weight_scale": [torch.rand(3, 64) / 100],
        "x_scale": torch.rand(4) / 100,
        "group_list": torch.tensor([2, 2, 3]),
    }
    experts = (weight * valid["weight_scale"][0][:, None])[[0, 0, 2]]
    tokens = (valid["x"] * valid["x_scale"][:, None])[:3]
    expected = swiglu(torch.einsum("tk,tkn->tn", tokens, experts))
    assert_quantised(*call(name, **valid), expected)
    counted = valid | {"group_list": torch.tensor([2, 0, 1]), "group_list_type": 1}
    assert_quantised(*call(name, **counted), expected)
    cases = {
        "must be in NZ": {"weight": [weight]},
        "transposed": {"weight": [nz(weight.mT.contiguous()).mT]},
        "group is negative": {"group_list": counted["group_list"]},
        "x_scale must have shape": {"x_scale": torch.rand(4, 1)},
        "page contradicts": {"weight_scale": [valid["weight_scale"][0].bfloat16()]},
    }
    assert_rejected(name, valid, cases)
