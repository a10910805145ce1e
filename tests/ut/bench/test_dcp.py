import contextlib
import os

import pytest

from hwplugin.bench import dcp
from hwplugin.errors import BadInputError, HwpluginError
from hwplugin.harness.ranks import RankPool


def test_a_round_takes_as_long_as_its_slowest_rank():
    ranks = [{"vllm": [8, 6, 9], "peer": [1, 3, 1]}, {"vllm": [4, 6, 12], "peer": [2, 1, 1]}]
    stock, peer = dcp.summarise(1, ranks)
    assert (stock["speedup"], stock["microseconds"]) == (1, 8e6)
    assert (peer["speedup"], peer["speedup_range"]) == (4, [2, 12])


def test_a_run_too_large_to_hold_is_refused():
    with pytest.raises(BadInputError, match="Lower --tokens or --calls"):
        dcp.Workload(2, [10**6], 32, 512, "bfloat16", 1, 1)


@contextlib.contextmanager
def join(rank, world, rendezvous):
    yield rank


def act(rank, deed):
    if rank == 1 and deed == "die":
        os._exit(1)
    if rank == 1 and deed == "raise":
        raise KeyError("lost")
    return rank * 10


@pytest.mark.parametrize(
    ("deed", "message"), [("die", "Rank 1 has died"), ("raise", "(?s)Rank 1 failed.*KeyError")]
)
def test_a_failing_rank_is_named_and_closes_the_pool(deed, message):
    with RankPool(2, f"{__name__}:join") as pool:
        assert pool.run(f"{__name__}:act", "answer") == [0, 10]
        with pytest.raises(HwpluginError, match=message):
            pool.run(f"{__name__}:act", deed)
        assert not pool.is_open
