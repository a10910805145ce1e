"""The processes that run the tuner's jobs: a crash or a hang costs one job."""

import os
import signal
import time
from functools import partial

from hwplugin.bench.tune.workers import Job, Queue, run_queues
from hwplugin.errors import HwpluginError

FOREVER = 600


def answer():
    return {"pid": os.getpid(), "setting": os.environ.get("TRITON_OVERRIDE_ARCH")}


def be_wrong():
    raise HwpluginError("It is wrong.", "")


def fault_the_device():
    raise RuntimeError("an illegal memory access\nwas encountered")


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hang(pid_file):
    pid_file.write_text(str(os.getpid()))
    time.sleep(FOREVER)


def run(works, seconds=FOREVER, **settings):
    outcomes = []
    jobs = [Job(str(number), work) for number, work in enumerate(works)]
    run_queues([Queue(jobs, settings)], time.monotonic() + seconds, outcomes.append)
    assert [outcome.job for outcome in outcomes] == jobs
    return outcomes


def test_a_process_is_replaced_only_if_it_may_be_broken():
    works = [answer, be_wrong, answer, fault_the_device, answer, crash, answer]
    outcomes = run(works, TRITON_OVERRIDE_ARCH="sm80")
    assert [outcome.failure for outcome in outcomes[1::2]] == [
        "It is wrong.",
        "RuntimeError: an illegal memory access was encountered.",
        "It was ended by SIGKILL: no output.",
    ]
    first, second, third, fourth = (outcome.result["pid"] for outcome in outcomes[::2])
    assert first == second
    assert len({os.getpid(), second, third, fourth}) == 4
    assert {outcome.result["setting"] for outcome in outcomes[::2]} == {"sm80"}


def test_at_the_deadline_the_rest_is_neither_run_nor_called_a_failure(tmp_path):
    outcomes = run([partial(hang, tmp_path / "pid"), answer], seconds=1)
    assert [(outcome.result, outcome.failure) for outcome in outcomes] == [(None, None)] * 2
    assert outcomes[0].ran_seconds > outcomes[1].ran_seconds == 0
