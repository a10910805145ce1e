"""The host build of the peer merge through its binding, with a process for each rank."""

import contextlib
import ctypes
import os
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hwplugin.errors import BadInputError, CommunicationError, UnsupportedError
from hwplugin.kernels import native
from hwplugin.kernels.dcp import peer
from hwplugin.kernels.dcp.cases import make_case
from hwplugin.kernels.dcp.partials import Partials
from tests.ut.kernels.guards import Fence
from tests.ut.kernels.ranks import as_capacity_strided, output_for, run_ranks, start_child

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CPU = torch.device("cpu")
PATIENT_SECONDS = 60

pytestmark = pytest.mark.usefixtures("library_cache")


def create(rank=0, world=1, dtype=FP32, timeout=PATIENT_SECONDS, **options):
    return peer.PeerPools(peer.host_library(dtype), dtype, CPU, rank, world, timeout, **options)


def connect(rank, gather, world, **options):
    pools = create(rank, world, **options)
    pools.attach(gather(pools.handle))
    gather(None)
    return pools


def merge_case(pools, case, rank, arrange=lambda partials: partials):
    """How the result differs from the reference, if it does."""
    out = output_for(case.ranks[rank], len(case.ranks))
    pools.merge(arrange(case.ranks[rank]), out)
    return case.describe_mismatch(rank, out)


def failure_of(function, *arguments):
    with pytest.raises(CommunicationError) as caught:
        function(*arguments)
    return caught.value.cause


@pytest.fixture
def alone():
    with contextlib.closing(create()) as pools:
        pools.attach([pools.handle])
        yield pools


@pytest.mark.parametrize(("world", "dtype"), [(2, BF16), (3, FP16), (4, FP32), (16, BF16)], ids=str)
def test_ranks_match_the_reference(world, dtype):
    def run(rank, gather):
        pools = connect(rank, gather, world, dtype=dtype)
        return [
            merge_case(pools, make_case(world, 7, world * 3, 512, dtype), rank),
            merge_case(pools, make_case(world, 1, world, 128, dtype, natural_log=False), rank),
            merge_case(pools, make_case(world, 4, world, 16, dtype), rank, as_capacity_strided),
            merge_case(pools, make_case(world, 0, world, 16, dtype), rank),
            merge_case(pools, make_case(world, 601, world, 16, dtype), rank),
        ]

    assert run_ranks(world, run) == [[None] * 5] * world


@pytest.mark.parametrize("side", ["start", "end"])
def test_a_batch_larger_than_a_slot_stays_inside_its_tensors(side):
    def run(rank, gather):
        # Three tokens fill a slot to the last byte.
        pools = connect(rank, gather, 2, slot_bytes=3 * 4 * (128 * 4 + 4))
        fence, mismatches = Fence("cpu", side), []
        for tokens in (3, 4, 11, 9):
            case = make_case(2, tokens, 4, 128, FP32, seed=tokens)
            own = case.ranks[rank]
            tensors = (own.values, own.lse, own.seq_lens, own.query_starts)
            out = fence.empty((tokens, 2, 128), dtype=FP32)
            pools.merge(Partials(*map(fence.copy, tensors)), out)
            mismatches.append(case.describe_mismatch(rank, out))
        fence.assert_intact()
        return mismatches

    assert run_ranks(2, run) == [[None] * 4] * 2


def test_lengths_are_not_kept_from_one_call_to_the_next(alone):
    values, lse = torch.ones(2, 1, 16), torch.zeros(2, 1, dtype=FP16)
    out = torch.empty_like(values)
    alone.merge(Partials(values, lse, torch.zeros(0).long(), torch.zeros(1).long()), out)
    assert not out.any()
    alone.merge(Partials(values, lse), out)
    assert torch.equal(out, values)


def test_bfloat16_is_rounded_as_torch_rounds_it():
    values = torch.randn(2, 1, 2, 512, generator=torch.Generator().manual_seed(0)).to(BF16)

    def run(rank, gather):
        out = torch.empty(1, 1, 512, dtype=BF16)
        connect(rank, gather, 2, dtype=BF16).merge(Partials(values[rank], torch.zeros(1, 2)), out)
        return torch.equal(out[:, 0], values.float().mean(0).to(BF16)[:, rank])

    assert run_ranks(2, run) == [True, True]


