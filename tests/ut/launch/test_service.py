"""Restarts, draining and the real router, over stand-ins that answer requests.

nightly/test_service_nodes.py has several nodes, and prefill apart from decode.
"""

import json
import os
import select
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hwplugin.launch.fleet.rolling import is_in_service
from hwplugin.launch.plan import make_split_plan
from hwplugin.launch.service.messages import State
from hwplugin.launch.service.steps import RECOVERY_SECONDS, BackOff
from tests.e2e import traffic
from tests.e2e.hosts import wait_until
from tests.environment import child_environment
from tests.ut.launch.launchers import ANSWERING, HEAD, SECONDS
from tests.ut.launch.plans import HWPLUGIN, plan_for

KEY = "a-key-for-the-test"
BURST = 200


@pytest.fixture
def client():
    with socket.create_server((HEAD, 0)) as probe:
        return traffic.Client(probe.getsockname()[1], key=KEY)


@pytest.fixture
def serve(launch, client):
    def serve(plan, node=0, *flags, key=KEY, **options):
        flags = ("--router-port", client.port, "--router-host", HEAD, *flags)
        return launch(plan, node, *flags, role=ANSWERING, VLLM_API_KEY=key, **options)

    return serve


@pytest.fixture
def split(unused_port):
    prefill = plan_for("--host", HEAD, order=range(2), port=unused_port)
    decode = plan_for("--host", HEAD, order=range(2, 4), port=unused_port + 2)
    return make_split_plan(prefill, decode, share_nodes=True)


def all_serve(status):
    return status.router and status.router.state is State.READY and serve_all(status)


def serve_all(status):
    return status.replicas and all(map(is_in_service, status.replicas))


def ready(node):
    assert node.says("router: ready"), node.log.read_text()
    return node.shows(all_serve)


def restarts(status):
    return [replica.restarts for replica in status.replicas]


def test_a_dead_and_then_a_frozen_replica_come_back_while_the_other_serves(serve, pair, client):
    node = serve(pair, 0, "--restart", "--stall-timeout", 4)
    first, second = ready(node).replicas
    with traffic.steady_load(client) as outcomes:
        assert wait_until(lambda: len(outcomes) > 8, SECONDS)
        os.kill(first.pid, signal.SIGKILL)
        node.shows(lambda now: restarts(now) == [1, 0] and all_serve(now))
        (node.stand_ins.folder / f"frozen-{second.pid}").touch()
        status = node.shows(lambda now: restarts(now) == [1, 1] and all_serve(now))
    traffic.assert_only_begun_streams_were_lost(outcomes, most=4)
    assert [replica.last_failure for replica in status.replicas] == [
        "Replica 0 on node 0 got signal 9.",
        "Replica 1 on node 0 made no progress for 4 s.",
    ]
    shown = node.command("status")
    assert (shown.returncode, shown.stderr) == (0, "")
    assert "Kernels of replica 0, replica 1:\n  hwplugin uses STAND_IN" in shown.stdout
    assert json.loads(node.command("status", "--json").stdout)["replicas"][1]["restarts"] == 1
    assert all(f"\n[replica {n}] INFO" in node.log.read_text() for n in (0, 1))


def test_an_idle_replica_is_not_frozen_and_a_frozen_idle_one_is_found(launch, pair):
    node = launch(pair, 0, "--restart", "--stall-timeout", 4, role=ANSWERING)
    assert node.says("replica 0: ready")
    assert node.says("replica 1: ready")
    (node.stand_ins.folder / f"frozen-{node.shows(serve_all).replicas[1].pid}").touch()
    assert restarts(node.shows(lambda now: restarts(now)[1] and serve_all(now))) == [0, 1]


def assert_a_rolling_restart_fails_no_request(node, client):
    before = ready(node)
    with traffic.steady_load(client) as outcomes:
        result = node.command("restart")
    assert (result.returncode, result.stderr) == (0, "")
    assert restarts(node.status()) == [1] * len(before.replicas)
    assert traffic.lost(outcomes) == []
    assert len(outcomes) > 10


def test_a_rolling_restart_fails_no_request(serve, pair, client):
    assert_a_rolling_restart_fails_no_request(serve(pair), client)


def test_a_rolling_restart_ends_at_a_replica_that_does_not_come_back(serve, pair, client):
    node = serve(pair, 0, "--restart")
    ready(node)
    (node.stand_ins.folder / "broken").touch()
    result = node.command("restart")
    assert result.returncode == 1
    assert "exited with status 1, after: The weights are missing." in result.stderr
    assert restarts(node.status())[1] == 0
    assert client.complete().is_whole
    assert node.command("status").returncode == 1


def test_a_stop_turns_new_requests_away_and_lets_a_stream_finish(launch, pair):
    node = launch(pair, role=ANSWERING)
    assert node.says("replica 0: ready")
    direct = traffic.Client(pair.port)
    stream, thread = direct.begin_stream(tokens=100)
    node.process.terminate()
    assert node.says("replica 0: draining")
    assert (direct.complete().status, direct.send("GET", "/health").status) == (503, 503)
    thread.join()
    assert stream.is_whole
    node.assert_ends(0, "stopping on SIGTERM")
    assert "--shutdown-timeout 30" in " ".join(node.stand_ins.calls()[0]["arguments"])


