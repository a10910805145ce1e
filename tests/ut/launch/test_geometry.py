"""Who owns which device, rank and port, over random clusters."""

import random
from collections import Counter

import pytest

from hwplugin.errors import BadInputError
from hwplugin.launch.plan import MAX_PORT, make_plan
from hwplugin.launch.processes import processes_by_node
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.placement import Placement
from tests.ut.launch.plans import plan_for

TRIALS = 6000


def random_placements():
    generator = random.Random(0)
    for _ in range(TRIALS):
        layout = Layout(*(generator.choice([1, 1, 2, 3, 4]) for _ in range(3)))
        order = tuple(generator.sample(range(16), generator.randint(1, 12)))
        sizes = generator.randint(1, 9), generator.randint(1, 4), generator.randint(1, 6)
        port = generator.choice([generator.randint(1, MAX_PORT - 12), 21500, 24500, 27500])
        yield Placement(layout, sizes[0], order, *sizes[1:]), port


def can_be_laid_out(placement):
    """By dealing the ranks out, with none of Placement's arithmetic."""
    layout, span = placement.layout, placement.nodes_per_replica
    node_of = [rank * span // layout.devices for rank in range(layout.devices)]
    sizes = set(Counter(node_of).values())
    if len(set(node_of)) < span or len(sizes) > 1:
        return False
    engines = [
        set(node_of[start:][: layout.engine_devices])
        for start in range(0, len(node_of), layout.engine_devices)
    ]
    if any(
        len(one) > 1 and one & other for one in engines for other in engines if one is not other
    ):
        return False
    free, size = [len(placement.device_order)] * placement.nodes, sizes.pop()
    for _ in range(placement.replicas):
        roomy = [node for node, count in enumerate(free) if count >= size][:span]
        if len(roomy) < span:
            return False
        for node in roomy:
            free[node] -= size
    return True


def test_a_geometry_is_refused_exactly_when_it_cannot_be_laid_out():
    for placement, _ in random_placements():
        assert (placement.objection() is None) == can_be_laid_out(placement), placement


def value_of(flag, command):
    return [int(command[command.index(flag) + 1])] if flag in command else []


def test_no_device_has_two_owners_and_no_port_is_used_twice():
    valid = [
        (placement, port) for placement, port in random_placements() if not placement.objection()
    ]
    assert sum(p.nodes_per_replica > 1 and p.side_by_side > 1 for p, _ in valid) > 100
    for placement, port in valid:
        plan = make_plan("org/model", "a-device", "cuda", placement, [], port)
        assert plan.placement() == placement
        replicas = {}
        for node, processes in processes_by_node(plan).items():
            assert 0 <= node < placement.nodes
            devices = [device for process in processes for device in process.devices]
            assert len(set(devices)) == len(devices)
            assert set(devices) <= set(placement.device_order)
            ports = [plan.internal_port]
            for process in processes:
                command = process.command("head")
                flags = ("--port", "--master-port", "--data-parallel-rpc-port")
                named = [port for flag in flags for port in value_of(flag, command)]
                assert process.listening_ports() == (named if process.is_head else [])
                ports += named
                replicas.setdefault(process.share.replica, []).append((process, command))
            assert len(set(ports)) == len(ports)
            assert max(ports) <= MAX_PORT
        assert sorted(replicas) == list(range(placement.replicas))
        for members in replicas.values():
            shares, commands = [p.share for p, _ in members], [command for _, command in members]
            assert [r for s in shares for r in s.ranks] == list(range(placement.layout.devices))
            assert all(len(share.devices) == len(share.ranks) for share in shares)
            assert {share.head_node for share in shares} == {shares[0].node}
            assert ["--headless" in c for c in commands] == [False] + [True] * (len(shares) - 1)
            assert len({tuple(value_of("--master-port", c)) for c in commands}) == 1


def test_plans_with_different_api_ports_can_share_a_node():
    first, second = (plan_for(order=range(8), port=port) for port in (8000, 8008))
    assert not set(first.internal_ports()) & set(second.internal_ports())


def test_replicas_that_would_pass_the_last_port_are_refused():
    with pytest.raises(BadInputError, match="API ports 65535 to 65536"):
        plan_for(order=range(2), port=MAX_PORT)
