"""How a command ends after a refusal. tests/e2e/nightly/test_last_words.py does it with vLLM."""

import subprocess
import sys
from importlib import metadata

import pytest

from hwplugin.common.checks import last_words
from tests.environment import REPOSITORY, child_environment

LAST_LINE = "Error: It cannot work. Mend it."
PROGRAM = """
import atexit, logging, multiprocessing, sys
from multiprocessing import shared_memory
from hwplugin.common.checks import last_words
from hwplugin.errors import UnsupportedError

last_words.install()

def fail(how):
    try:
        raise UnsupportedError("It cannot work.", "Mend it.")
    except UnsupportedError as refusal:
        if how == "wrapped":
            raise RuntimeError("wrapped") from refusal
        if how == "bug":
            raise KeyError("a bug in a fallback")
        raise

def engine(how):
    shared_memory.SharedMemory(create=True, size=8)  # leaked, as by a worker that is killed
    try:
        fail(how)
    except Exception:
        core = logging.getLogger("vllm.v1.engine.core")
        if how == "survived":
            worker = logging.getLogger("vllm.v1.executor.multiproc_executor")
            worker.exception("WorkerProc hit an exception.")
            core.exception("Invocation of %s method failed", "sleep")
        else:
            core.exception("EngineCore failed to start.")

if __name__ == "__main__":
    where, how = sys.argv[1:]
    atexit.register(print, "shutting down")
    if where == "front end":
        fail(how)
    child = multiprocessing.get_context("fork" if where == "forked" else "spawn")
    child = child.Process(target=engine, args=(how,))
    multiprocessing.resource_tracker.ensure_running()
    child.start()
    child.join()
    if where != "headless":
        raise RuntimeError("See root cause above.")
"""


@pytest.fixture
def run(tmp_path):
    def run(name, *arguments):
        (tmp_path / name).write_text(PROGRAM)
        result = subprocess.run(
            [sys.executable, tmp_path / name, *arguments],
            env=child_environment(TMPDIR=str(tmp_path), PYTHONPATH=str(REPOSITORY)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )
        assert list(tmp_path.glob("hwplugin-refusal-*")) == []
        assert result.returncode == 1
        return result.stdout

    return run


@pytest.mark.parametrize("how", ["plain", "wrapped"])
def test_a_refusal_in_the_front_end_has_no_traceback(run, how):
    assert run("vllm", "front end", how) == f"shutting down\n\n{LAST_LINE}\n"


@pytest.mark.parametrize("where", ["forked", "spawned", "headless"])
def test_a_refusal_in_another_process_comes_last(run, where):
    output = run("vllm", where, "plain")
    assert "leaked shared_memory" in output
    assert "See root cause above" not in output
    assert output.splitlines()[-1] == LAST_LINE


@pytest.mark.parametrize(
    ("where", "error"), [("front end", "KeyError: 'a bug"), ("spawned", "RuntimeError: See root")]
)
def test_any_other_error_keeps_its_traceback(run, where, error):
    output = run("vllm", where, "bug")
    assert error in output
    assert LAST_LINE not in output.splitlines()


def test_a_refusal_that_the_server_survived_is_not_blamed_for_a_later_error(run):
    output = run("vllm", "spawned", "survived")
    assert "RuntimeError: See root" in output
    assert LAST_LINE not in output.splitlines()


def test_vllm_still_words_the_failures_that_it_survives_as_we_expect():
    source = metadata.distribution("vllm").locate_file("vllm/v1/engine/core.py").read_text()
    assert [text for text in last_words.SURVIVED_FAILURES if f'"{text}"' not in source] == []


def test_a_program_that_uses_vllm_as_a_library_gets_the_exception(run):
    output = run("program.py", "front end", "plain")
    assert output.startswith("Traceback")
    assert LAST_LINE not in output.splitlines()
