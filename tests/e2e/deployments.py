"""What the tests of `hwplugin launch` and of the exported scripts share."""

import contextlib
import subprocess

from hwplugin.harness.server import Server
from hwplugin.launch.plan import save_plan
from tests.e2e import layouts, parity
from tests.e2e.engine import Engine, engine_environment
from tests.e2e.hosts import wait_until
from tests.ut.launch.plans import HWPLUGIN, plan_for

START_SECONDS = 600


def saved_host_plan(folder, model, **geometry):
    plan = plan_for(*layouts.FLAGS, model=model, backend="host", **{"nodes": 2, **geometry})
    save_plan(plan, folder / "plan.json")
    return folder / "plan.json"


def exported(plan, form):
    script = plan.with_name(f"{form}.sh")
    script.write_bytes(subprocess.check_output([HWPLUGIN, "export", plan, "--format", form]))
    return script


def bare_environment(**settings):
    """With no address or interface, which the product has to find."""
    environment = engine_environment(**settings)
    del environment["VLLM_HOST_IP"], environment["GLOO_SOCKET_IFNAME"]
    return environment | {"PATH": f"{HWPLUGIN.parent}:{environment['PATH']}"}


class Program:
    """It ends with its host at the latest."""

    def __init__(self, host, log, *command, **settings):
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*host.prefix, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=bare_environment(**settings),
            )

    def says(self, text):
        wait_until(lambda: text in self.log.read_text() or self.has_ended(), START_SECONDS)
        return text in self.log.read_text()

    def has_ended(self):
        return self.process.poll() is not None


def launch_on(hosts, plan, **settings):
    command = (HWPLUGIN, "launch", plan, "--head", hosts[0].address, "--node-rank")
    return [
        Program(host, plan.with_name(f"node{index}.log"), *command, index, **settings)
        for index, host in enumerate(hosts)
    ]


@contextlib.contextmanager
def engine_at(host, port, log, has_ended):
    server = Server(port, log)
    with host.entered():
        wait_until(lambda: server.is_healthy() or has_ended(), START_SECONDS)
        assert server.is_healthy(), log.read_text()
        yield Engine(server)


def assert_answers(engine, model):
    parity.assert_parity(parity.load_reference(model), engine.greedy(layouts.PROMPTS, 3))


def assert_nothing_is_left(hosts):
    def leftovers():
        return [process for host in hosts for process in host.processes()]

    wait_until(lambda: not leftovers(), layouts.FAILURE_SECONDS)
    assert not leftovers(), leftovers()
