"""The rendezvous store, the roll call and the rank watch, on loopback."""

import queue
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from torch import distributed

from hwplugin.common import platform
from hwplugin.common.ranks import rank_watch, rendezvous, roll_call
from hwplugin.errors import CommunicationError

LOOPBACK = "127.0.0.1"
TOKEN = bytes(range(rank_watch.TOKEN_BYTES))
PATIENCE = 10


def listening_on(port):
    sockets = psutil.Process().net_connections()
    return {x.laddr.ip for x in sockets if x.status == "LISTEN" and x.laddr.port == port}


def test_the_store_listens_on_its_address_alone_and_serves():
    server = rendezvous.bound_store(LOOPBACK, 0, None, True, timedelta(seconds=PATIENCE))
    assert listening_on(server.port) == {LOOPBACK}
    rendezvous.bound_store(host_name=LOOPBACK, port=server.port).set("key", "value")
    assert server.get("key") == b"value"


def test_tenants_of_one_process_share_a_store():
    options = {"host_name": LOOPBACK, "is_master": True, "multi_tenant": True}
    first = rendezvous.bound_store(port=0, **options)
    rendezvous.bound_store(port=first.port, **options).set("key", "value")
    assert first.get("key") == b"value"
    assert listening_on(first.port) == {LOOPBACK}


def test_a_port_in_use_is_torchs_error():
    with (
        socket.create_server((LOOPBACK, 0)) as taken,
        pytest.raises(distributed.DistNetworkError, match="address already in use"),
    ):
        rendezvous.bound_store(LOOPBACK, taken.getsockname()[1], is_master=True)


@pytest.mark.parametrize(
    ("resolves_to", "problem"),
    [("127.0.1.1", "head means 127.0.1.1"), ("192.0.2.1", "not an address of this machine")],
)
def test_an_address_that_other_nodes_could_not_reach_is_not_bound(resolves_to, problem):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (resolves_to, 0))]
    with (
        mock.patch.object(socket, "getaddrinfo", return_value=found),
        mock.patch.object(rendezvous.logger, "warning_once") as warning,
    ):
        assert rendezvous.listen("head", 0) is None
    assert problem in warning.call_args.args[1]


def test_a_name_that_does_not_resolve_is_reported():
    with (
        mock.patch.object(socket, "getaddrinfo", side_effect=socket.gaierror("unknown")),
        mock.patch.object(rendezvous.logger, "warning_once") as warning,
    ):
        assert rendezvous.listen("head", 0) is None
    assert "head does not resolve" in warning.call_args.args[1]


def test_a_second_engine_does_not_read_the_first_ones_settings(monkeypatch):
    monkeypatch.setattr(roll_call, "report_settings", lambda x: {"required": x, "expected": {}})
    store = distributed.HashStore()

    def run_two_engines(rank):
        for model in ("first", "second"):
            roll_call.compare_settings(store, rank, 2, {"model": model})
            time.sleep(0.2 * rank)
        return True

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_two_engines, range(2))) == [True, True]


@pytest.mark.parametrize(
    ("runtime_env", "job", "is_added"),
    [
        (None, "", True),
        ({"env_vars": {"A": "b"}}, '{"runtime_env": {}}', True),
        ({platform.RAY_HOOK_FIELD: "theirs"}, "", False),
        (None, f'{{"runtime_env": {{"{platform.RAY_HOOK_FIELD}": "theirs"}}}}', False),
    ],
)
def test_the_ray_hook_never_displaces_a_jobs_own(monkeypatch, runtime_env, job, is_added):
    from ray._private import ray_constants

    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", job)
    parallel = SimpleNamespace(ray_runtime_env=runtime_env)
    platform._add_ray_hook(parallel)
    variables = (parallel.ray_runtime_env or {}).get("env_vars", {})
    assert (ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR in variables) == is_added
    assert variables.items() >= (runtime_env or {}).get("env_vars", {}).items()


def test_differences_name_each_setting_and_its_ranks():
    reports = [{"version": "1", "dtype": "half"}] * 2 + [
        {"version": "2", "dtype": "half", "new": "on"}
    ]
    assert list(roll_call.differences(reports)) == [
        "version is 1 on ranks 0, 1 but 2 on rank 2",
        "new is unknown on ranks 0, 1 but on on rank 2",
    ]


def test_a_rank_without_the_plugin_is_named(monkeypatch):
    monkeypatch.setenv("HWPLUGIN_RANK_TIMEOUT", "5")
    monkeypatch.setattr(roll_call, "report_settings", lambda config: {})
    with pytest.raises(CommunicationError, match="No settings came from ranks 1, 2 within 5 s"):
        roll_call.compare_settings(distributed.HashStore(), 0, 3, None)


def test_a_lost_rank_reaches_every_other_and_a_stranger_reaches_none():
    listener = socket.create_server((LOOPBACK, 0))
    address = listener.getsockname()
    socket.create_connection(address).close()
    rank_watch.join_rank_zero(address, TOKEN[::-1], 1, PATIENCE)[0].close()
    one, two = (rank_watch.join_rank_zero(address, TOKEN, rank, PATIENCE) for rank in (1, 2))
    zero = rank_watch.accept_ranks(listener, TOKEN, 3, PATIENCE)

    losses = queue.Queue()
    rank_watch.watch(zero, PATIENCE, losses.put)
    rank_watch.watch(one, PATIENCE, losses.put)
    with pytest.raises(queue.Empty):
        losses.get(timeout=0.3)
    two[0].close()
    assert sorted(losses.get(timeout=PATIENCE) for _ in range(2)) == [[0], [2]]
