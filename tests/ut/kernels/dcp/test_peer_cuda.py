"""The CUDA build of the peer merge: compiled, run on the CPU, and run on two GPUs if there are."""

import contextlib
import ctypes
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton

from hwplugin.errors import CommunicationError, UnsupportedError
from hwplugin.kernels import native
from hwplugin.kernels.dcp import peer
from hwplugin.kernels.dcp.cases import make_case
from tests.environment import HAS_NVIDIA_GPU, REPOSITORY
from tests.ut.kernels.guards import Fence
from tests.ut.kernels.ranks import as_capacity_strided, output_for, run_ranks

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CAPABILITIES = (80, 86, 89, 90, 100, 120)
CPU = torch.device("cpu")
PATIENT_SECONDS = 60
# The arguments of the printf that comes before a trap.
PRINTF_STACK_BYTES = 16

pytestmark = pytest.mark.usefixtures("library_cache")
needs_nvcc = pytest.mark.skipif(
    shutil.which(native.nvcc([]).command[0]) is None, reason="nvcc is not installed"
)


def dump(library, *options):
    command = [triton.knobs.nvidia.cuobjdump.path, *options, library._name]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def assert_compiles_without_spills(dtype, capabilities):
    usage = dump(peer.cuda_library(dtype, capabilities), "--dump-resource-usage")
    found = {
        (int(section.split()[0]), kernel): int(stack) + int(local)
        for section in usage.split("arch = sm_")[1:]
        for kernel, stack, local in re.findall(
            r"peer_(stage|merge)_kernel\S*\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", section
        )
    }
    allowed = {"stage": 0, "merge": PRINTF_STACK_BYTES}
    assert found == {(sm, kernel): allowed[kernel] for sm in capabilities for kernel in allowed}


@needs_nvcc
@pytest.mark.parametrize(
    ("dtype", "capabilities"), [(BF16, CAPABILITIES), (FP16, [80]), (FP32, [120])], ids=str
)
def test_it_compiles_without_spills(dtype, capabilities):
    assert_compiles_without_spills(dtype, capabilities)


@needs_nvcc
@pytest.mark.parametrize("target", ["sm_80", "sm_120"])
def test_the_machine_code_orders_flags_across_cards_and_overlaps_pulls(target):
    code = dump(peer.cuda_library(BF16, CAPABILITIES), "--dump-sass", "-arch", target)
    instructions = set(re.findall(r"\b(?:LD|ST|MEMBAR)[\w.]*", code))
    assert {"LDG.E.128", "STG.E.128", "MEMBAR.ALL.SYS"} <= instructions
    assert {"LD.E.64.STRONG.SYS", "ST.E.64.STRONG.SYS"} <= instructions
    # The read-only cache would keep a slot's values from two rounds before.
    assert not [name for name in instructions if "CONSTANT" in name]
    # Pulls that each waited for the one before would cost a trip over the link for every rank.
    merge = next(part for part in code.split("Function :") if "peer_merge_kernel" in part)
    assert "LDG.E.128 " * 4 in " ".join(re.findall(r"LDG\.E\.128|FFMA", merge))


@needs_nvcc
@pytest.mark.skipif(HAS_NVIDIA_GPU, reason="there is a driver")
def test_with_no_driver_it_loads_and_says_so():
    library = peer.cuda_library(BF16, CAPABILITIES)
    with pytest.raises(UnsupportedError, match=r"could not be mapped: .*(driver|device).*=a2a"):
        peer.PeerPools(library, BF16, torch.device("cuda", 0), 0, 2, PATIENT_SECONDS)


def test_a_device_with_no_index_is_the_current_one():
    library = mock.Mock(**{"peer_create.return_value": 0})
    with mock.patch.object(torch.cuda, "current_device", return_value=3):
        peer.PeerPools(library, BF16, torch.device("cuda"), 0, 2, PATIENT_SECONDS)
    assert library.peer_create.call_args.args[1] == 3


def stand_in(dtype):
    """The real kernels and launcher, built for the CPU."""
    headers = REPOSITORY / "tests" / "peer_stress" / "cuda_on_cpu"
    flags = ("-std=c++20", "-O1", "-fno-strict-aliasing", "-pthread", "-shared", "-fPIC")
    compiler = native.Compiler(("g++", *flags, f"-I{headers}", "-xc++"), ("--version",), "Get g++.")
    library = native.load(compiler, "peer_cuda.cu", [peer.dtype_flag(dtype)])
    library.end_capture.restype = ctypes.c_void_p
    library.replay.argtypes = library.count_launches.argtypes = (ctypes.c_void_p,)
    return library


@contextlib.contextmanager
def stand_in_pools(world, dtype=BF16, timeout=PATIENT_SECONDS, **options):
    library = stand_in(dtype)
    ranks = [
        peer.PeerPools(library, dtype, CPU, rank, world, timeout, **options)
        for rank in range(world)
    ]
    try:
        for pools in ranks:
            pools.attach([other.handle for other in ranks])
        yield ranks
    finally:
        for pools in ranks:
            pools.close()


def in_threads(function, *arguments):
    with ThreadPoolExecutor(peer.MAX_RANKS) as threads:
        return list(threads.map(function, *arguments))


