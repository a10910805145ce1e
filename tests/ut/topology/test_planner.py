import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwplugin.topology import planner
from hwplugin.topology.machines.fabric import Fabric
from hwplugin.topology.planner import Objective, Wishes
from hwplugin.topology.serving.layout import Layout
from tests.ut.topology.configs import BLOCK_FP8, DENSE, MLA, MOE, make_judge, quantised, rules

LARGE_MLA = MLA | {"num_hidden_layers": 60, "n_routed_experts": 256}  # 180 GiB


def ranking(judge, objective=Objective.THROUGHPUT, **wishes):
    return planner.rank(planner.survey(judge, Wishes(**wishes)), objective)


def test_each_objective_has_its_own_winner():
    judge = make_judge(LARGE_MLA, nodes=1)
    latency, throughput, capacity = (ranking(judge, objective)[0] for objective in Objective)
    assert latency.layout.dp == 1
    assert latency.speed.one_request > 1.2 * throughput.speed.one_request
    assert throughput.speed.cluster > latency.speed.cluster
    assert capacity.memory.tokens * capacity.layout.dp > 4 * latency.memory.tokens


@pytest.mark.parametrize("devices", [3, 5, 6, 12])
def test_odd_counts_get_a_layout_that_uses_every_device(devices):
    ranked = ranking(make_judge(LARGE_MLA, nodes=1, per_node=devices))
    assert any(one.layout.devices * one.placement.replicas == devices for one in ranked)


@pytest.mark.parametrize("objective", Objective)
@pytest.mark.parametrize("level", ["islands", "numa_groups"])
def test_tp_stays_where_the_links_are_fast(objective, level):
    groups = ((0, 2), (1, 3))
    fabric = Fabric(range(4), **{"islands": (), level: groups})
    ranked = ranking(make_judge(LARGE_MLA, nodes=2, fabric=fabric), objective)
    widths = [max(2, one.layout.tp) for one in ranked if one.layout.pp != 3]
    assert widths == sorted(widths)
    assert set(widths) == {2, 4, 8}
    assert ranked[0].placement.device_order == (0, 2, 1, 3)


@pytest.mark.parametrize(
    ("geometry", "wishes", "layout", "replicas"),
    [
        ({"nodes_per_replica": 4}, {}, Layout(tp=4, pp=4), 1),
        ({"nodes_per_replica": 4}, {"pp": 1, "ep": True}, Layout(tp=16, ep=True), 1),
        ({"nodes_per_replica": 4}, {"pp": 2}, Layout(tp=8, pp=2), 1),
        ({"nodes_per_replica": 2}, {}, Layout(tp=4, pp=2), 2),
        ({"nodes_per_replica": 2, "replicas": 4}, {}, Layout(tp=2, pp=2), 4),
        ({"nodes_per_replica": 1}, {"pp": 2}, Layout(tp=2, pp=2), 4),
        ({"nodes_per_replica": 4}, {"tp": 4, "dp": 4, "ep": True}, Layout(4, 1, 4, ep=True), 1),
        ({}, {"tp": 2}, Layout(tp=2), 8),
    ],
)
def test_the_geometry_that_flags_choose(geometry, wishes, layout, replicas):
    (best,) = ranking(make_judge(MLA, nodes=4, per_node=4, **geometry), **wishes)
    assert (best.layout, best.placement.replicas) == (layout, replicas)


def test_more_nodes_are_taken_to_keep_tp_inside_one():
    assert make_judge(MLA, nodes=3).place(Layout(tp=4, pp=3)).nodes_per_replica == 3
    crowded = make_judge(MLA, nodes=2).judge(Layout(tp=4, pp=3))
    assert rules(crowded.warnings) == {"tp_across_nodes"}


def test_a_shared_expert_that_only_dp_mends_is_still_found():
    layouts = [one.layout for one in ranking(make_judge(quantised(MLA, BLOCK_FP8), nodes=4))]
    assert Layout(tp=16, dp=2, ep=True) in layouts
    assert Layout(tp=16, ep=True) not in layouts


def test_the_search_does_not_grow_with_a_large_cluster():
    sizes = [len(planner.survey(make_judge(MLA, nodes=nodes), Wishes())) for nodes in (128, 1250)]
    assert sizes[0] == sizes[1]


def test_the_fewest_devices():
    smallest = next(planner.on_any_number_of_nodes(make_judge(LARGE_MLA, nodes=1, per_node=2)))
    assert smallest.layout.devices == 3
    assert not ranking(make_judge(LARGE_MLA, nodes=1, per_node=2))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from([DENSE, MOE, MLA]),
    st.integers(1, 5),
    st.integers(1, 12),
    st.fixed_dictionaries({}, optional={key: st.integers(1, 4) for key in ("pp", "dp", "dcp")}),
)
def test_every_ranked_layout_keeps_the_wishes_and_has_its_devices(config, nodes, per_node, wishes):
    judge = make_judge(config, nodes=nodes, per_node=per_node)
    surveyed = planner.survey(judge, Wishes(**wishes))
    assert surveyed
    assert len({one.layout for one in surveyed}) == len(surveyed)
    for one in planner.rank(surveyed, Objective.LATENCY):
        assert all(getattr(one.layout, key) == value for key, value in wishes.items())
        owned = {(s.node, device) for s in one.placement.shares() for device in s.devices}
        assert len(owned) == one.layout.devices * one.placement.replicas <= nodes * per_node
