"""torch_npu's process group between processes."""

import functools
import os
import tempfile

import pytest
import torch
import torch.distributed as dist

from tests.ut.emulator.server import in_forks

DTYPES = (
    *(torch.bfloat16, torch.float16, torch.float32),
    *(torch.int8, torch.int32, torch.int64, torch.uint8),
)


def on_ranks(world, body):
    def join(rank, folder):
        torch.npu.set_device(rank)
        dist.init_process_group("hccl", f"file://{folder}/store", rank=rank, world_size=world)
        with torch.inference_mode():
            body(rank)

    with tempfile.TemporaryDirectory() as folder:
        failures = in_forks([functools.partial(join, rank, folder) for rank in range(world)], 60)
    assert not failures, failures


def configured_group(**config):
    import torch_npu

    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = config
    return dist.new_group(pg_options=options)


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


def collectives(rank, dtype):
    for operation, expected in {"SUM": [6, 24], "MAX": [3, 9], "MIN": [1, 7]}.items():
        x = npu([rank + 1, 9 - rank], dtype)
        dist.all_reduce(x, getattr(dist.ReduceOp, operation))
        assert x.tolist() == expected
    mine, whole = npu([rank], dtype), npu([0] * 3, dtype)
    parts = [torch.empty_like(mine) for _ in range(3)]
    dist.all_gather(parts, mine)
    dist.all_gather_into_tensor(whole, mine)
    assert torch.cat(parts).tolist() == whole.tolist() == [0, 1, 2]
    if dtype != torch.uint8:  # torch_npu refuses it
        dist.reduce_scatter_tensor(mine, whole)
        assert mine.tolist() == [3 * rank]
    dist.broadcast(sent := npu([rank], dtype), 2)
    assert sent.tolist() == [2]
    dist.all_to_all_single(whole, npu([10 * rank + peer for peer in range(3)], dtype))
    assert whole.tolist() == [rank, 10 + rank, 20 + rank]
    ragged = npu([9] * 3, dtype)
    dist.all_to_all_single(ragged, npu([rank] * 3 * rank, dtype), [0, 1, 2], [rank] * 3)
    assert ragged.tolist() == [1, 2, 2]


def test_collectives_in_every_dtype():
    def body(rank):
        for dtype in DTYPES:
            collectives(rank, dtype)
        dist.barrier()

    on_ranks(3, body)


def test_uneven_parts_in_list_forms():
    def body(rank):
        parts = [npu([0] * size) for size in (1, 2)]
        mine = npu([rank + 1] * (rank + 1))
        dist.all_gather(parts, mine)
        assert torch.cat(parts).tolist() == [1, 2, 2]
        dist.reduce_scatter(mine, parts)
        assert mine.tolist() == [[2], [4, 4]][rank]
        dist.all_to_all(parts, [mine, mine])
        assert torch.cat(parts).tolist() == [2, 4, 4]

    on_ranks(2, body)


def test_sub_groups_and_transfers():
    def body(rank):
        pair = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        x = npu([rank])
        dist.all_reduce(x, group=pair)
        assert x.item() == (2, 4)[rank % 2]
        large = torch.full((2**20,), rank, device="npu")
        if rank < 2:
            dist.send(large, rank + 2, group=pair)
        else:
            dist.recv(large, rank - 2, group=pair)
        assert (large == rank % 2).all()
        ring = [
            dist.P2POp(dist.irecv, x, (rank - 1) % 4),
            dist.P2POp(dist.isend, npu([rank]), (rank + 1) % 4),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert x.item() == (rank - 1) % 4

    on_ranks(4, body)


def test_a_graph_replays_its_collectives():
    def body(rank):
        x, graph = npu([0]), torch.npu.NPUGraph()
        dist.all_reduce(x)
        with torch.npu.graph(graph):
            y = x + 1
            dist.all_reduce(y)
            parts = [torch.empty_like(y) for _ in range(2)]
            dist.all_gather(parts, y * (rank + 1))
        for step in (1, 2):
            x.fill_(step)
            graph.replay()
            assert torch.cat(parts).tolist() == [2 * step + 2, 4 * step + 4]

    on_ranks(2, body)


def test_ranks_that_disagree_fail():
    def body(rank):
        with pytest.raises(RuntimeError, match=r"is in all-reduce \(add\) of"):
            dist.all_reduce(npu([0] * (rank + 1)))

    on_ranks(2, body)


def test_a_wait_is_bounded():
    def body(rank):
        os.environ["HCCL_EXEC_TIMEOUT"] = "1"
        with pytest.raises(RuntimeError, match=r"never joined|has gone"):
            dist.recv(npu([0]), 1 - rank)

    on_ranks(2, body)


def test_each_communicator_keeps_the_config_of_its_group():
    def body(rank):
        from tests.emulator import hccl

        configs = ({"hccl_op_expansion_mode": 3}, {"hccl_buffer_size": 16})
        groups = [dist.group.WORLD, *(configured_group(**config) for config in configs)]
        for group in groups:
            dist.all_reduce(x := npu([1]), group=group)
            assert x.item() == 2
        found = hccl.communicators()
        assert [(c.buffer_mb, c.expansion_mode) for c in found] == [(200, 0), (200, 3), (16, 0)]
        assert [c.group for c in found] == [f"group_name_{group.group_name}" for group in groups]

    on_ranks(2, body)
