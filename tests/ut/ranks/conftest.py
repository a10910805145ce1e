import os
from unittest import mock

import pytest

from hwplugin.bench.ranks import RankPool

WORLD = 3  # not a power of two


@pytest.fixture(scope="package")
def on_ranks():
    """`on_ranks(function, *arguments)` runs `function(rank, *arguments)` in real rank processes."""
    settings = {"HWPLUGIN_BACKEND": "host", "HWPLUGIN_RANK_TIMEOUT": "5"}
    pools = []

    def run(function, *arguments):
        if not pools or not pools[-1].is_open:
            with mock.patch.dict(os.environ, settings):
                pools.append(RankPool(WORLD, "hwplugin.bench.dcp_rank:join"))
        return pools[-1].run(f"{function.__module__}:{function.__name__}", *arguments)

    yield run
    for pool in pools:
        pool.close()
