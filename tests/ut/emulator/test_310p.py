"""What a 310P lacks, its own rules, and its ATB operators."""

import os
import subprocess

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from tests import emulator
from tests.ut.emulator import calls
from tests.ut.emulator.calls import assert_near, assert_rejected, call, int8, ints, nz, on_device
from tests.ut.emulator.test_device import mixed_work
from tests.ut.emulator.test_hccl import npu, on_ranks

SOC = "Ascend310P3"
TABLE = ints([2, 0], [1, 3])


def use_310p():
    calls.use_chip(SOC)
    torch.npu.set_compile_mode(jit_compile=False)


def half(*shape):
    return calls.rand(*shape, dtype=torch.float16)


def atb(name, **arguments):
    import torch_npu

    getattr(torch_npu, name)(**arguments)


def blank_cache(acl_format=29):
    shape = (4, 4, 16, 16)
    return torch.ops.npu.empty_with_format(
        shape, dtype=torch.float16, device="npu", acl_format=acl_format
    )


class Attention:
    """Two requests, with 20 and 3 tokens in the cache."""

    def __init__(self):
        self.keys, self.values = half(24, 2, 32), half(24, 2, 32)
        self.caches = {"key_cache": blank_cache(), "value_cache": blank_cache()}
        slots = ints(*range(32, 48), *range(4), 16, 17, 18, -1)
        self.write = on_device({"key": self.keys, "value": self.values, "slot_indices": slots})
        atb("_npu_reshape_and_cache", **self.write, **self.caches)

    def arguments(self, tokens):
        tensors = {"query": half(tokens, 4, 32), "out": half(tokens, 4, 32), "block_table": TABLE}
        sizes = {"num_kv_heads": 2, "num_heads": 4, "scale_value": 0.2}
        return on_device(tensors | {"context_lens": ints(20, 3)}) | sizes | self.caches

    def assert_attended(self, arguments, spans):
        for query, found, span in zip(arguments["query"], arguments["out"], spans, strict=True):
            context = (x[slice(*span)].transpose(0, 1).float() for x in (self.keys, self.values))
            expected = functional.scaled_dot_product_attention(
                query.cpu().float()[:, None], *context, scale=0.2, enable_gqa=True
            )
            assert_near(found, expected[:, 0])


def test_torch_operators_work_but_for_what_the_chip_lacks():
    use_310p()
    for found, expected in zip(mixed_work("npu"), mixed_work("cpu"), strict=True):
        torch.testing.assert_close(found.cpu(), expected)
    x, index = half(2, 32).npu(), torch.tensor([0]).npu()
    for reason, use in {
        "no torch.bfloat16 arithmetic": x.bfloat16,
        "no random numbers": x.exponential_,
        "index_fill_ does not run": lambda: x.index_fill_(0, index, 1),
        "is bfloat16": lambda: call("npu_add_rms_norm", **calls.add_rms_norm()),
        "does not run on an Ascend310P3": lambda: call(calls.V1, **calls.gqa(dtype=torch.float16)),
        "width in 32s": lambda: call("npu_swiglu", half(2, 48)),
        "gamma must be torch.float16": lambda: call("npu_rms_norm", x, torch.rand(32)),
        "jit_compile=True": lambda: call("npu_rotary_mul", *[half(1, 2, 1, 128).cos()] * 3),
    }.items():
        with pytest.raises(RuntimeError, match=reason):
            use()


def test_operators_are_compiled_at_run_time_until_that_is_turned_off():
    calls.use_chip(SOC)
    x = torch.ones(2, device="npu")
    assert (x + x).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="aclop"), torch.npu.graph(torch.npu.NPUGraph()):
        x + x


def test_hccl_has_no_broadcast_and_no_int64_sum():
    def body(rank):
        use_310p()
        dist.all_reduce(x := npu([rank + 1], torch.float16))
        assert x.item() == 3
        dist.all_gather_into_tensor(both := npu([0, 0], torch.int64), npu([rank], torch.int64))
        assert both.tolist() == [0, 1]
        with pytest.raises(RuntimeError, match=r"cannot reduce torch\.int64"):
            dist.all_reduce(both)
        with pytest.raises(RuntimeError, match="cannot broadcast"):
            dist.broadcast(x, 0)

    calls.use_chip(SOC)
    on_ranks(2, body)


def test_rope_works_in_place():
    use_310p()
    name, angles, query = "npu_apply_rotary_pos_emb", torch.rand(1, 3, 1, 32), half(1, 3, 2, 64)
    cos, sin = (table.repeat(1, 1, 1, 2).half() for table in (angles.cos(), angles.sin()))
    valid = on_device({"query": query, "key": query[:, :, :1], "cos": cos, "sin": sin})
    returned, _ = call(name, **valid)
    turned = torch.complex(*query.float().chunk(2, -1)) * (1j * angles).exp()
    expected = torch.cat((turned.real, turned.imag), -1)
    assert_near(returned, expected)
    assert_near(valid["key"], expected[:, :, :1])
    cases = {
        "must be half": {"rotary_mode": "interleave"},
        "64 or 128": {"query": half(1, 3, 2, 32)},
    }
    assert_rejected(name, valid, cases)


