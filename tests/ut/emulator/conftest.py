"""Runs the body of each test here on the emulator, in a fork of one shared process."""

import multiprocessing
import pickle
import subprocess
import sys

import pytest

from tests import emulator, environment

TEST_SECONDS = 120


@pytest.fixture(scope="session", autouse=True)
def emulated_process():
    ours, theirs = multiprocessing.Pipe()
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.ut.emulator.server", str(theirs.fileno())],
        env=environment.child_environment(**emulator.environment(nnal=True), OMP_NUM_THREADS="1"),
        pass_fds=[theirs.fileno()],
    )
    theirs.close()
    yield ours
    process.kill()
    process.wait()


def pytest_pyfunc_call(pyfuncitem):
    pipe = pyfuncitem.funcargs["emulated_process"]
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    pipe.send_bytes(pickle.dumps((pyfuncitem.function, parameters, TEST_SECONDS)))
    if failure := pipe.recv():
        pytest.fail(failure, pytrace=False)
    return True
