"""The torch and Triton forms of the DCP merges against the float64 reference."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hwplugin.errors import BadInputError
from hwplugin.kernels.dcp import torch_ops as dcp_torch
from hwplugin.kernels.dcp import triton_ops as dcp_triton
from hwplugin.kernels.dcp import wire as dcp_wire
from hwplugin.kernels.dcp.cases import MergeCase, make_case, merge_alone
from hwplugin.kernels.dcp.partials import Partials
from tests.ut.kernels.guards import Fence
from tests.ut.kernels.ranks import as_capacity_strided

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(params=[dcp_torch, dcp_triton], ids=["torch", "triton"])
def kernels(request):
    return request.param


def fenced(partials, fence):
    tensors = (partials.values, partials.lse, partials.seq_lens, partials.query_starts)
    return Partials(*map(fence.copy, tensors), partials.natural_log)


def all_to_all(kernels, ranks, fence):
    """Each rank's output, with every buffer fenced in."""
    world, (tokens, heads, dim) = len(ranks), ranks[0].values.shape
    wire = dcp_wire.pack(dcp_torch, ranks[0])
    wires = [fence.empty(wire.shape, dtype=wire.dtype) for _ in ranks]
    for partials, wire in zip(ranks, wires, strict=True):
        kernels.pack(partials, *dcp_wire._split(wire, dim))
    for rank in range(world):
        received = fence.copy(torch.cat([wire.chunk(world)[rank] for wire in wires]))
        out = fence.empty((heads // world, tokens, dim), dtype=received.dtype).transpose(0, 1)
        dcp_wire.merge(kernels, received, out)
        yield out


def gather_scatter(kernels, ranks, fence):
    world, (tokens, heads, dim) = len(ranks), ranks[0].values.shape
    lses = fence.empty((world, heads, tokens), dtype=FP32)
    for partials, own in zip(ranks, lses, strict=True):
        kernels.pack(partials, None, own)
    weighted = fence.empty((world, heads, tokens, dim), dtype=ranks[0].values.dtype)
    for rank, partials in enumerate(ranks):
        kernels.merge(partials.values.transpose(0, 1)[None], lses, weighted[rank], rank)
    return weighted.sum(0).transpose(0, 1).chunk(world, dim=1)


@pytest.fixture(params=[all_to_all, gather_scatter], ids=["a2a", "ag_rs"])
def check(request, kernels, kernel_device):
    def run(case, side="end"):
        fence = Fence(kernel_device, side)
        outputs = list(request.param(kernels, [fenced(x, fence) for x in case.ranks], fence))
        mismatches = [case.describe_mismatch(rank, out) for rank, out in enumerate(outputs)]
        assert mismatches == [None] * len(case.ranks)
        fence.assert_intact()
        return torch.cat(outputs, dim=1).cpu()

    return run


def with_ranks(case, change):
    return replace(case, ranks=[change(partials) for partials in case.ranks])


@pytest.mark.parametrize(
    ("world", "tokens", "own_heads", "dim", "dtype"),
    [
        (2, 4, 5, 512, BF16),
        (2, 1, 1, 128, FP32),
        (3, 3, 3, 128, FP16),
        (4, 2, 3, 512, FP32),
        (8, 2, 1, 128, BF16),
        (2, 3, 1, 40, FP16),
    ],
    ids=str,
)
def test_shapes(check, world, tokens, own_heads, dim, dtype):
    check(make_case(world, tokens, world * own_heads, dim, dtype))


@pytest.mark.parametrize("side", ["start", "end"])
def test_capacity_strided_inputs(check, side):
    check(with_ranks(make_case(2, 3, 6, 128, FP32), as_capacity_strided), side)


def test_base_2_lse(check):
    check(make_case(2, 3, 6, 128, FP32, natural_log=False))


@pytest.mark.filterwarnings("ignore:torch.searchsorted")
def test_lengths_may_be_views_of_any_integer_type(check):
    def spread(partials):
        lens, starts = (
            torch.stack([x, x], dim=1).long()[:, 0]
            for x in (partials.seq_lens, partials.query_starts)
        )
        return replace(partials, seq_lens=lens, query_starts=starts)

    check(with_ranks(make_case(2, 7, 2, 16, FP32), spread))


def test_with_no_lengths_only_the_lse_empties_a_row(check):
    def mark_by_lse(partials):
        lse = partials.lse.masked_fill(partials.values[..., 0].isnan(), -torch.inf)
        return Partials(partials.values, lse)

    check(with_ranks(make_case(2, 3, 6, 128, FP32), mark_by_lse))


@pytest.mark.parametrize("starts", [[0], [0, 1, 2]], ids=["no-requests", "no-keys"])
def test_a_batch_with_nothing_to_merge_gives_zeros(check, starts):
    values, lse = torch.full((2, 2, 128), torch.nan), torch.zeros(2, 2)
    lens = torch.zeros(len(starts) - 1, dtype=torch.int32)
    partials = Partials(values, lse, lens, torch.tensor(starts).int())
    assert not check(MergeCase([partials] * 2, torch.zeros(2, 2, 128).double())).any()


def test_more_requests_than_a_tile(kernels, kernel_device):
    # Requests with no tokens, as in a padded batch, keep the interpreter's grid small.
    requests, owners = 2 * dcp_triton.TILE_REQUESTS + 5, [0, 255, 256, 257, 512, 516]
    counts = torch.zeros(requests + 1, dtype=torch.int32)
    counts[1:][owners] = 1
    lens = torch.ones(requests, dtype=torch.int32)
    lens[[255, 257]] = 0
    fence = Fence(kernel_device)
    partials = Partials(torch.ones(7, 1, 16), torch.ones(7, 1), lens, counts.cumsum(0).int())
    lses = fence.empty((1, 7), dtype=FP32)
    kernels.pack(fenced(partials, fence), None, lses)
    assert lses[0].tolist() == [1, -torch.inf, 1, -torch.inf, 1, 1, -torch.inf]
    fence.assert_intact()


def test_the_inputs_are_left_alone(kernels, kernel_device):
    case, twin = (make_case(2, 3, 2, 16, FP32, kernel_device, False) for _ in range(2))
    assert case.describe_mismatch(1, merge_alone(kernels, case, 1)) is None
    for used, fresh in zip(case.ranks, twin.ranks, strict=True):
        torch.testing.assert_close(
            (used.values, used.lse), (fresh.values, fresh.lse), rtol=0, atol=0, equal_nan=True
        )


def pack_ignoring_lengths(partials, values, lses):
    dcp_torch.pack(replace(partials, seq_lens=None, query_starts=None), values, lses)


def pack_in_base_2(partials, values, lses):
    dcp_torch.pack(replace(partials, natural_log=False), values, lses)


def merge_by_multiplying(values, lses, out):
    out.copy_((values * lses.softmax(0).nan_to_num(0)[..., None]).sum(0))


def merge_in_the_wrong_order(values, lses, out):
    dcp_torch.merge(values.nan_to_num(0).flip(0), lses, out)


@pytest.mark.parametrize(
    ("pack", "merge"),
    [
        (pack_ignoring_lengths, dcp_torch.merge),
        (pack_in_base_2, dcp_torch.merge),
        (dcp_torch.pack, merge_by_multiplying),
        (dcp_torch.pack, merge_in_the_wrong_order),
    ],
)
def test_the_cases_expose_planted_faults_in_the_coarsest_dtype(pack, merge):
    case = make_case(2, 7, 8, 128, BF16)
    out = merge_alone(SimpleNamespace(pack=pack, merge=merge), case, 0)
    assert "the output is off by" in case.describe_mismatch(0, out)


def test_a_result_of_the_wrong_shape_is_a_mismatch():
    case = make_case(2, 1, 4, 16, FP32)
    assert case.describe_mismatch(0, case.merged) == "the shape is (1, 4, 16), not (1, 2, 16)"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.zeros(3, 4)}, "came with an LSE"),
        ({"lse": torch.zeros(4, 3)}, "came with an LSE"),
        ({"values": torch.zeros(3, 4, 32)[..., ::2]}, "have strides"),
        ({"seq_lens": None}, "do not match"),
        ({"query_starts": None}, "do not match"),
        ({"query_starts": torch.zeros(5).int()}, "do not match"),
    ],
)
def test_bad_partials_are_refused(change, message):
    with pytest.raises(BadInputError, match=message):
        replace(make_case(1, 3, 4, 16, FP32).ranks[0], **change)