def test_experts_in_float16_and_int8():
    use_310p()
    x, logits, experts = half(3, 32), half(3, 4), int8(4, 16, 32)
    weights, ids, _ = call("npu_moe_gating_top_k_softmax", logits, k=2)
    assert ids.equal(logits.topk(2).indices.int())
    assert_near(weights, logits.float().softmax(1).topk(2).values)
    assert_rejected("npu_moe_gating_top_k_softmax", {"x": logits}, {"1024": {"x": half(1025, 4)}})
    routing = {"x": x, "expert_idx": ids, "expert_num": 4, "expert_tokens_num_type": 1}
    rows, places, totals, _ = call("npu_moe_init_routing_v2", **routing)
    assert totals.dtype == torch.int32
    assert totals.tolist() == [(ids <= expert).sum() for expert in range(4)]
    cases = {"all the experts": {"active_expert_range": [2, 4]}, "no scales": {"quant_mode": 1}}
    assert_rejected("npu_moe_init_routing_v2", routing, cases)
    scales = torch.rand(4, 16) / 100
    plain = experts * scales[..., None]
    expected = torch.einsum("tk,tknh,th->tn", weights.float(), plain[ids], x.float())
    in_half = {"x": [rows], "weight": [nz(plain.mT.half().contiguous())], "split_item": 2}
    in_half |= {"group_type": 0, "group_list": totals.long()}
    in_int8 = {"x": rows, "quantized_weight": nz(experts), "weight_scale": scales}
    in_int8 |= {"group_list": totals.long()}
    for results in (
        call("npu_grouped_matmul", **in_half)[0],
        call("npu_quant_grouped_matmul_dequant", **in_int8),
    ):
        assert_near(call("npu_moe_token_unpermute", results, places, weights), expected, 0.03)
    short = {"group_list": totals.long().clamp(max=5)}
    assert_rejected("npu_grouped_matmul", in_half, {"every row": short})
    cases = {"int64": {"group_list": totals}, "K differs": {"quantized_weight": int8(4, 32, 16)}}
    assert_rejected("npu_quant_grouped_matmul_dequant", in_int8, cases)


def test_int8_weights_are_tiled_before_they_are_transposed():
    use_310p()
    x, weight, scale = half(3, 32), int8(16, 32), torch.rand(16) / 100
    values, scales = call("npu_dynamic_quant", x)
    valid = {"x1": values, "x2": nz(weight).T, "scale": scale, "pertoken_scale": scales}
    valid["output_dtype"] = torch.float16
    assert_near(call("npu_quant_matmul", **valid), x.float() @ (weight.T * scale))
    assert_rejected("npu_quant_matmul", valid, {"transposed": {"x2": nz(weight.T.contiguous())}})


def test_a_graph_of_decode_reads_new_lengths_with_no_update():
    use_310p()
    attention, graph = Attention(), torch.npu.NPUGraph()
    assert (
        attention.caches["key_cache"].cpu()[0, :, 1].flatten().equal(attention.keys[17].flatten())
    )
    arguments = attention.arguments(2)
    with torch.npu.graph(graph):
        atb("_npu_paged_attention", **arguments)
    for first, second in ((20, 3), (17, 1)):
        arguments["context_lens"].copy_(ints(first, second))
        graph.replay()
        attention.assert_attended(arguments, [(0, first), (20, 20 + second)])


def test_mixed_batches_and_wrong_calls_of_atb():
    use_310p()
    attention, name = Attention(), "_npu_paged_attention_splitfuse_v2"
    mask = torch.ones(2048, 2048, dtype=torch.float16).triu(1).npu()
    valid = attention.arguments(3) | {"seq_len": ints(2, 1), "mask_type": 5}
    valid["mask"] = (mask * -10000).triu(1)  # whose zeros have no sign
    atb(name, **valid)
    attention.assert_attended(valid, [(0, 19), (0, 20), (20, 23)])
    for reason, changes in {
        "seq_len must be on the host": {"seq_len": ints(2, 1).npu()},
        "on one device": {"context_lens": ints(20, 3)},
        "add up": {"seq_len": ints(2, 3)},
        "above its diagonal": {"mask": mask},
        "must be in NZ": {"key_cache": blank_cache(2)},
        "view of the NZ": {"key_cache": blank_cache()[:2]},
        "key_cache must have shape": {"num_kv_heads": 4},
        "too narrow": {"context_lens": ints(33, 3).npu()},
    }.items():
        with pytest.raises(RuntimeError, match=reason):
            atb(name, **valid | changes)


def test_the_bindings_find_atb_only_where_nnal_is_installed():
    import torch_npu

    del os.environ["LD_LIBRARY_PATH"]
    command = ["ldd", f"{torch_npu.__path__[0]}/lib/libop_plugin_atb.so"]
    for options, missing in (
        ({"soc": SOC}, False),
        ({"soc": SOC, "nnal": False}, True),
        ({}, True),
    ):
        listing = subprocess.check_output(command, env=os.environ | emulator.environment(**options))
        assert (b"libatb.so => not found" in listing) == missing
