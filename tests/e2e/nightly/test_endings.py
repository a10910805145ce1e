"""How `vllm serve` ends when one of its processes is killed, or when it is asked to stop."""

import pytest

from hwplugin.harness.server import LOOPBACK, START_SECONDS, Server
from tests.e2e.hosts import wait_until
from tests.e2e.layouts import FAILURE_SECONDS, FLAGS, across_nodes

pytestmark = pytest.mark.host_only

PORT = 8000
ADDRESS = ("--host", LOOPBACK, "--port", PORT)
UNASKED = "Error: The server has stopped, though nobody asked it to. "


@pytest.fixture
def start(start_node, tiny_model):
    return lambda *flags, **settings: start_node(tiny_model("qwen3"), *FLAGS, *flags, **settings)


def wait_until_healthy(node, host):
    server = Server(PORT, log=None)
    with host.entered():
        wait_until(lambda: node.process.poll() is not None or server.is_healthy(), START_SECONDS)
    assert node.process.poll() is None, node.log


def cause_of_failure(node):
    assert node.process.wait(FAILURE_SECONDS) == 1
    last_line = node.log.splitlines()[-1]
    print(last_line)
    assert last_line.startswith(UNASKED)
    return last_line


def assert_nothing_is_left(host):
    wait_until(lambda: not (host.processes() or host.shared_files()), FAILURE_SECONDS / 2)
    assert (host.processes(), host.shared_files()) == ([], [])


def engine_core(host):
    [core] = (process for process in host.processes() if "::EngineCor" in process.name())
    return core


def test_a_killed_worker_fails_both_nodes(start, hosts):
    follower = start("-tp", 2, *across_nodes(hosts[0], 1), host=hosts[1])
    head = start("-tp", 2, *across_nodes(hosts[0], 0), *ADDRESS, host=hosts[0])
    wait_until_healthy(head, hosts[0])
    hosts[1].workers()[0].kill()
    assert "VllmWorker-1 died unexpectedly" in cause_of_failure(follower)
    assert "lost its link to rank 1" in cause_of_failure(head)


def test_a_killed_engine_core_fails_its_headless_node_and_the_api_servers(start, hosts):
    flags = ("-dp", 2, "--data-parallel-size-local", 1, "--data-parallel-address", hosts[0].address)
    follower = start(*flags, "--headless", "--data-parallel-start-rank", 1, host=hosts[1])
    head = start(*flags, *ADDRESS, host=hosts[0])
    wait_until_healthy(head, hosts[0])
    engine_core(hosts[1]).kill()
    assert "EngineCore_DP1 was killed by signal 9" in cause_of_failure(follower)
    engine_core(hosts[0]).terminate()
    assert "EngineCore_DP0" in cause_of_failure(head)


def test_a_signal_is_no_failure_even_if_the_workers_get_it_first(start, hosts):
    follower = start("-tp", 2, *across_nodes(hosts[0], 1), host=hosts[1])
    head = start("-tp", 2, *across_nodes(hosts[0], 0), *ADDRESS, host=hosts[0])
    wait_until_healthy(head, hosts[0])
    on_the_head = hosts[0].processes()
    follower.process.terminate()
    for process in reversed(on_the_head):
        process.terminate()
    assert [node.process.wait(FAILURE_SECONDS) for node in (head, follower)] == [0, 0]


@pytest.mark.parametrize(("victims", "method"), [("front end", "fork"), ("all", "spawn")])
def test_a_killed_server_leaves_nothing(start, hosts, victims, method):
    host = hosts[0]
    node = start("-tp", 2, *ADDRESS, host=host, VLLM_WORKER_MULTIPROC_METHOD=method)
    wait_until_healthy(node, host)
    if victims == "all":
        host.kill_all()
    node.process.kill()
    node.process.wait()
    assert_nothing_is_left(host)
