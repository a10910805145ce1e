"""Each reference against a plain formula that shares no code with it."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

from tests.ut.emulator import calls
from tests.ut.emulator.calls import BLOCK, V1, V2, call, causal, rand


def assert_near(found, expected):
    torch.testing.assert_close(found.double(), expected.double(), rtol=1e-2, atol=1e-2)


def plain_attention(arguments, window=math.inf):
    """One query row and one head at a time. The result is (tokens, heads, size)."""
    heads, kv_heads = arguments["num_heads"], arguments["num_key_value_heads"]
    table, kv_ends = arguments.get("block_table"), arguments["actual_seq_lengths_kv"]

    def context(name, request):
        rows = arguments[name].double()
        if table is None:
            return rows[([0, *kv_ends])[request] : kv_ends[request]]
        rows = rows.reshape(len(rows), BLOCK, kv_heads, -1)
        positions = torch.arange(kv_ends[request])
        return rows[table[request, positions // BLOCK], positions % BLOCK]

    outputs, lses = [], []
    spans = itertools.pairwise([0, *arguments["actual_seq_lengths"]])
    for request, (start, end) in enumerate(spans):
        for row, head in itertools.product(range(start, end), range(heads)):
            kv_head = head * kv_heads // heads
            scores = sum(
                context(f"key{part}", request)[:, kv_head]
                @ arguments[f"query{part}"][row, head].double()
                for part in ("", "_rope")
                if f"query{part}" in arguments
            )
            stop = len(scores) - (end - 1 - row if "atten_mask" in arguments else 0)
            seen = slice(max(0, stop - window), stop)
            weights = (scores[seen] * arguments["scale"]).exp()
            outputs.append(weights @ context("value", request)[seen, kv_head] / weights.sum())
            lses.append(weights.sum().log())
    return torch.stack(outputs).unflatten(0, (-1, heads)), torch.stack(lses).view(-1, heads, 1)


@pytest.mark.parametrize("name", [V1, V2])
@pytest.mark.parametrize("form", [calls.gqa, calls.mla_prefill])
def test_attention_unmasked_and_causal(name, form):
    for arguments in (form(), form() | causal()):
        found = call(name, **arguments, softmax_lse_flag=True)
        for pair in zip(found, plain_attention(arguments), strict=True):
            assert_near(*pair)


def test_attention_in_a_band():
    arguments = calls.gqa() | causal() | {"sparse_mode": 4, "pre_tokens": 4, "next_tokens": 0}
    assert_near(call(V1, **arguments)[0], plain_attention(arguments, window=5)[0])


@pytest.mark.parametrize("tokens", [1, 3])
def test_absorbed_mla_in_each_layout(tokens):
    arguments = calls.mla_decode((tokens, tokens)) | (causal() if tokens > 1 else {})
    output, lse = plain_attention(arguments)
    batched = {
        name: arguments[name].view(2, tokens, 4, -1).transpose(1, 2).contiguous()
        for name in ("query", "query_rope")
    }
    for layout, changes, *expected in [
        ("TND", {}, output, lse),
        ("TND_NTD", {}, output.transpose(0, 1), lse),
        (
            "BNSD_NBSD",
            batched | {"actual_seq_lengths": None},
            output.view(2, tokens, 4, 512).permute(2, 0, 1, 3),
            lse.view(2, tokens, 4, 1).transpose(1, 2),
        ),
    ]:
        found = call(V2, **arguments | changes | {"input_layout": layout}, softmax_lse_flag=True)
        for pair in zip(found, expected, strict=True):
            assert_near(*pair)


def test_a_row_that_sees_no_key_is_zero_with_an_infinite_lse():
    arguments = calls.mla_decode((1, 3), keys=(0, 2)) | causal()
    output, lse = call(V2, **arguments, softmax_lse_flag=True)
    assert not output[:2].any()
    assert (lse[:2] == math.inf).all()
    assert lse[2:].isfinite().all()


def test_scatter_writes_its_slots_and_skips_padding():
    before = calls.scatter()
    arguments = calls.on_device(before)
    torch.ops.npu.npu_scatter_pa_kv_cache(**arguments)
    for name in ("key", "value"):
        expected = before[f"{name}_cache"]
        expected[1, 2], expected[0, 5] = before[name][0], before[name][2]
        assert torch.equal(arguments[f"{name}_cache"].cpu(), expected)


def test_norms_and_swiglu():
    x1, x2, gamma = calls.add_rms_norm().values()
    assert_near(call("npu_rms_norm", x1, gamma, 0.1)[0], functional.rms_norm(x1, (32,), gamma, 0.1))
    output, rstd, total = call("npu_add_rms_norm", x1, x2, gamma, 0.1)
    assert_near(total, x1 + x2)
    assert_near(output, functional.rms_norm(x1.float() + x2, (32,), gamma.float(), 0.1))
    assert_near(total.float() * rstd * gamma, output)
    assert_near(call("npu_swiglu", x1), functional.silu(x1[:, :16].float()) * x1[:, 16:])


def test_rotary_mul_is_a_complex_product():
    pairs = torch.randn(1, 5, 2, 4, dtype=torch.complex64)
    angle = torch.randn(1, 5, 1, 4)
    for mode, join in {
        "half": lambda a, b: torch.cat((a, b), -1),
        "interleave": lambda a, b: torch.stack((a, b), -1).flatten(-2),
    }.items():
        x, angles, turned = join(pairs.real, pairs.imag), join(angle, angle), (1j * angle).exp()
        found = call("npu_rotary_mul", x, angles.cos(), angles.sin(), mode)
        assert_near(found, join((pairs * turned).real, (pairs * turned).imag))


def test_gating_chooses_groups_by_their_two_best_biased_scores():
    arguments = calls.gating()
    weights, experts, _ = call("npu_moe_gating_top_k", **arguments)
    for row, scores in enumerate(arguments["x"].sigmoid()):
        biased = (scores + arguments["bias"]).tolist()
        groups = sorted(range(4), key=lambda g: -sum(sorted(biased[4 * g : 4 * g + 4])[2:]))[:2]
        chosen = sorted((e for e in range(16) if e // 4 in groups), key=lambda e: -biased[e])[:3]
        assert experts[row].tolist() == chosen
        assert_near(weights[row], 2.5 * scores[chosen] / scores[chosen].sum())


def test_softmax_gating_is_not_renormalised():
    x = torch.randn(5, 8)
    assert_near(call("npu_moe_gating_top_k", x, 2)[0], x.softmax(-1).topk(2).values)


def test_routing_sorts_by_expert_and_poisons_the_rows_of_others():
    arguments = calls.routing()
    rows, index, counts, _ = call(
        "npu_moe_init_routing_v2", **arguments, active_expert_range=[2, 4]
    )
    assert index.tolist() == [2, -1, -1, 0, 1, 3]
    assert (counts.tolist(), counts.dtype) == ([2, 2], torch.int64)
    assert torch.equal(rows[:4], arguments["x"][[1, 2, 0, 2]])
    assert rows[4:].isnan().all()


def test_unpermute_sums_the_weighted_rows_of_each_token():
    rows, index, probs = (arguments := calls.unpermute()).values()
    expected = [sum(rows[index[2 * t + k]].float() * probs[t, k] for k in (0, 1)) for t in range(3)]
    assert_near(call("npu_moe_token_unpermute", **arguments), torch.stack(expected))


@pytest.mark.parametrize("form", [calls.grouped, calls.grouped_int8])
def test_grouped_matmul_poisons_the_rows_of_no_group(form):
    arguments = form()
    (found,) = call("npu_grouped_matmul", **arguments)
    for row, group in enumerate([0, 0, 2, 2, 2]):
        expected = arguments["x"][0][row].float() @ arguments["weight"][0][group].float()
        if "scale" in arguments:
            expected *= arguments["scale"][0][group].float() * arguments["per_token_scale"][0][row]
        assert_near(found[row], expected)
    assert found[5].isnan().all()


def test_quantising_and_multiplying_in_int8():
    x, arguments = rand(3, 32), calls.quant_matmul()
    quantised, scale = call("npu_dynamic_quant", x)
    assert quantised.abs().amax(1).tolist() == [127] * 3
    restored = quantised * scale[:, None]
    assert ((restored - x).abs() <= scale[:, None] * 0.501).all()
    bias = 100 * rand(16)
    found = call(
        "npu_quant_matmul", **arguments | {"x1": quantised, "pertoken_scale": scale}, bias=bias
    )
    assert_near(found, restored @ (arguments["x2"] * arguments["scale"]) + bias)


def test_weight_only_products_add_their_offset():
    x, weight, scale, offset = rand(3, 32), calls.int8(32, 16), rand(16) / 64, 20 * rand(16)
    expected = x.double() @ ((weight + offset.double()) * scale.double())
    assert_near(call("npu_weight_quant_batchmatmul", x, weight, scale, offset), expected)
    arguments = {"antiquant_scale": [scale[None]], "antiquant_offset": [offset[None]]}
    arguments |= {"group_list": torch.tensor([3]), "split_item": 2, "group_type": 0}
    (found,) = call("npu_grouped_matmul", x=[x], weight=[weight[None]], **arguments)
    assert_near(found, expected)


def test_int4_is_laid_out_as_torch_npu_packs_it():
    """torch_npu packs on the CPU, so this is its real layout and not the emulator's."""
    from tests.emulator import runtime  # loads the stand-in, which only the emulated process has
    from tests.emulator.operators.matmul import unpack_int4

    values = torch.randint(-8, 8, (4, 16), dtype=torch.int32)
    on_device = values.to("npu")
    with runtime.plain_torch():
        words = torch.ops.npu.npu_convert_weight_to_int4pack(on_device)
    assert unpack_int4(words.cpu()).tolist() == values.tolist()
