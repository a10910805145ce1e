"""One contract for every communicator, between real processes.

The CUDA communicator runs over gloo, as it does over NCCL when PyNCCL is off. Ascend's runs through
torch_npu's HCCL process group.
"""

import contextlib
import os
import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hwplugin.errors import BadInputError
from hwplugin.kernels import head_major

COMMUNICATORS = (
    "hwplugin.backends.host.communicator.HostCommunicator",
    "hwplugin.backends.cuda.communicator.CudaCommunicator",
    "hwplugin.backends.ascend.communicator.AscendCommunicator",
)
# In the second, a rank's place in the group is not its rank.
GROUPS = ((0, 1, 2), (1, 2))
UNEVEN_SIZES = ((4, 1, 2), (3, 0, 5), (2, 2, 2))


@pytest.fixture(params=COMMUNICATORS, ids=lambda path: path.rpartition(".")[2])
def class_path(request):
    return request.param


@pytest.fixture
def on_its_ranks(request, class_path):
    return request.getfixturevalue("on_npu_ranks" if "ascend" in class_path else "on_ranks")


def own(place, *shape):
    """Small whole numbers, which every dtype sums exactly. Any rank can make any other's."""
    generator = torch.Generator().manual_seed(place)
    return torch.randint(-20, 20, shape, generator=generator).bfloat16()


def total(world, *shape):
    return sum(own(place, *shape) for place in range(world))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def all_reduce(communicator, place, world, device):
    result = communicator.all_reduce(own(place, 5, 8).to(device))
    assert_equal(result, total(world, 5, 8))


def all_gather(communicator, place, world, device):
    for dim in (0, 1, -1):
        strided = own(place, 4, 3, 2).to(device).transpose(0, 2)
        parts = [own(other, 4, 3, 2).transpose(0, 2) for other in range(world)]
        assert_equal(communicator.all_gather(strided, dim), torch.cat(parts, dim))


def reduce_scatter(communicator, place, world, device):
    for dim in (0, 1, -1):
        tensor = own(place, 6, 12, 6).to(device)
        result = communicator.reduce_scatter(tensor, dim)
        assert_equal(result, total(world, 6, 12, 6).chunk(world, dim)[place])
        assert result.is_contiguous()
        assert_equal(tensor, own(place, 6, 12, 6))


def all_gatherv(communicator, place, world, device):
    for sizes in (list(sizes[:world]) for sizes in UNEVEN_SIZES):
        expected = torch.cat([own(other, size, 3) for other, size in enumerate(sizes)])
        tensor = own(place, sizes[place], 3).to(device)
        assert_equal(communicator.all_gatherv(tensor, 0, sizes), expected)
        floats, integers = communicator.all_gatherv([tensor, tensor.int()], 0, sizes)
        assert_equal(floats, expected)
        assert_equal(integers, expected.int())


def reduce_scatterv(communicator, place, world, device):
    for sizes in (list(sizes[:world]) for sizes in UNEVEN_SIZES):
        result = communicator.reduce_scatterv(own(place, sum(sizes), 3).to(device), 0, sizes)
        assert_equal(result, total(world, sum(sizes), 3).split(sizes)[place])


def all_to_all(communicator, place, world, device):
    result = communicator.all_to_all_single(own(place, 6, 4).to(device))
    assert_equal(result, torch.cat([own(x, 6, 4).chunk(world)[place] for x in range(world)]))
    sent = list(range(1, world + 1))
    result = communicator.all_to_all_single(
        own(place, sum(sent), 4).to(device), [sent[place]] * world, sent
    )
    assert_equal(result, torch.cat([own(x, sum(sent), 4).split(sent)[place] for x in range(world)]))


def send_and_receive(communicator, place, world, device):
    if place > 0:
        assert_equal(communicator.recv(torch.Size([2, 3]), torch.bfloat16), own(place - 1, 2, 3))
    if place < world - 1:
        communicator.send(own(place, 2, 3).to(device))


