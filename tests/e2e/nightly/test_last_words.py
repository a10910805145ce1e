"""Whichever process refuses to start, `vllm serve` ends with our sentence."""

import subprocess

import psutil
import pytest

from hwplugin.harness.server import LOOPBACK, VLLM_COMMAND
from tests.e2e import tiny_models
from tests.e2e.engine import engine_environment

pytestmark = pytest.mark.host_only

TIME_LIMIT = 600
ALL_MEMORY = psutil.virtual_memory().total


def refused(model, *flags, **settings):
    """All that it prints, in order, until the last of its processes has ended."""
    flags = (*tiny_models.FLAGS, *flags, "--host", LOOPBACK, "--port", 0)
    result = subprocess.run(
        [*VLLM_COMMAND, "serve", model, *map(str, flags)],
        env=engine_environment(HWPLUGIN_BACKEND="host", **settings),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIME_LIMIT,
    )
    assert result.returncode == 1
    return result.stdout


@pytest.mark.parametrize(
    ("flags", "settings", "sentence"),
    [
        (("--cpu-offload-gb", 1), {}, "Error: hwplugin's host backend does not support"),
        (
            ("-tp", 2, "-dcp", 2, "--nnodes", 2, "--master-addr", LOOPBACK),
            {"HWPLUGIN_DCP_MERGE": "peer"},
            "Error: The peer DCP merge cannot be used. A DCP group of 2 ranks spans nodes.",
        ),
        (("--kv-cache-memory-bytes", 2 * ALL_MEMORY), {}, "Error: --kv-cache-memory-bytes asks"),
    ],
    ids=["feature", "merge", "cache"],
)
def test_the_front_end_refuses_without_a_traceback(tiny_model, flags, settings, sentence):
    output = refused(tiny_model("deepseek_v3"), *flags, **settings)
    assert output.splitlines()[-1].startswith(sentence)
    assert "Traceback" not in output
    assert "(EngineCore" not in output


@pytest.mark.parametrize(
    ("workers", "method", "process"), [(1, "spawn", "(EngineCore"), (2, "fork", "(Worker")]
)
def test_a_refusal_in_a_worker_comes_last(tiny_model, workers, method, process):
    """Only a worker knows how much memory is free. A lone one runs inside the engine core."""
    flags = ("-tp", workers, "--kv-cache-memory-bytes", ALL_MEMORY // workers)
    output = refused(tiny_model("mistral"), *flags, VLLM_WORKER_MULTIPROC_METHOD=method)
    *earlier, last = output.splitlines()
    assert last.startswith("Error: --kv-cache-memory-bytes asks for")
    assert last.endswith("of memory is free. Lower it, or leave it out.")
    assert any(line.startswith(process) and "BadInputError" in line for line in earlier)
