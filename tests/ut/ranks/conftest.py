import contextlib
import os
import sys
from unittest import mock

import pytest

from hwplugin.harness.ranks import RankPool
from tests.e2e.targets import TARGETS

WORLD = 3  # not a power of two


@contextlib.contextmanager
def ranks_on(target):
    pools = []

    def run(function, *arguments):
        if not pools or not pools[-1].is_open:
            settings = {**target.settings(), "HWPLUGIN_RANK_TIMEOUT": "5"}
            # A spawned process takes its parent's search path, whatever PYTHONPATH says.
            path = [*filter(None, settings.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
            with mock.patch.dict(os.environ, settings), mock.patch.object(sys, "path", path):
                pools.append(RankPool(WORLD, "hwplugin.harness.dcp_group:join"))
        return pools[-1].run(f"{function.__module__}:{function.__name__}", *arguments)

    try:
        yield run
    finally:
        for pool in pools:
            pool.close()


@pytest.fixture(scope="package")
def on_ranks():
    """`on_ranks(function, *arguments)` runs `function(rank, *arguments)` in real rank processes."""
    with ranks_on(TARGETS["host"]) as run:
        yield run


@pytest.fixture(scope="package")
def on_npu_ranks(request):
    has_cards = request.config.getoption("--backend") == "ascend"
    target = TARGETS["ascend" if has_cards else "ascend-emulated"]
    if reason := target.lack_of_devices(WORLD):
        pytest.skip(reason)
    with ranks_on(target) as run:
        yield run
