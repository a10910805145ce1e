from pathlib import Path

import pytest

from tests import environment
from tests.e2e.targets import TARGETS

environment.prepare_test_process()
pytest.register_assert_rewrite(
    *(
        f"tests.e2e.{name}"
        for name in ("card_checks", "layouts", "npu_checks", "parity", "quantised.checks")
    )
)


def pytest_addoption(parser):
    parser.addoption(
        "--backend", choices=list(TARGETS), default="host", help="the backend of the engine tests"
    )
    parser.addoption(
        "--chip", choices=("A2", "A3", "310P"), default="A2", help="the NPU that is emulated"
    )
    for flag, meaning in (
        ("--bench-output", "where the nightly benchmarks write their JSON"),
        ("--bench-baseline", "an earlier --bench-output, to compare with"),
    ):
        parser.addoption(flag, type=Path, metavar="FOLDER", help=meaning)


@pytest.fixture(scope="session")
def kernel_device():
    """Where Triton kernels run: the GPU if there is one, else the interpreter on the CPU."""
    return "cuda" if environment.HAS_NVIDIA_GPU else "cpu"
