"""One deployment over two hosts, through vLLM's own flags and through Ray."""

import secrets
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.e2e import layouts
from tests.e2e.engine import engine_environment
from tests.e2e.hosts import INTERFACE, wait_until
from tests.e2e.layouts import FLAGS, across_nodes

pytestmark = pytest.mark.host_only

START_SECONDS = 300
RAY_PORT = 6379
RAY_TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex()}
DP_RPC_PORT = 29700
ANY_ADDRESS = {"*", "0.0.0.0", "[::]"}


def wildcard_listeners(hosts):
    return {port for host in hosts for address, port in host.listeners() if address in ANY_ADDRESS}


@pytest.mark.parametrize(
    ("flags", "workers", "victim"),
    [(("-tp", 2, "-ep"), 1, 0), (("-tp", 2, "-pp", 2), 2, 1), (("-tp", 2, "-pp", 2), 2, 0)],
    ids=["tp across", "pp across", "pp across, head killed"],
)
def test_a_replica_over_two_hosts(
    start_engine, start_node, tiny_model, hosts, flags, workers, victim
):
    head, other = hosts
    model = tiny_model("deepseek_v3")
    start_node(model, *FLAGS, *flags, *across_nodes(head, 1), host=other)
    with start_engine(model, *FLAGS, *flags, *across_nodes(head, 0), host=head) as engine:
        assert [len(host.workers()) for host in hosts] == [workers] * 2
        assert wildcard_listeners(hosts) == set()
        layouts.assert_parity(engine, model)
        layouts.assert_a_fault_ends_everything(engine, hosts, hosts[victim].workers()[-1].kill)


def test_an_engine_stops_waiting_for_a_last_stage_that_died_in_silence(
    start_engine, start_node, tiny_model, hosts
):
    head, other = hosts
    model = tiny_model("deepseek_v3")
    flags = (*FLAGS, "-pp", 2)

    def kill_both_stages():
        [first], [last] = head.workers(), other.workers()
        last.suspend()  # so that it cannot report the loss of the first
        time.sleep(2)
        last.kill()
        first.kill()

    start_node(model, *flags, *across_nodes(head, 1), host=other)
    with start_engine(model, *flags, *across_nodes(head, 0), host=head) as engine:
        layouts.assert_a_fault_ends_everything(engine, hosts, kill_both_stages)


def test_two_hosts_and_a_killed_rank(start_engine, start_node, tiny_model, hosts):
    head, other = hosts
    model = tiny_model("deepseek_v3")
    flags = (*FLAGS, "-tp", 2, "-dcp", 2, "-ep")
    start_node(model, *flags, *across_nodes(head, 1), host=other)
    with start_engine(model, *flags, *across_nodes(head, 0), host=head) as engine:
        assert "spans nodes" in engine.log
        assert "hwplugin uses the a2a DCP merge" in engine.log
        assert [len(host.workers()) for host in hosts] == [1, 1]
        stores = {address for address, port in head.listeners() if port == layouts.MASTER_PORT}
        assert stores == {head.address}
        layouts.assert_parity(engine, model)
        layouts.assert_matmuls_get_the_merged_heads_apart(engine)
        layouts.assert_a_fault_ends_everything(engine, hosts, other.workers()[0].kill)


def test_nodes_that_disagree_say_on_what(start_node, tiny_model, hosts):
    head, other = hosts
    model = tiny_model("deepseek_v3")
    nodes = [
        start_node(model, *FLAGS, "-tp", 2, *across_nodes(head, 0), host=head),
        start_node(
            model, *FLAGS, "-pp", 2, *across_nodes(head, 1), host=other, HWPLUGIN_DCP_MERGE="a2a"
        ),
    ]
    assert wait_until(lambda: all(node.process.poll() for node in nodes), 180)
    for node in nodes:
        assert "HWPLUGIN_DCP_MERGE is auto on rank 0 but a2a on rank 1" in node.log
        assert "--tensor-parallel-size is 2 on rank 0 but 1 on rank 1" in node.log
        assert "Loading weights" not in node.log


