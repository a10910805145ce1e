"""Real engines behind the router: they die, freeze, restart in turn and drain, under load."""

import contextlib
import time

import psutil
import pytest

from hwplugin.launch.fleet.control import ask_launcher
from hwplugin.launch.plan import load_plan, save_plan
from tests.e2e import deployments, layouts, parity, services, traffic
from tests.e2e.engine import Engine
from tests.e2e.hosts import wait_until
from tests.e2e.tiny_models import VOCAB_SIZE
from tests.e2e.transfer import Pair, fetched_tokens, red_and_blue
from tests.ut.launch.plans import HWPLUGIN, StandIns, plan_for

pytestmark = pytest.mark.host_only

STREAMS = 2  # of the four clients
LONG_ANSWER = 400


def load_on(service):
    return traffic.steady_load(service.client, clients=2 * STREAMS, pause=0.5)


def process_named(host, name):
    [process] = [one for one in host.processes() if name in one.name()]
    return process


@contextlib.contextmanager
def losing_only_begun_streams(service, what):
    with load_on(service) as outcomes:
        assert wait_until(lambda: len(outcomes) > 4 * STREAMS, deployments.START_SECONDS)
        began = time.monotonic()
        yield
        seconds = time.monotonic() - began
    print(f"{what}: back after {seconds:.0f} s, lost {len(traffic.lost(outcomes))}", len(outcomes))
    traffic.assert_only_begun_streams_were_lost(outcomes, STREAMS)


def assert_only_the_key_is_served(service):
    before = service.status().replicas
    for key in (None, "wrong"):
        stranger = traffic.Client(services.ROUTER_PORT, service.hosts[0].address, key)
        assert set(stranger.statuses_on_every_route(before[0].url).values()) == {401}
    assert service.client.complete().is_whole


def assert_a_rolling_restart_fails_nothing(service):
    before = service.restarts()
    with load_on(service) as outcomes:
        service.restart_in_turn()
    print(f"rolling restart: lost {len(traffic.lost(outcomes))} of {len(outcomes)}")
    assert service.restarts() == [count + 1 for count in before]
    assert (traffic.lost(outcomes), bool(outcomes)) == ([], True)


def assert_a_stream_outlasts_the_stop(service):
    stream, thread = service.client.begin_stream(LONG_ANSWER)
    assert not stream.ended
    signalled = time.monotonic()
    service.assert_stops_cleanly()
    thread.join()
    print(f"stream ended after {stream.ended - signalled:.1f} s of {time.monotonic() - signalled}")
    assert stream.is_whole


def test_two_replicas_on_two_hosts(tiny_model, hosts, tmp_path):
    model = tiny_model("qwen3_moe")
    with services.running_service(hosts, deployments.saved_host_plan(tmp_path, model)) as service:
        deployments.assert_answers(service.engine, model)
        assert_only_the_key_is_served(service)
        for replica in service.status().replicas:
            assert any("hwplugin uses its host backend" in line for line in replica.kernels)
            assert replica.load
        with losing_only_begun_streams(service, "killed"):
            psutil.Process(service.status().replicas[1].pid).kill()
            service.await_service([0, 1])
        with losing_only_begun_streams(service, "frozen"):
            process_named(hosts[0], "EngineCor").suspend()
            assert traffic.Client(8000).send("GET", "/health").status == 200
            frozen, _ = service.await_service([1, 1])
        assert "made no progress" in frozen.last_failure
        assert_a_rolling_restart_fails_nothing(service)
        assert_a_stream_outlasts_the_stop(service)


def test_two_replicas_that_each_span_two_hosts(tiny_model, hosts, tmp_path):
    model = tiny_model("deepseek_v3")
    plan = deployments.saved_host_plan(tmp_path, model, span=2, order=range(2), pp=2)
    with services.running_service(hosts, plan) as service:
        with losing_only_begun_streams(service, "a follower's worker killed"):
            min(hosts[1].workers(), key=lambda worker: worker.ppid()).kill()
            service.await_service([1, 0])
        assert [len(host.workers()) for host in hosts] == [2, 2]
        deployments.assert_answers(service.engine, model)
        assert_a_stream_outlasts_the_stop(service)


def test_prefill_and_decode_through_the_router(tiny_model, hosts, tmp_path):
    model = tiny_model("deepseek_v3")
    plan = services.saved_split_plan(tmp_path, model, prefills=2)
    with services.running_service(hosts, plan) as service:
        assert service.launchers[0].log.read_text().count("a request went through") == 2
        prefill, decode = (
            Engine(services.KeyedServer(8000, launcher.log, host.address))
            for launcher, host in zip(service.launchers, hosts, strict=True)
        )
        reference = parity.load_reference(model)

        def assert_parity_by_transfer(seed):
            prompts = parity.random_prompts((7, 40, 130, 300), VOCAB_SIZE, seed)
            before = fetched_tokens(decode)
            answers = [service.engine.greedy([prompt], 6)[0] for prompt in prompts]
            parity.assert_parity(reference, answers)
            assert fetched_tokens(decode) - before == sum(map(len, prompts))
            red, blue = red_and_blue(Pair(prefill, decode), reference, seed + 100)
            print(f"from red {red.max():.1e}, mean from blue {blue.mean():.2f}")
            assert red.max() <= parity.FLOAT32_TOLERANCE < blue.mean()

        assert_parity_by_transfer(seed=1)
        assert_only_the_key_is_served(service)
        with load_on(service) as outcomes:
            assert wait_until(lambda: len(outcomes) > 4 * STREAMS, deployments.START_SECONDS)
            killed_at = time.monotonic()
            psutil.Process(service.status().replicas[0].pid).kill()
            service.await_service([1, 0, 0])
        failed = traffic.lost(outcomes)
        last = max((one.ended - killed_at for one in failed), default=0)
        print(f"prefill killed: lost {len(failed)} of {len(outcomes)}, the last after {last:.1f} s")
        assert last < layouts.FAILURE_SECONDS / 2
        assert_parity_by_transfer(seed=2)
        assert_a_stream_outlasts_the_stop(service)


def test_a_group_that_comes_late_is_added_to_the_running_router(hosts, tmp_path):
    """With stand-ins for the engines. It needs two hosts, because both groups have one port."""
    save_plan(plan_for(nodes=2, backend="host"), plan := tmp_path / "plan.json")
    StandIns(tmp_path, serves=True)

    def launch(node):
        command = ["env", f"PATH={tmp_path}", HWPLUGIN, "launch", plan, "--node-rank", node]
        command += ["--first-node", hosts[0].address, "--restart", "--join-timeout", 1]
        command += ["--router-port", services.ROUTER_PORT]
        log = tmp_path / f"{node}.log"
        return deployments.Program(hosts[node], log, *command, STAND_IN_HOST="0.0.0.0")

    def status():
        return ask_launcher(load_plan(plan))

    first = launch(0)
    assert first.says("router: ready"), first.log.read_text()
    launch(1)
    with hosts[0].entered():
        assert wait_until(lambda: status().replicas[1].routed, layouts.FAILURE_SECONDS)
        assert status().router.restarts == 0
