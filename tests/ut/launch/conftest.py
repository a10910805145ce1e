import contextlib
import os
import random
import signal
import socket

import pytest
from transformers import Qwen3MoeConfig

from hwplugin.launch.plan import report_port
from tests.ut.launch.launchers import HEAD, Launcher
from tests.ut.launch.plans import StandIns, plan_for


@pytest.fixture
def stand_ins(tmp_path):
    return StandIns(tmp_path)


@pytest.fixture
def unused_port():
    """The first API port of a plan for four replicas, all of whose ports are free."""
    while True:
        plan = plan_for(order=range(4), port=random.SystemRandom().randrange(10000, 17000))
        with contextlib.suppress(OSError):
            for port in (*plan.ports(), report_port(plan)):
                socket.create_server(("127.0.0.1", port)).close()
            return plan.port


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"]).save_pretrained(folder)
    return folder


@pytest.fixture
def launch(tmp_path_factory):
    launchers = []

    def launch(plan, node=0, *flags, role="with a worker", folder=None, **settings):
        folder = folder or tmp_path_factory.mktemp("node")
        launchers.append(Launcher(folder, plan, node, flags, role, settings))
        return launchers[-1]

    yield launch
    for launcher in launchers:
        launcher.process.kill()
        launcher.process.wait()
        for pid in launcher.survivors():
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def pair(unused_port):
    return plan_for("--host", HEAD, order=range(2), port=unused_port)


@pytest.fixture
def across(unused_port):
    return plan_for("--host", HEAD, nodes=2, span=2, tp=2, port=unused_port)