def test_a_rank_that_does_not_arrive_ends_the_wait_for_good():
    case = make_case(2, 2, 2, 16, FP32)

    def run(rank, gather):
        # Rank 1 would outwait the test, were it not told that rank 0 has given up.
        pools = connect(rank, gather, 2, timeout=3600 if rank else 0.1)
        timed_out = None if rank else failure_of(merge_case, pools, case, rank)
        gather(None)
        first = merge_case(pools, case, rank) if rank else timed_out
        return first, failure_of(merge_case, pools, case, rank)

    (timed_out, retried), (late_mismatch, told) = run_ranks(2, run)
    assert timed_out == "The peer merge failed on rank 0: a rank did not arrive in time."
    assert late_mismatch is None
    assert "given up after an earlier failure" in retried
    assert "given up after an earlier failure" in told


@pytest.mark.parametrize("other", [(3, 2, 16), (2, 4, 16), (2, 2, 32)], ids=str)
def test_shapes_that_differ_fail_on_every_rank(other):
    def run(rank, gather):
        case = make_case(2, *(other if rank else (2, 2, 16)), FP32)
        return failure_of(merge_case, connect(rank, gather, 2), case, rank)

    assert run_ranks(2, run) == [
        f"The peer merge failed on rank {rank}: the ranks passed different shapes."
        for rank in range(2)
    ]


def shared_memory_held():
    names = [
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    ]
    names += [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return sorted(name for name in names if "/memfd:" in name or "/dev/shm" in name)


def test_pools_are_in_no_file_system_and_close_releases_them():
    def run(rank, gather):
        before = shared_memory_held()
        pools = connect(rank, gather, 2)
        during = shared_memory_held()
        pools.close()
        pools.close()
        for name in before:
            during.remove(name)
        return during, shared_memory_held() == before

    # Two mappings and one descriptor.
    assert run_ranks(2, run) == [(["/memfd:hwplugin-peer (deleted)"] * 3, True)] * 2


def test_a_killed_rank_is_an_error_and_no_crash():
    (read_handle, write_handle), case = os.pipe(), make_case(2, 2, 2, 16, FP32)

    def idle():
        os.write(write_handle, create(1, 2).handle)
        signal.pause()

    victim = start_child(idle)
    with contextlib.closing(create(0, 2, timeout=0.1)) as pools:
        try:
            os.close(write_handle)
            handles = [pools.handle, os.read(read_handle, peer.HANDLE_BYTES)]
            pools.attach(handles)
        finally:
            victim.kill()
            victim.join()
            os.close(read_handle)
        assert "did not arrive" in failure_of(merge_case, pools, case, 0)
    with contextlib.closing(create(0, 2)) as pools, pytest.raises(UnsupportedError, match="reach"):
        pools.attach(handles)


def test_a_pool_of_another_size_is_refused():
    with (
        contextlib.closing(create(0, 2)) as pools,
        contextlib.closing(create(1, 2, slot_bytes=4096)) as other,
        pytest.raises(UnsupportedError, match="rank 1 could not be mapped"),
    ):
        pools.attach([pools.handle, other.handle])


def zeros(*size, dtype=FP32):
    return torch.zeros(size, dtype=dtype)


BAD_TENSORS = {
    "values-dtype": (zeros(2, 2, 16, dtype=FP16), zeros(2, 2, 16)),
    "output-dtype": (zeros(2, 2, 16), zeros(2, 2, 16, dtype=FP16)),
    "odd-dim": (zeros(2, 2, 24), zeros(2, 2, 24)),
    "no-heads": (zeros(2, 0, 16), zeros(2, 0, 16)),
    "short-output": (zeros(2, 2, 16), zeros(1, 2, 16)),
    "narrow-output": (zeros(2, 2, 16), zeros(2, 1, 16)),
    "flat-output": (zeros(2, 2, 16), zeros(2, 32)),
    "spaced-output": (zeros(2, 2, 16), zeros(2, 2, 32)[..., ::2]),
    "odd-start": (zeros(2, 2, 32)[..., 1:17], zeros(2, 2, 16)),
    "odd-stride": (zeros(2, 2, 17)[..., :16], zeros(2, 2, 16)),
    "other-device": (zeros(2, 2, 16), zeros(2, 2, 16).to("meta")),
}


@pytest.mark.parametrize("fault", BAD_TENSORS)
def test_bad_tensors_are_refused_and_spoil_nothing(alone, fault):
    values, out = BAD_TENSORS[fault]
    with pytest.raises(BadInputError, match="HWPLUGIN_DCP_MERGE=a2a"):
        alone.merge(Partials(values, zeros(*values.shape[:2])), out)
    assert merge_case(alone, make_case(1, 3, 2, 16, FP32), 0) is None


def test_lengths_on_another_device_are_refused(alone):
    case = make_case(1, 3, 2, 16, FP32)
    with pytest.raises(BadInputError):
        merge_case(alone, case, 0, lambda x: replace(x, seq_lens=x.seq_lens.to("meta")))


def test_a_token_larger_than_a_slot_is_unsupported():
    with contextlib.closing(create(slot_bytes=64)) as pools:
        pools.attach([pools.handle])
        with pytest.raises(UnsupportedError, match=r"do not fit in a slot.*=a2a"):
            merge_case(pools, make_case(1, 1, 1, 16, FP32), 0)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"world": peer.MAX_RANKS + 1}, UnsupportedError),
        ({"dtype": torch.float64}, UnsupportedError),
        ({"rank": 1}, BadInputError),
        ({"rank": -1}, BadInputError),
        ({"slot_bytes": 4100}, BadInputError),
        ({"slot_bytes": -4096}, BadInputError),
    ],
    ids=str,
)
def test_bad_pools_are_refused(options, error):
    with pytest.raises(error):
        create(**options)


