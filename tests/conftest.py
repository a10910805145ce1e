import pytest

from tests import environment
from tests.e2e.targets import TARGETS

environment.prepare_test_process()
pytest.register_assert_rewrite("tests.e2e.layouts", "tests.e2e.npu_checks", "tests.e2e.parity")


def pytest_addoption(parser):
    parser.addoption(
        "--backend", choices=list(TARGETS), default="host", help="the backend of the engine tests"
    )


@pytest.fixture(scope="session")
def kernel_device():
    """Where Triton kernels run: the GPU if there is one, else the interpreter on the CPU."""
    return "cuda" if environment.HAS_NVIDIA_GPU else "cpu"