def assert_merges_on_the_cpu(ranks, case, arrange=lambda partials: partials):
    world, fence = len(ranks), Fence("cpu")
    inputs = [arrange(partials) for partials in case.ranks]
    for partials in inputs:
        partials.values, partials.lse = fence.copy(partials.values), fence.copy(partials.lse)
    outputs = [fence.copy(output_for(partials, world)) for partials in inputs]
    in_threads(peer.PeerPools.merge, ranks, inputs, outputs)
    assert list(map(case.describe_mismatch, range(world), outputs)) == [None] * world
    fence.assert_intact()


def assert_shapes_merge_on_the_cpu(world, dtype):
    with stand_in_pools(world, dtype) as ranks:
        assert_merges_on_the_cpu(ranks, make_case(world, 7, world * 3, 512, dtype))
        assert_merges_on_the_cpu(ranks, make_case(world, 1, world, 16, dtype, natural_log=False))
        assert_merges_on_the_cpu(ranks, make_case(world, 3, world, 128, dtype), as_capacity_strided)


@pytest.mark.parametrize("world", [2, 3, 9])
def test_its_kernels_match_the_reference_on_the_cpu(world):
    assert_shapes_merge_on_the_cpu(world, BF16)


def test_more_rows_than_the_grid_has_warps():
    with stand_in_pools(2) as ranks:
        assert_merges_on_the_cpu(ranks, make_case(2, 343, 6, 16, BF16))


def refill(partials, source):
    for name in ("values", "lse", "seq_lens"):
        getattr(partials, name).copy_(getattr(source, name))


def test_recorded_launches_replay_as_a_graph_would():
    # Five tokens take three rounds, so each replay starts in the other slot.
    library, inputs = stand_in(BF16), make_case(2, 5, 4, 128, BF16).ranks
    outputs, graphs = [output_for(partials, 2) for partials in inputs], []
    with stand_in_pools(2, slot_bytes=2 * 4 * (128 * 2 + 4)) as ranks:
        for pools, partials, out in zip(ranks, inputs, outputs, strict=True):
            library.begin_capture()
            pools.merge(partials, out)
            graphs.append(library.end_capture())
        assert list(map(library.count_launches, graphs)) == [6, 6]
        for seed in (1, 2, 3):
            case = make_case(2, 5, 4, 128, BF16, seed=seed)
            for partials, source in zip(inputs, case.ranks, strict=True):
                refill(partials, source)
            assert in_threads(library.replay, graphs) == [0, 0]
            assert list(map(case.describe_mismatch, range(2), outputs)) == [None, None]
            if seed == 2:
                assert_merges_on_the_cpu(ranks, make_case(2, 1, 2, 16, BF16))


def test_a_rank_that_never_arrives_traps_the_kernel(capfd):
    partials = make_case(2, 1, 2, 16, BF16).ranks[0]
    with (
        stand_in_pools(2, timeout=0.1) as ranks,
        pytest.raises(CommunicationError, match="launch failure"),
    ):
        ranks[0].merge(partials, output_for(partials, 2))
    ctypes.CDLL(None).fflush(None)
    assert "rank 1 did not arrive in time" in capfd.readouterr().out


def test_cards_with_no_peer_access_are_refused():
    switch = ctypes.c_int.in_dll(stand_in(BF16), "has_peer_access")
    switch.value = 0
    try:
        with pytest.raises(UnsupportedError, match="cannot be reached"), stand_in_pools(2):
            pass
    finally:
        switch.value = 1


def test_a_pool_of_another_size_is_refused():
    with (
        stand_in_pools(1, slot_bytes=4096) as (other,),
        contextlib.closing(peer.PeerPools(stand_in(BF16), BF16, CPU, 0, 2, 1)) as pools,
        pytest.raises(UnsupportedError, match="rank 1 could not be mapped"),
    ):
        pools.attach([pools.handle, other.handle])


def merge_on_a_gpu(rank, gather, dtype):
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    major, minor = torch.cuda.get_device_capability()
    library = peer.cuda_library(dtype, [10 * major + minor])
    pools = peer.PeerPools(library, dtype, device, rank, 2, PATIENT_SECONDS, slot_bytes=1 << 20)
    pools.attach(gather(pools.handle))
    gather(None)
    mismatches = []
    for tokens in (1, 300, 7):
        case = make_case(2, tokens, 16, 512, dtype, device, seed=tokens)
        partials = as_capacity_strided(case.ranks[rank])
        out = output_for(partials, 2)
        pools.merge(partials, out)
        mismatches.append(case.describe_mismatch(rank, out))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pools.merge(partials, out)
    for seed in range(100):
        case = make_case(2, 7, 16, 512, dtype, device, seed=seed)
        refill(partials, case.ranks[rank])
        graph.replay()
        mismatches.append(case.describe_mismatch(rank, out))
    gather(None)
    pools.close()
    return set(mismatches)


@needs_nvcc
@pytest.mark.parametrize("dtype", peer.DTYPES, ids=str)
def test_two_gpus_match_the_reference_eagerly_and_in_a_graph(dtype):
    if torch.cuda.device_count() < 2 or not torch.cuda.can_device_access_peer(0, 1):
        pytest.skip("needs two NVIDIA GPUs with peer access")
    assert run_ranks(2, merge_on_a_gpu, dtype, method="spawn") == [{None}] * 2
