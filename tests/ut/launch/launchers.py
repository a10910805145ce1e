"""`hwplugin launch` over stand-ins for vLLM, with every node on this machine's loopback."""

import contextlib
import subprocess

import psutil

from hwplugin.launch.fleet.control import ask_launcher
from hwplugin.launch.plan import load_plan, save_plan
from tests.e2e.hosts import wait_until
from tests.ut.launch.plans import HWPLUGIN, StandIns

HEAD = "127.0.0.1"
SECONDS = 60
ANSWERING = "answering"


class Launcher:
    def __init__(self, folder, plan, node, flags, role, settings):
        self.stand_ins, self.log = StandIns(folder, serves=role == ANSWERING), folder / "log"
        self.plan = folder / "plan.json"
        self.environment = self.stand_ins.environment(STAND_IN=role, **settings)
        save_plan(plan, folder / "plan.json")
        command = [HWPLUGIN, "launch", folder / "plan.json", "--node-rank", node, "--head", HEAD]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, [*command, *flags])),
                env=self.environment,
                stdout=log,
                stderr=log,
            )

    def says(self, text, seconds=SECONDS):
        return wait_until(lambda: text in self.log.read_text(), seconds)

    def command(self, name, *flags):
        command = list(map(str, [HWPLUGIN, name, self.plan, *flags]))
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def status(self):
        return ask_launcher(load_plan(self.plan))

    def shows(self, condition):
        assert wait_until(lambda: condition(self.status()), SECONDS), self.log.read_text()
        return self.status()

    def survivors(self):
        found = []
        for pid in (pid for call in self.stand_ins.calls() for pid in call["pids"]):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
        return found

    def assert_ends(self, status, text):
        assert self.process.wait(SECONDS) == status, self.log.read_text()
        assert text in self.log.read_text()
        assert "Traceback" not in self.log.read_text()
        assert self.survivors() == []
