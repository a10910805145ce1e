import contextlib
import re
from functools import partial

import pytest

from hwplugin.errors import HwpluginError
from tests.e2e.engine import Node, serve
from tests.e2e.hosts import two_hosts
from tests.e2e.targets import TARGETS, devices_for

ONE_BACKEND_MARKERS = {"host_only": "host", "cuda_only": "cuda"}


def _require_devices(target, count):
    if reason := target.lack_of_devices(count):
        pytest.skip(reason)


def _launcher(launch, target, tmp_path_factory):
    def start(*arguments, devices=None, **settings):
        _require_devices(target, devices or devices_for(arguments))
        log = tmp_path_factory.mktemp("engine") / "server.log"
        settings = target.settings() | settings
        return launch(*arguments, log=log, on_hardware=target.is_hardware, **settings)

    return start


def _unless_refused(target):
    """`serve`, which skips the test if the chip of `--chip` lacks a feature that an A2 has."""

    @contextlib.contextmanager
    def serve_or_skip(*arguments, **settings):
        with contextlib.ExitStack() as stack:
            try:
                engine = stack.enter_context(serve(*arguments, **settings))
            except HwpluginError as error:
                if refusal := re.search(rf"does not support .* on the {target.chip}\.", str(error)):
                    pytest.skip(f"hwplugin {refusal[0]}")
                raise
            yield engine

    return serve_or_skip


def pytest_runtest_setup(item):
    """Before any fixture, which may download or build a model."""
    chosen = item.config.getoption("--backend")
    for marker, backend in ONE_BACKEND_MARKERS.items():
        if item.get_closest_marker(marker) and chosen != backend:
            pytest.skip(f"tests the {backend} backend")
    if "npu" in item.fixturenames and chosen == "cuda":
        pytest.skip("tests the ascend backend")
    if "target" in item.fixturenames:
        _require_devices(TARGETS[chosen], 1)


@pytest.fixture(scope="session")
def target(request):
    chosen = TARGETS[request.config.getoption("--backend")]
    return chosen.on_chip(request.config.getoption("--chip")) if chosen.is_emulated else chosen


@pytest.fixture(scope="session")
def npu(target, request):
    """The card if one is under test, and otherwise the emulator."""
    emulated = TARGETS["ascend-emulated"].on_chip(request.config.getoption("--chip"))
    return target if target.backend == "ascend" else emulated


@pytest.fixture
def emulated_npu(npu):
    if not npu.is_emulated:
        pytest.skip("needs the emulator's counters or chips")
    return npu


@pytest.fixture(scope="session")
def start_engine(target, tmp_path_factory):
    """`with start_engine(model, *flags, **environment) as engine`."""
    return _launcher(_unless_refused(target), target, tmp_path_factory)


@pytest.fixture(scope="session")
def start_npu_engine(npu, tmp_path_factory):
    return _launcher(_unless_refused(npu), npu, tmp_path_factory)


@pytest.fixture(params=["host", "npu"])
def portable(request):
    """Each backend that has no kernels of vLLM's, in its finest type."""
    from tests.e2e.portable import Portable

    if request.param == "npu":
        return Portable(*map(request.getfixturevalue, ("start_npu_engine", "npu")))
    if request.config.getoption("--backend") != "host":
        pytest.skip("tests the host backend")
    return Portable(*map(request.getfixturevalue, ("start_engine", "target")))


@pytest.fixture(scope="session")
def start_node(target, tmp_path_factory):
    """`node = start_node(model, *flags, host=host, **environment)`."""
    return _launcher(Node, target, tmp_path_factory)


@pytest.fixture
def hosts():
    with two_hosts() as pair:
        yield pair


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model, by its name in `tiny_models`."""
    from tests.e2e import tiny_models

    return partial(tiny_models.build, root=tmp_path_factory.mktemp("models"))
