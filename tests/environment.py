"""The environment of the test process, and of the processes that it starts."""

import os
from pathlib import Path
from types import MappingProxyType

REPOSITORY = Path(__file__).resolve().parent.parent
HAS_NVIDIA_GPU = Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()

_LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# Triton's interpreter multiplies small tiles in numpy. On a busy machine its threads wait for each
# other far longer than they compute.
_ONE_NUMPY_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
# vLLM keeps the real Triton without a driver only if CUDA_VISIBLE_DEVICES is set and empty.
_INTERPRETED_TRITON = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
_WITHOUT_A_GPU = {} if HAS_NVIDIA_GPU else _INTERPRETED_TRITON
# A pytest-xdist worker inherits the interpreter's variables. What it starts is no worker.
_SET_BY_PYTEST = _WITHOUT_A_GPU if "PYTEST_XDIST_WORKER" in os.environ else {}
# OpenMP's threads spin while they wait. Two engines on two cores then run many times slower.
_SHARED_CORES = {"OMP_WAIT_POLICY": "PASSIVE"} if "PYTEST_XDIST_WORKER" in os.environ else {}
_AS_LAUNCHED = MappingProxyType(
    {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HWPLUGIN_", "PYTEST_XDIST_")) and name not in _SET_BY_PYTEST
    }
)


def prepare_test_process():
    """Run before Triton or vLLM is imported: both read these variables once."""
    os.environ.update(_LOCAL_ONLY | _ONE_NUMPY_THREAD | _SHARED_CORES)
    os.environ.update(_WITHOUT_A_GPU)


def child_environment(**settings):
    """What a user's shell would pass to a new process, with nothing of the interpreter set-up."""
    return {**_AS_LAUNCHED, **_LOCAL_ONLY, **_ONE_NUMPY_THREAD, **_SHARED_CORES, **settings}