def test_only_attached_and_open_pools_merge():
    case = make_case(2, 1, 2, 16, FP32)
    with contextlib.closing(create(0, 2)) as pools, contextlib.closing(create(1, 2)) as other:
        handles = [pools.handle, other.handle]
        for bad in (handles[:1], handles * 2, [pools.handle, b"short"]):
            with pytest.raises(BadInputError, match="handles"):
                pools.attach(bad)
        with pytest.raises(BadInputError, match="not attached"):
            merge_case(pools, case, 0)
        pools.attach(handles)
        with pytest.raises(BadInputError, match="once"):
            pools.attach(handles)
        pools.close()
        with pytest.raises(BadInputError, match="not attached"):
            merge_case(pools, case, 0)
        # Its own pool is gone, so a merge would write through a null pointer.
        with pytest.raises(BadInputError, match="once"):
            pools.attach(handles)


def test_the_binding_lays_out_its_struct_as_c_does(tmp_path):
    facts = {
        "sizeof(PeerCall)": ctypes.sizeof(peer._Call),
        "sizeof(PeerHandle)": peer.HANDLE_BYTES,
        "PEER_MAX_RANKS": peer.MAX_RANKS,
        "PEER_ROW_TOO_LARGE": peer._ROW_TOO_LARGE,
        "LANES": peer.DIM_MULTIPLE,
    }
    for name, _ in peer._Call._fields_:
        facts[f"offsetof(PeerCall, {name})"] = getattr(peer._Call, name).offset
        facts[f"sizeof(((PeerCall *)0)->{name})"] = getattr(peer._Call, name).size
    checks = "".join(f'_Static_assert({c} == {value}, "{c}");\n' for c, value in facts.items())
    (tmp_path / "layout.c").write_text(f'#include "peer_host.c"\n#include <stddef.h>\n{checks}')
    command = ["gcc", "-fsyntax-only", "-DFLOAT32", f"-I{native.SOURCES}", tmp_path / "layout.c"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
