"""Parts of the Ascend backend that need no engine, on the emulator."""

import pytest
import torch

from tests.ut.emulator import calls
from tests.ut.emulator.calls import BLOCK, assert_near, on_device, rand


@pytest.mark.parametrize(
    ("soc", "name"),
    [("Ascend910B3", "A2"), ("Ascend910_9363", "A3"), ("Ascend310P3", "310P")],
)
def test_the_chip_is_known_by_its_soc(soc, name):
    from hwplugin.backends.ascend.chip import chip_in_use

    calls.use_chip(soc)
    torch.npu.init()
    assert chip_in_use().name == name


def test_a_context_of_more_keys_than_one_decode_call_takes():
    """At its real size, which the emulator enforces. The last key weighs as much as the rest."""
    from hwplugin.backends.ascend.operators import contracts, ops

    lengths = [contracts.MAX_DECODE_KEYS + 200, 150]
    blocks = contracts.blocks_read(lengths[0])
    query = rand(2, 2, 128, dtype=torch.float16)
    keys, values = rand(2, blocks + 2, BLOCK, 1, 128, dtype=torch.float16)
    keys.flatten(0, 2)[lengths[0] - 1] = query[0, 0]
    table = torch.arange(blocks, dtype=torch.int32).repeat(2, 1)
    attend = ops.paged_gqa(*on_device((query, keys, values, table)), scale=0.1)
    found, _ = attend(ops.Lengths([1, 2], lengths))
    for row, length in enumerate(lengths):
        own_keys, own_values = (x.flatten(0, 2)[:length].float() for x in (keys, values))
        assert_near(found[row], (0.1 * query[row].float() @ own_keys.T).softmax(1) @ own_values)


@pytest.mark.parametrize("soc", ["Ascend910B3", "Ascend950PR_9599"])
def test_a_rank_that_gets_no_rows_adds_zeros(soc):
    from hwplugin.backends.ascend.operators import ops

    calls.use_chip(soc)
    x, chosen = on_device((rand(3, 32), calls.ints([0, 1], [1, 2], [0, 3])))
    rows, places, _ = ops.sort_own(x, chosen, range(4, 8), 8, as_int8=False)
    assert rows.cpu().isnan().all()
    assert not ops.sum_own(rows, places, on_device(torch.rand(3, 2))).cpu().any()


def test_writes_of_many_token_ids_keep_off_the_ai_cpu():
    from hwplugin.portable.runner_kernels.indexing import write_where
    from tests.emulator import counters

    ids = torch.randint(-(2**40), 2**40, (128, 3))
    rows, columns, mask = torch.randperm(128)[:, None], torch.arange(3), ids % 3 > 0
    target = torch.full((128, 3), -7).to("npu")
    write_where(target, *on_device(((rows, columns), ids, mask)))
    assert not counters.ai_cpu
    assert target.cpu()[rows, columns].equal(ids.where(mask, -7))
    target[on_device((rows, columns))] = on_device(ids)
    assert counters.ai_cpu


@pytest.mark.parametrize(("dim", "index"), [(0, [2, 0]), (-1, [-1, 1, 1]), (1, [])])
def test_a_310p_fills_by_index(dim, index):
    from hwplugin.backends.ascend.atlas_310p import filling

    calls.use_chip("Ascend310P3")
    torch.npu.set_compile_mode(jit_compile=False)
    x, index = torch.randn(3, 4), torch.tensor(index, dtype=torch.int64)
    expected = x.index_fill(dim, index, -torch.inf)
    filling.PATCH.apply()
    assert on_device(x).index_fill_(dim, on_device(index), -torch.inf).cpu().equal(expected)