def test_data_parallel_experts_over_two_hosts(start_engine, start_node, tiny_model, hosts):
    head, other = hosts
    model = tiny_model("deepseek_v3")
    flags = (*FLAGS, "-dp", 2, "-ep", "--data-parallel-size-local", 1)
    flags += ("--data-parallel-address", head.address, "--data-parallel-rpc-port", DP_RPC_PORT)
    start_node(model, *flags, "--headless", "--data-parallel-start-rank", 1, host=other)
    with start_engine(model, *flags, "--api-server-count", 1, host=head) as engine:
        assert [len(host.workers()) for host in hosts] == [1, 1]
        assert wildcard_listeners(hosts) == set()
        layouts.assert_parity(engine, model)
        assert min(engine.metric_by_engine("request_success_total").values()) > 0
        layouts.assert_a_fault_ends_everything(engine, hosts, other.workers()[0].kill)


def test_a_node_that_falls_silent_ends_the_request(start_engine, start_node, tiny_model, hosts):
    head, other = hosts
    model = tiny_model("deepseek_v3")
    start_node(model, *FLAGS, "-tp", 2, *across_nodes(head, 1), host=other)
    with start_engine(model, *FLAGS, "-tp", 2, *across_nodes(head, 0), host=head) as engine:
        layouts.assert_a_fault_ends_everything(
            engine, hosts, lambda: other.run("ip", "link", "set", INTERFACE, "down")
        )


def test_a_node_of_another_size_is_refused_and_may_try_again(
    start_engine, start_node, tiny_model, hosts
):
    head, other = hosts
    model = tiny_model("deepseek_v3")
    wrong = start_node(model, *FLAGS, "-tp", 4, *across_nodes(head, 1), host=other)

    def try_again():
        wrong.process.wait(START_SECONDS)
        return start_node(model, *FLAGS, "-tp", 2, *across_nodes(head, 1), host=other)

    with ThreadPoolExecutor(1) as pool:
        right = pool.submit(try_again)
        with start_engine(model, *FLAGS, "-tp", 2, *across_nodes(head, 0), host=head) as engine:
            layouts.assert_parity(engine, model, new_tokens=2)
    assert "is -tp 2 -pp 1 -dp 1 -pcp 1 on rank 0 but -tp 4" in wrong.log
    # The head has now been stopped in good order, and its follower goes with it.
    assert wait_until(lambda: right.result().process.poll() is not None, layouts.FAILURE_SECONDS)
    assert wait_until(lambda: not other.processes() and not other.shared_files(), 10)


@pytest.fixture
def ray_hosts(hosts):
    head, other = hosts
    ray = Path(sys.executable).with_name("ray")
    # Short, because Ray's socket paths start with it.
    with tempfile.TemporaryDirectory() as folder:
        roles = {
            head: (
                "--head",
                f"--port={RAY_PORT}",
                "--include-dashboard=false",
                "--temp-dir",
                folder,
            ),
            other: (f"--address={head.address}:{RAY_PORT}",),
        }
        for host, role in roles.items():
            sizes = ("--num-gpus=1", "--num-cpus=2", f"--object-store-memory={2**27}")
            command = (ray, "start", *role, *sizes, f"--node-ip-address={host.address}")
            # The daemons would choose no backend at all, were the driver's settings not sent.
            environment = engine_environment(host, HWPLUGIN_BACKEND="off", **RAY_TOKEN)
            host.run(*command, "--disable-usage-stats", env=environment)
        yield hosts
        for host in hosts:
            host.kill_all()


def test_a_replica_through_ray(start_engine, tiny_model, ray_hosts):
    head = ray_hosts[0]
    model = tiny_model("deepseek_v3")
    flags = (*FLAGS, "-tp", 2, "-dcp", 2, "-ep", "--distributed-executor-backend", "ray")
    settings = {
        "HWPLUGIN_BACKEND": "host",
        "HWPLUGIN_DCP_MERGE": "ag_rs",
        "HWPLUGIN_HOST_THREADS": "1",
    }
    address = f"{head.address}:{RAY_PORT}"
    with start_engine(
        model, *flags, host=head, RAY_ADDRESS=address, **RAY_TOKEN, **settings
    ) as engine:
        assert engine.ask_workers("settings") == [settings] * 2
        workers = engine.ask_workers("describe")
        assert {worker["address"] for worker in workers} == {host.address for host in ray_hosts}
        assert [worker["threads"] for worker in workers] == [1, 1]
        stores = {address for address, port in head.listeners() if port == workers[0]["store_port"]}
        assert stores == {head.address}
        layouts.assert_parity(engine, model)