@pytest.mark.parametrize(("seconds", "is_whole"), [(30, True), (1, False)])
def test_a_stream_through_the_router_has_the_stop_timeout(serve, pair, client, seconds, is_whole):
    node = serve(pair, 0, "--stop-timeout", seconds)
    router = psutil.Process(ready(node).router.pid)
    helpers = router.children()
    stream, thread = client.begin_stream(tokens=60 if is_whole else 2000)
    node.process.terminate()
    node.assert_ends(0, "stopping on SIGTERM")
    thread.join()
    assert stream.is_whole is is_whole
    assert helpers
    assert not any(process.is_running() for process in (router, *helpers))


def test_a_replica_that_never_starts_is_given_up(launch, pair, tmp_path):
    (tmp_path / "broken").touch()
    node = launch(pair, 0, "--restart", role=ANSWERING, folder=tmp_path)
    node.assert_ends(1, "starting again in 2 s")
    assert "The weights are missing. It has failed 3 times" in node.log.read_text().splitlines()[-1]


def test_the_pause_doubles_until_a_replica_has_recovered():
    back_off = BackOff()
    assert [back_off.after(0) for _ in range(8)] == [1, 2, 4, 8, 16, 32, 60, 60]
    assert back_off.after(RECOVERY_SECONDS) == 1


def test_a_dead_router_comes_back(serve, pair, client):
    node = serve(pair, 0, "--restart")
    os.kill(ready(node).router.pid, signal.SIGKILL)
    assert restarts(node.shows(lambda now: now.router.restarts and all_serve(now))) == [0, 0]
    assert client.complete().is_whole


def test_a_program_that_is_away_for_a_moment_costs_only_one_replica(launch, pair):
    node = launch(pair, 0, "--restart", role=ANSWERING)
    assert node.says("replica 0: ready")
    victim, program = node.shows(serve_all).replicas[0], node.stand_ins.folder / "vllm"
    away = program.rename(program.with_name("away"))
    os.kill(victim.pid, signal.SIGKILL)
    assert node.says("failed. Cannot run")
    away.rename(program)
    assert restarts(node.shows(serve_all))[1] == 0


def test_a_burst_at_a_new_router_is_served_and_no_proxy_sees_the_key(client):
    with socket.create_server((HEAD, 0)) as proxy, socket.create_server((HEAD, 0)) as metrics:
        url, metrics_port = f"http://{HEAD}:{proxy.getsockname()[1]}", metrics.getsockname()[1]
        metrics.close()
        flags = f"--port {client.port} --prometheus-port {metrics_port} --policy round_robin"
        environment = child_environment(VLLM_API_KEY=KEY, http_proxy=url, no_proxy="", NO_PROXY="")
        router = subprocess.Popen([HWPLUGIN, "router", "--", *flags.split()], env=environment)
        try:
            stranger = traffic.Client(client.port)
            assert wait_until(lambda: stranger.send("GET", "/liveness").status == 401, SECONDS)
            with ThreadPoolExecutor(BURST) as pool:
                answers = pool.map(lambda _: client.send("GET", "/liveness"), range(BURST))
                assert {answer.status for answer in answers} == {200}
        finally:
            router.kill()
            router.wait()
        assert select.select([proxy], [], [], 0)[0] == []


@pytest.mark.parametrize("plan", ["pair", "split"])
def test_no_route_of_the_router_is_open_without_the_key(serve, client, request, plan):
    node = serve(request.getfixturevalue(plan))
    replicas = ready(node).replicas
    for key in (None, "", "wrong", KEY[:-1]):
        stranger = traffic.Client(client.port, key=key)
        statuses = stranger.statuses_on_every_route(replicas[0].url)
        assert set(statuses.values()) == {401}, statuses
    assert client.complete().is_whole
    assert json.loads(client.send("GET", "/workers").text)["total"] == len(replicas)
    router = psutil.Process(node.status().router.pid)
    assert "selection" not in node.log.read_text().replace("[selection.py", "")
    assert KEY not in " ".join(router.cmdline()) + node.log.read_text()


def test_without_a_key_the_router_stays_on_loopback(launch, unused_port, client):
    plan = plan_for(port=unused_port)
    refused = launch(plan, 0, "--router-port", client.port, "--router-host", "0.0.0.0")
    refused.assert_ends(2, "--expose-router-without-key")
    assert refused.stand_ins.calls() == []
    node = launch(plan, 0, "--router-port", client.port, role=ANSWERING)
    sockets = psutil.Process(ready(node).router.pid).net_connections()
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {HEAD}
    assert client.complete().is_whole


def test_status_says_when_nothing_runs(launch, pair):
    node = launch(pair, 0, "--dry-run")
    for command in ("status", "restart"):
        result = node.command(command)
        assert result.returncode == 1
        assert "No `hwplugin launch` on this machine runs this plan" in result.stderr
