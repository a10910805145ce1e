"""MoE dispatch and combine between processes."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.ut.emulator.calls import assert_near, assert_rejected, ints, on_device, rand, use_chip
from tests.ut.emulator.test_hccl import configured_group, on_ranks

DISPATCH, COMBINE = "npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"
A2, A3 = "Ascend910B3", "Ascend910_9391"
IDS = ints([3, 0], [1, 2], [2, 3])


def shared(rank, group=None):
    name = (group or configured_group())._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    return {"group_ep": name, "ep_world_size": 2, "ep_rank_id": rank, "moe_expert_num": 4}


def combine_call(outputs, weights, **common):
    """Expert e multiplies its rows by e + 1."""
    rows, scales, assist, counts, ep_counts, _, expand_scales = outputs
    if rows.dtype == torch.int8:
        rows = (rows * scales[:, None]).bfloat16()
    second = torch.arange(len(rows), device="npu") >= counts[0]
    return common | {
        "expand_x": rows * (2 * common["ep_rank_id"] + second + 1)[:, None],
        "assist_info_for_combine": assist,
        "ep_send_counts": ep_counts,
        "expert_scales": weights,
        "expand_scales": expand_scales,
    }


def layer(x, weights, quant_mode=0, **common):
    outputs = getattr(torch.ops.npu, DISPATCH)(x, quant_mode=quant_mode, **common)
    return getattr(torch.ops.npu, COMBINE)(**combine_call(outputs, weights, **common)), outputs


def expected(x, ids, weights):
    return x.cpu() * ((ids.cpu() + 1) * weights.cpu()).sum(1, keepdim=True)


@pytest.mark.parametrize("soc", [A2, A3])
def test_tokens_reach_their_experts_and_return_also_in_a_graph(soc):
    def body(rank):
        torch.manual_seed(rank)
        x, ids, weights = on_device((rand(3, 1024), IDS, torch.rand(3, 2)))
        group, own = shared(rank), slice(0, 3 - 2 * rank)
        found, outputs = layer(x[own], weights[own], 2, expert_ids=ids[own], global_bs=6, **group)
        assert_near(found, expected(x, ids, weights)[own])
        assert outputs[3].tolist() == [[2, 1], [2, 3]][rank]
        assert outputs[1].isnan().tolist() == [row >= (3, 5)[rank] for row in range(12)]
        mask, graph = torch.ones(3, dtype=torch.bool, device="npu"), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            found, _ = layer(x, weights, expert_ids=ids, x_active_mask=mask, **group)
        for active in (2, 3 * rank):
            ids.copy_(IDS.roll(active + rank, 0))
            mask.copy_(torch.arange(3) < active)
            ids[active:] = -1
            graph.replay()
            assert found[active:].isnan().all()
            if active:
                assert_near(found[:active], expected(x, ids, weights)[:active])

    use_chip(soc)
    on_ranks(2, body)


def test_wrong_calls_are_rejected():
    def body(rank):
        group = configured_group()
        common = on_device(shared(rank, group) | {"expert_ids": IDS})
        valid, weights = common | {"x": rand(3, 64).npu()}, torch.rand(3, 2).npu()
        uneven = {"x": rand(rank + 1, 64), "expert_ids": IDS[: rank + 1]}
        cases = {
            "no communicator": {"group_ep": "ep"},
            "this is rank": {"ep_rank_id": 1 - rank},
            "must lie in": {"expert_ids": IDS - 1},
            "must not repeat": {"expert_ids": IDS // 2},
            "come first": {"x_active_mask": torch.tensor([True, False, True])},
            "a mask needs": {"x_active_mask": torch.ones(3, dtype=torch.bool), "global_bs": 8},
            "global_bs must": {"global_bs": 4},
            "ranks differ": uneven,
            "needs ranks in": {"comm_alg": "hierarchy"},
        }
        assert_rejected(DISPATCH, valid, cases)
        for reason, changes in {
            "expand_scales is needed": {"expand_scales": None},
            "untouched": {"ep_send_counts": ints(0, 0, 0, 0).npu()},
            "those of dispatch": {"expert_ids": IDS.flip(0).npu()},
        }.items():
            right = combine_call(getattr(torch.ops.npu, DISPATCH)(**valid), weights, **common)
            with pytest.raises(RuntimeError, match=reason):
                getattr(torch.ops.npu, COMBINE)(**right | changes)
        with pytest.raises(RuntimeError, match="no other use"):
            dist.all_reduce(weights, group=group)
        dist.all_reduce(weights)
        with pytest.raises(RuntimeError, match="no other use"):
            getattr(torch.ops.npu, DISPATCH)(**valid | shared(rank, dist.group.WORLD))

    on_ranks(2, body)


@pytest.mark.parametrize("soc", [A2, A3])
def test_only_an_a3_takes_the_buffer_size_of_the_group(soc):
    def body(rank):
        valid = {"x": rand(3, 1024), "expert_ids": IDS}
        valid |= shared(rank, configured_group(hccl_buffer_size=8))
        if soc == A3:
            big = {"x": rand(384, 1024), "expert_ids": IDS.repeat(128, 1)}
            assert_rejected(DISPATCH, valid, {"12 MB, not 8": big})
        else:
            with pytest.raises(RuntimeError, match="5 MB, not 4"):
                getattr(torch.ops.npu, DISPATCH)(**on_device(valid))

    use_chip(soc)
    os.environ["HCCL_BUFFSIZE"] = "4"
    on_ranks(2, body)


def test_the_limits_of_large_groups():
    from tests.emulator.operators.exchange_rules import Sizes, check

    # The sizes in MB are worked out by hand from the page's formulas.
    for soc, algorithm, tokens, megabytes in (
        (A3, "fullmesh_v1", 32, 240),
        (A3, "fullmesh_v1", 256, 1919),
        (A2, "fullmesh", 32, 228),
        (A2, "hierarchy", 32, 125),
    ):
        use_chip(soc)
        sizes = Sizes(32, 256, tokens, 7168, 8)
        check(algorithm, sizes, megabytes, megabytes)
        with pytest.raises(RuntimeError, match=f"{megabytes} MB"):
            check(algorithm, sizes, megabytes - 1, megabytes - 1)
    for soc, algorithm, sizes, reason in (
        (A2, "fullmesh", Sizes(12, 24, 8, 64, 2), "ranks in"),
        (A2, "fullmesh", Sizes(8, 12, 8, 64, 2), "equally"),
        (A2, "fullmesh", Sizes(8, 8, 257, 64, 2), "BS up to 256"),
        (A2, "hierarchy", Sizes(16, 16, 512, 80, 2), "H in"),
        (A3, "fullmesh_v1", Sizes(12, 24, 512, 512, 2), "H in"),
        (A3, "fullmesh_v2", Sizes(12, 24, 8, 1024, 13), "1 to 12"),
    ):
        use_chip(soc)
        with pytest.raises(RuntimeError, match=reason):
            check(algorithm, sizes, 200, 200)
