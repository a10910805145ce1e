"""`hwplugin launch` as a service, on hosts of the tests' own, with the clients on the first."""

import contextlib
import subprocess
from dataclasses import dataclass
from http.client import HTTPConnection

from hwplugin.harness.server import LOOPBACK, Server
from hwplugin.launch.fleet.control import ask_launcher
from hwplugin.launch.fleet.rolling import is_in_service
from hwplugin.launch.plan import load_plan, make_split_plan, save_plan
from hwplugin.topology.serving.roles import Role
from hwplugin.topology.serving.transfer import transfer_arguments
from tests.e2e import deployments, layouts, traffic
from tests.e2e.engine import Engine
from tests.e2e.hosts import wait_until
from tests.ut.launch.plans import HWPLUGIN, plan_for

ROUTER_PORT = 9000
STALL_SECONDS = 20
KEY = "a-key-for-the-test"


def saved_split_plan(folder, model, prefills=1):
    """Prefill on the first host, and decode on the second."""
    prefill, decode = (
        plan_for(
            *(*layouts.FLAGS, *transfer_arguments(role, "host", "host")),
            model=model,
            backend="host",
            order=range(prefills if role is Role.PREFILL else 1),
        )
        for role in Role
    )
    save_plan(make_split_plan(prefill, decode), folder / "plan.json")
    return folder / "plan.json"


@dataclass(frozen=True)
class KeyedServer(Server):
    host: str = LOOPBACK

    def connect(self):
        return HTTPConnection(self.host, self.port, timeout=traffic.REQUEST_SECONDS)

    def request(self, path, body=None):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()


class Service:
    def __init__(self, hosts, plan):
        self.hosts, self.plan = hosts, plan
        self.client = traffic.Client(ROUTER_PORT, key=KEY)
        self.launchers = [self.launch(node) for node in range(load_plan(plan).nodes)]
        self.engine = Engine(KeyedServer(ROUTER_PORT, self.launchers[0].log))

    def launch(self, node):
        command = [HWPLUGIN, "launch", self.plan, "--node-rank", node]
        command += ["--head", self.hosts[0].address, "--router-port", ROUTER_PORT]
        command += ["--restart", "--stall-timeout", STALL_SECONDS, "--stop-timeout", 120]
        log = self.plan.with_name(f"node{node}.log")
        return deployments.Program(self.hosts[node], log, *command, VLLM_API_KEY=KEY)

    def status(self):
        return ask_launcher(load_plan(self.plan))

    def restarts(self):
        return [replica.restarts for replica in self.status().replicas]

    def await_service(self, restarts):
        def serves():
            return self.restarts() == restarts and all(map(is_in_service, self.status().replicas))

        assert wait_until(serves, deployments.START_SECONDS), self.logs()
        return self.status().replicas

    def restart_in_turn(self):
        subprocess.run([HWPLUGIN, "restart", self.plan], check=True)

    def logs(self):
        return "\n".join(launcher.log.read_text()[-6000:] for launcher in self.launchers)

    def assert_stops_cleanly(self):
        for launcher in self.launchers:
            launcher.process.terminate()
        assert {one.process.wait(deployments.START_SECONDS) for one in self.launchers} == {0}
        deployments.assert_nothing_is_left(self.hosts)
        assert [(host.shared_files(), host.listeners()) for host in self.hosts] == [([], set())] * 2


@contextlib.contextmanager
def running_service(hosts, plan):
    service = Service(hosts, plan)
    assert service.launchers[0].says("router: ready"), service.logs()
    with hosts[0].entered():
        service.await_service([0] * len(service.status().replicas))
        yield service
