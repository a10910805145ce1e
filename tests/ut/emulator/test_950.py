"""The 950, for which torch_npu has host code of its own in many operators."""

import pytest
import torch

from tests.ut.emulator import calls, test_exchange, test_prolog, test_quantising, test_sparse
from tests.ut.emulator.calls import V1, V2, assert_near, assert_rejected, call, int8, ints, nz
from tests.ut.emulator.test_hccl import on_ranks
from tests.ut.emulator.test_references import plain_attention

SOC = "Ascend950PR_9599"


def test_it_shares_most_operators_with_an_a3():
    calls.use_chip(SOC)
    assert torch.npu.utils.get_soc_version() == 260
    for name, valid in {
        V1: calls.gqa,
        V2: calls.mla_prefill,
        "npu_scatter_pa_kv_cache": calls.scatter,
        "npu_add_rms_norm": calls.add_rms_norm,
        "npu_moe_gating_top_k": calls.gating,
        "npu_grouped_matmul": calls.grouped_int8,
        "npu_quant_matmul": calls.quant_matmul,
    }.items():
        call(name, **valid())
    test_prolog.test_the_prolog_is_its_four_paths(0, False)
    test_prolog.test_the_cache_write_skips_padding_and_still_returns_its_row()
    test_prolog.test_attention_reads_the_packed_cache()
    test_quantising.test_routing_quantises_the_rows_of_a_later_range_of_experts()
    test_quantising.test_the_norm_returns_values_sum_and_scale()
    test_quantising.test_swiglu_gates_with_the_right_half_unless_told()
    test_sparse.test_the_indexer_chooses_as_our_kernel_does()
    test_sparse.test_attention_is_our_kernels()
    with pytest.raises(RuntimeError, match="does not run on"):
        call("npu_moe_gating_top_k_softmax", calls.rand(2, 4))


def test_one_token_mla_decode_in_bnsd():
    calls.use_chip(SOC)
    packed = calls.mla_decode()
    batched = {name: packed[name][:, :, None] for name in ("query", "query_rope")}
    batched |= {"input_layout": "BNSD", "actual_seq_lengths": None}
    assert_near(call(V2, **packed | batched)[0][:, :, 0], plain_attention(packed)[0])


def test_its_own_rules_for_experts():
    calls.use_chip(SOC)
    valid = calls.unpermute() | {"sorted_indices": ints(-1, 0, 1, 2, 3, 5)}
    cases = {"out of range": {"sorted_indices": ints(-2, 0, 1, 2, 3, 5)}}
    assert_rejected("npu_moe_token_unpermute", valid, cases)
    weight = int8(1, 32, 64)
    valid = {"x": int8(4, 32), "weight": [weight], "weight_scale": [torch.rand(1, 64)]}
    valid |= {"x_scale": torch.rand(4), "group_list": torch.tensor([4])}
    assert_rejected(
        "npu_grouped_matmul_swiglu_quant_v2", valid, {"in ND": {"weight": [nz(weight)]}}
    )


def test_dispatch_needs_the_weights():
    def body(rank):
        x, ids, weights = calls.on_device(
            (calls.rand(3, 1024), test_exchange.IDS, torch.rand(3, 2))
        )
        common = test_exchange.shared(rank) | {"expert_ids": ids}
        dispatch = getattr(torch.ops.npu, test_exchange.DISPATCH)
        with pytest.raises(RuntimeError, match="needs expert_scales"):
            dispatch(x, **common)
        for quant_mode in (0, 2):
            outputs = dispatch(x, expert_scales=weights, quant_mode=quant_mode, **common)
            found = call(
                test_exchange.COMBINE, **test_exchange.combine_call(outputs, weights, **common)
            )
            assert_near(found, test_exchange.expected(x, ids, weights))

    calls.use_chip(SOC)
    on_ranks(2, body)
