"""`hwplugin launch` over stand-ins for vLLM, with every node on this machine's loopback."""

import os
import signal
import socket

import pytest

from hwplugin.errors import HwpluginError
from hwplugin.launch import network
from hwplugin.launch.node import prepare_node
from tests.e2e.hosts import wait_until
from tests.ut.launch.launchers import HEAD, SECONDS
from tests.ut.launch.plans import plan_for


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["INT", "TERM"])
def test_readiness_is_reported_and_a_signal_is_passed_on(launch, pair, tmp_path, number):
    (tmp_path / "loading").touch()
    node = launch(pair, folder=tmp_path)
    assert node.says('"GET /health HTTP/1.1" 503')
    assert not node.says("ready", seconds=0.5)
    (tmp_path / "loading").unlink()
    assert all(node.says(f"replica {n}: ready at http://{HEAD}:{pair.port + n}") for n in (0, 1))
    node.process.send_signal(number)
    node.assert_ends(0, f"stopping on {number.name}")
    assert [file.read_text() for file in tmp_path.glob("signal-*")] == [number.name] * 2


def test_one_death_ends_all_even_those_that_ignore_signals(launch, pair):
    node = launch(pair, 0, "--stop-timeout", 0, role="stubborn")
    assert wait_until(lambda: len(node.survivors()) == 4, SECONDS)
    os.kill(node.stand_ins.calls()[1]["pids"][0], signal.SIGKILL)
    node.assert_ends(1, "Replica 1 on node 0 got signal 9")


def test_a_server_that_leaves_by_itself_is_a_failure(launch, pair):
    launch(pair, role="").assert_ends(1, "exited with status 0")


@pytest.mark.parametrize("which", ["API", "link", "master"])
def test_a_busy_port_is_found_before_anything_starts(launch, across, which):
    port = dict(zip(("link", "master"), across.internal_ports(), strict=False)).get(
        which, across.port
    )
    with socket.create_server((HEAD, port)):
        head = launch(across)
        head.assert_ends(1, f"Cannot listen on port {port}")
    assert "started" not in head.log.read_text()


def test_a_second_launch_is_refused_while_the_first_loads(launch, pair):
    first = launch(pair, role="loading")
    assert first.says("replica 1: started")
    second = launch(pair)
    second.assert_ends(1, f"Another `hwplugin launch` on this node has port {pair.port}")
    assert second.stand_ins.calls() == []
    first.process.kill()
    first.process.wait()
    assert launch(pair).says("replica 1: ready")


def test_another_servers_answer_is_not_taken_for_ours(launch, pair):
    node = launch(pair, role="loading")
    assert node.says("replica 1: started")
    with socket.create_server((HEAD, pair.port)) as stranger:
        stranger.settimeout(SECONDS)
        for _ in range(2):  # it asks again only if it did not believe the first answer
            with stranger.accept()[0] as probe:
                probe.recv(1024)
                probe.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
    assert "ready" not in node.log.read_text()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("GLOO_SOCKET_IFNAME", "enp99s0", "names 'enp99s0', and this node has no such interface"),
        ("GLOO_SOCKET_IFNAME", "lo,enp99s0", "names 'enp99s0'"),
        ("VLLM_HOST_IP", "192.0.2.1", "'192.0.2.1', which is not an address of this node"),
        ("VLLM_HOST_IP", "a..b", "not an address of this node"),
    ],
)
@pytest.mark.parametrize("nodes", [1, 2])
def test_another_nodes_settings_are_refused(monkeypatch, nodes, name, value, cause):
    monkeypatch.setenv(name, value)
    with pytest.raises(HwpluginError, match=f"{name}.*{cause}"):
        prepare_node(plan_for(nodes=nodes, span=nodes, tp=nodes), 0, HEAD)


def test_a_follower_may_come_first_and_stops_with_its_head(launch, across):
    follower = launch(across, 1)
    assert follower.says("started")
    head = launch(across)
    assert follower.says(f"ready, served by {HEAD}")
    head.process.terminate()
    head.assert_ends(0, "stopping on SIGTERM")
    follower.assert_ends(0, "the head has been stopped")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_launcher_that_is_killed_takes_the_group_along(launch, across, victim):
    nodes = [launch(across, node, role="serving") for node in (0, 1)]
    assert nodes[1].says("ready")
    nodes[victim].process.kill()
    nodes[1 - victim].assert_ends(1, f"Node {victim} has gone")
    assert wait_until(lambda: not nodes[victim].survivors(), SECONDS)


def test_the_head_outlasts_nodes_that_do_not_belong(launch, across):
    head = launch(across)
    assert head.says("ready")
    with socket.create_connection((HEAD, across.internal_port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
    other_plan = across.model_copy(update={"model": "another/model"})
    launch(other_plan, 1).assert_ends(2, "is not node 0 of this plan")
    follower = launch(across, 1)
    assert follower.says("ready, served")
    launch(across, 1).assert_ends(2, "already has a node 1")
    assert (head.process.poll(), follower.process.poll()) == (None, None)


@pytest.mark.parametrize("node", [0, 1])
def test_nobody_waits_for_ever(launch, across, node):
    launch(across, node, "--join-timeout", 1).assert_ends(1, f"No word from node(s) {1 - node}")


def test_an_idle_node_has_nothing_to_do(launch):
    launch(plan_for(nodes=2, replicas=1), 1).assert_ends(0, "leaves node 1 idle")


@pytest.mark.parametrize(
    ("node", "head", "cause"),
    [
        (None, HEAD, "Give --node-rank"),
        (3, None, "Nodes 2 to 3 of the cluster form a group.* address of node 2"),
        (2, "192.0.2.1", "Node 2 is a head, but 192.0.2.1 is not this machine's"),
        (1, "192.0.2.1", "VLLM_HOST_IP is 127.0.0.1"),
        (1, "0.0.0.0", "other nodes cannot reach"),
        (1, "a..b", "does not resolve"),
    ],
)
def test_a_wrong_index_or_head_is_explained(node, head, cause):
    with pytest.raises(HwpluginError, match=cause):
        prepare_node(plan_for(nodes=4, span=2, tp=2), node, head)


def test_a_vllm_without_hwplugin_gets_no_middleware(launch, pair):
    node = launch(pair, VLLM_API_KEY="n\u00f6t\nfor a header\u2026")
    assert node.says("replica 1: ready")
    assert "cannot load hwplugin's middleware" in node.log.read_text()
    assert "--middleware" not in node.stand_ins.calls()[1]["arguments"]


@pytest.mark.parametrize("hosts", [("", HEAD), (HEAD, "0.0.0.0")])
def test_a_port_on_every_interface_is_reserved_on_each(unused_port, hosts):
    first, second = (network.reserved(host, unused_port) for host in hosts)
    with first, pytest.raises(HwpluginError, match="Another `hwplugin launch`"), second:
        pass
    with network.reserved(HEAD, unused_port), network.reserved("127.0.0.2", unused_port):
        pass


def test_a_heads_name_is_asked_for_until_it_leads_to_the_head(monkeypatch):
    answers, lookup = [None, "127.0.0.2", "127.0.0.2", HEAD, HEAD], socket.getaddrinfo

    def late_and_stale(name, *arguments, **options):
        if name == "localhost" and (name := answers.pop(0)) is None:
            raise socket.gaierror
        return lookup(name, *arguments, **options)

    with socket.create_server((HEAD, 0)) as head:
        monkeypatch.setattr(socket, "getaddrinfo", late_and_stale)
        assert network.await_address("localhost", head.getsockname()[1], SECONDS, print) == HEAD
