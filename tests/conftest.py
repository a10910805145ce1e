import pytest

from tests import environment

environment.prepare_test_process()


@pytest.fixture(scope="session")
def kernel_device():
    """Where Triton kernels run: the GPU if there is one, else the interpreter on the CPU."""
    return "cuda" if environment.HAS_NVIDIA_GPU else "cpu"
