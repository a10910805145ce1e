"""The service on several nodes, and with prefill apart from decode, over stand-ins."""

# ruff: noqa: F811  (the imported fixtures are also argument names)

import os
import signal

import pytest

from hwplugin.launch.plan import make_split_plan
from hwplugin.launch.service.messages import State
from tests.e2e import traffic
from tests.e2e.hosts import wait_until
from tests.ut.launch.conftest import across, launch, unused_port  # noqa: F401
from tests.ut.launch.launchers import ANSWERING, HEAD, SECONDS
from tests.ut.launch.plans import plan_for
from tests.ut.launch.test_service import (  # noqa: F401
    KEY,
    all_serve,
    assert_a_rolling_restart_fails_no_request,
    client,
    ready,
    restarts,
    serve,
    split,
)

pytestmark = pytest.mark.host_only


def test_a_rolling_restart_of_both_roles_fails_no_request(serve, split, client):
    assert_a_rolling_restart_fails_no_request(serve(split), client)


def test_a_replica_on_two_nodes_restarts_on_both(serve, across, client):
    head, follower = (serve(across, node, "--restart") for node in (0, 1))
    ready(head)
    os.kill(follower.stand_ins.calls()[0]["pids"][0], signal.SIGKILL)
    status = head.shows(lambda now: restarts(now) == [1] and all_serve(now))
    assert status.replicas[0].last_failure == "Replica 0 on node 1 got signal 9."
    follower.process.kill()
    assert head.says("Node 1 has gone")
    follower = serve(across, 1, "--restart")
    head.shows(lambda now: restarts(now) == [2] and all_serve(now))
    assert "so requests fail" in head.command("restart").stdout
    assert wait_until(lambda: len(follower.stand_ins.calls()) == 2, SECONDS)
    assert (len(head.survivors()), len(follower.survivors())) == (1, 1)
    head.process.terminate()
    follower.assert_ends(0, "the head has been stopped")


def test_a_follower_that_is_stopped_lets_its_head_drain(launch, across):
    head, follower = (launch(across, node, role=ANSWERING) for node in (0, 1))
    assert follower.says("ready, served")
    stream, _ = traffic.Client(across.port).begin_stream(tokens=80)
    follower.process.terminate()
    assert wait_until(lambda: not follower.survivors(), SECONDS)
    assert stream.is_whole
    follower.assert_ends(0, "stopping on SIGTERM")
    head.assert_ends(1, "Node 1 has been stopped")


def test_a_follower_lets_its_other_replica_drain_after_a_failure(launch, unused_port):
    plan = plan_for("--host", HEAD, nodes=2, span=2, tp=2, order=range(2), port=unused_port)
    head, follower = (launch(plan, node, role=ANSWERING) for node in (0, 1))
    assert all(follower.says(f"replica {n}: ready, served") for n in (0, 1))
    stream, _ = traffic.Client(plan.port + 1).begin_stream(tokens=80)
    os.kill(follower.stand_ins.calls()[0]["pids"][0], signal.SIGKILL)
    assert wait_until(lambda: not follower.survivors(), SECONDS)
    assert stream.is_whole
    for node in (head, follower):
        node.assert_ends(1, "Replica 0 on node 1 got signal 9")


def test_restart_is_for_all_of_a_group_or_for_none(launch, across):
    nodes = [launch(across, 0, "--restart"), launch(across, 1)]
    assert wait_until(lambda: any("has --restart" in n.log.read_text() for n in nodes), SECONDS)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("mismatched", "status 500 (the hashes differ)"), ("recomputing", "took no cache over")],
)
def test_a_pair_that_cannot_transfer_is_never_ready(serve, split, tmp_path, fault, cause):
    (tmp_path / fault).touch()
    node = serve(split, folder=tmp_path)
    node.assert_ends(1, cause)
    assert "ready" not in node.log.read_text()


def test_every_pair_is_tried_and_each_engine_has_its_own_port(serve, split):
    node = serve(split)
    ready(node)
    before_ready = node.log.read_text().partition("router: ready")[0]
    assert before_ready.count("a request went through") == 4
    settings = [call["environment"] for call in node.stand_ins.calls()]
    assert len({one["VLLM_NIXL_SIDE_CHANNEL_PORT"] for one in settings}) == 4
    assert sorted(one["CUDA_VISIBLE_DEVICES"] for one in settings) == ["0", "1", "2", "3"]


@pytest.fixture
def two_groups(unused_port):
    """On one machine, only roles give two nodes different ports."""
    return make_split_plan(*(plan_for("--host", HEAD, port=unused_port + n) for n in (0, 1)))


def test_another_group_reports_to_the_first_node_if_it_has_the_key(serve, two_groups, client):
    first = serve(two_groups)
    assert first.says("prefill 0: started")
    serve(two_groups, 1, key="another").assert_ends(2, "another VLLM_API_KEY")
    assert first.status().replicas[1].state is State.UNKNOWN
    second = serve(two_groups, 1)
    assert ready(first).is_whole
    assert client.complete().is_whole
    assert first.command("restart").returncode == 0
    assert len(second.stand_ins.calls()) == 2
    first.process.terminate()
    assert second.says("the first node has gone")
    first.process.wait(SECONDS)
    assert serve(two_groups, key="another").says("prefill 0: started")
    assert not wait_until(lambda: second.process.poll() is not None, 3)
    assert traffic.Client(two_groups.roles[1].port, key=KEY).complete().is_whole


def test_with_restarts_a_missing_group_holds_nobody_up(serve, unused_port, client):
    plan = plan_for(nodes=2, port=unused_port)
    first = serve(plan, 0, "--restart", "--join-timeout", 1)
    assert first.says("router: ready")
    assert client.complete().is_whole
    assert [one.state for one in first.status().replicas] == [State.READY, State.UNKNOWN]


def test_the_first_node_does_not_wait_for_ever(serve, two_groups):
    serve(two_groups, 0, "--join-timeout", 1).assert_ends(1, "No word from node(s) 1")