def reduce_scatter_head_major(communicator, place, world, device):
    for tokens in (1, 5):
        packed = own(place, tokens, 6, 16).to(device)
        capacity_strided = packed.new_empty(6, 9, 16)[:, :tokens].transpose(0, 1).copy_(packed)
        for tensor in (packed, capacity_strided):
            result = communicator.reduce_scatter_head_major(tensor)
            assert_equal(result, total(world, tokens, 6, 16).chunk(world, 1)[place])
            assert result.transpose(0, 1).is_contiguous()
            assert result.untyped_storage().nbytes() >= result.nbytes + head_major.TAIL_BYTES


def sizes_that_do_not_add_up(communicator, place, world, device):
    with pytest.raises(BadInputError, match="7 rows cannot be cut"):
        communicator.reduce_scatter_head_major(own(place, 2, 7, 16).to(device))


CONTRACT = (
    all_reduce,
    all_gather,
    reduce_scatter,
    all_gatherv,
    reduce_scatterv,
    all_to_all,
    send_and_receive,
    reduce_scatter_head_major,
    sizes_that_do_not_add_up,
)


def build(rank, class_path, cpu_group, device_group, **options):
    on_cpu = {"VLLM_DISABLE_PYNCCL": "1"} if rank.device.type == "cpu" else {}
    with mock.patch.dict(os.environ, on_cpu):
        return pkgutil.resolve_name(class_path)(cpu_group, rank.device, device_group, **options)


def check_a_clause(rank, class_path, members, clause):
    groups = [torch.distributed.new_group(members, backend=name) for name in ("gloo", None)]
    if rank.group.rank not in members:
        return False
    communicator = build(rank, class_path, *groups, unique_name="dcp:1")
    clause(communicator, members.index(rank.group.rank), len(members), rank.device)
    return True


@pytest.mark.parametrize("clause", CONTRACT, ids=lambda clause: clause.__name__)
@pytest.mark.parametrize("members", GROUPS, ids=str)
def test_contract(on_its_ranks, class_path, members, clause):
    assert sum(on_its_ranks(check_a_clause, class_path, members, clause)) == len(members)


@contextlib.contextmanager
def data_parallel_group(rank, class_path, sizes):
    """The ranks regrouped as vLLM's data-parallel engines, in a step with these token counts."""
    from vllm import forward_context
    from vllm.distributed import parallel_state

    group = parallel_state.init_model_parallel_group([rank.group.ranks], rank.group.rank, "gloo")
    metadata = forward_context.DPMetadata(torch.tensor(sizes))
    with (
        mock.patch.object(parallel_state, "_DP", group),
        forward_context.override_forward_context(SimpleNamespace(dp_metadata=metadata)),
        metadata.sp_local_sizes(1),
    ):
        options = {"unique_name": "ep:1", "use_all2all": True}
        group.device_communicator = build(
            rank, class_path, group.cpu_group, rank.group.device_group, **options
        )
        yield group.device_communicator


def check_experts(rank, class_path, sizes):
    place, world = rank.group.rank, len(sizes)
    hidden = own(place, sizes[place], 8).to(rank.device)
    everyones = torch.cat([own(other, size, 8) for other, size in enumerate(sizes)])
    with data_parallel_group(rank, class_path, sizes) as communicator:
        gathered, weights, experts = communicator.dispatch(hidden, hidden.float(), hidden.int())
        assert_equal(gathered, everyones)
        assert_equal(weights, everyones.float())
        assert_equal(experts, everyones.int())
        _, logits, [extra] = communicator.dispatch_router_logits(hidden, -hidden, False, [hidden])
        assert_equal(logits, -everyones)
        assert_equal(extra, everyones)
        # Each rank's experts multiply by its place plus one.
        assert_equal(
            communicator.combine(gathered * (place + 1)), hidden.cpu() * sum(range(world + 1))
        )
    return len(gathered)


@pytest.mark.parametrize("sizes", [(4, 1, 2), (2, 2, 2)], ids=str)
def test_expert_dispatch_and_combine(on_its_ranks, class_path, sizes):
    assert on_its_ranks(check_experts, class_path, sizes) == [sum(sizes)] * len(sizes)


def test_cuda_keeps_vllms_all_reduce_and_expert_paths():
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

    ours = pkgutil.resolve_name(COMMUNICATORS[1])
    for name in ("all_reduce", "all_gather", "reduce_scatter", "dispatch", "combine", "send"):
        assert getattr(ours, name) is getattr(CudaCommunicator, name)
