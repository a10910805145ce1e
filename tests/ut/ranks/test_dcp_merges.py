"""The DCP merges on vLLM's real manager and groups: results, layout, launches and choice."""

import contextlib
import copy
import os
import tempfile
from unittest import mock

import pytest
import torch

from hwplugin.bench.dcp import Workload, summarise
from hwplugin.common.parallel import dcp, dcp_merges
from hwplugin.common.parallel.dcp_merges import MERGES
from hwplugin.common.ranks import roll_call
from hwplugin.errors import CommunicationError, UnsupportedError
from hwplugin.kernels import head_major
from hwplugin.kernels.dcp import cases as dcp_cases
from hwplugin.kernels.dcp import torch_ops as dcp_torch
from tests.e2e.dcp_probe import heads_lie_apart
from tests.ut.ranks.launches import COLLECTIVE, KERNEL, recorded_launches

HEADS, DIM, VALUE_DIM = 6, 512, 128
# On host, HWPLUGIN_MLA_BACKEND=triton also selects the merges' Triton kernels.
FORMS = [(name, "torch") for name in MERGES] + [("a2a", "triton"), ("ag_rs", "triton")]


def settings(merge, kernels="torch", **others):
    return mock.patch.dict(
        os.environ, HWPLUGIN_DCP_MERGE=merge, HWPLUGIN_MLA_BACKEND=kernels, **others
    )


def installed_layer(rank, dtype=torch.float16, backend="ag_rs", natural_log=True):
    layer = torch.nn.Module()
    layer.dcp_manager = rank.manager(HEADS, DIM, dtype, backend)
    layer.dcp_manager.is_lse_base_on_e = natural_log
    weights = torch.randn(HEADS, DIM, VALUE_DIM, generator=torch.Generator().manual_seed(0))
    layer.W_UV_dcp = torch.nn.Parameter((weights / DIM).to(rank.device, dtype), False)
    dcp.install_dcp_merge([layer], rank.config.parallel_config, rank.device)
    return layer


def own_case(rank, tokens, dtype=torch.float16, **options):
    shape = (rank.group.world_size, tokens, HEADS, DIM)
    case = dcp_cases.make_case(*shape, dtype, rank.device, **options)
    own = case.ranks[rank.group.rank]
    return case, own, {"seq_lens": own.seq_lens, "query_start_loc": own.query_starts}


def check_results(rank, merge, kernels, dtype, natural_log):
    with settings(merge, kernels):
        manager = installed_layer(rank, dtype, natural_log=natural_log).dcp_manager
    for tokens in (1, 2, 9):
        case, own, lengths = own_case(rank, tokens, dtype, natural_log=natural_log)
        pool = own.values.new_full((HEADS, tokens + 7, DIM), torch.nan)
        for values in (own.values, pool[:, :tokens].transpose(0, 1).copy_(own.values)):
            merged = manager.combine(values, own.lse, **lengths)
            assert case.describe_mismatch(rank.group.rank, merged) is None
            operand = merged.view(-1, *merged.shape[1:]).transpose(0, 1)  # as _v_up_proj does
            assert operand.is_contiguous()
            received = head_major.as_disjoint(operand)  # as the guarded weight does
            assert heads_lie_apart(received)
            assert received.data_ptr() == merged.data_ptr()
    return list(manager.combine(own.values[:0], own.lse[:0]).shape)


@pytest.mark.parametrize(
    ("dtype", "natural_log"), [(torch.float16, True), (torch.float32, False)], ids=str
)
@pytest.mark.parametrize(("merge", "kernels"), FORMS)
def test_results_are_right_and_head_major(on_ranks, merge, kernels, dtype, natural_log):
    assert on_ranks(check_results, merge, kernels, dtype, natural_log) == [[0, 2, DIM]] * 3


@pytest.mark.parametrize("merge", ["a2a", "ag_rs"])
def test_results_on_npus(on_npu_ranks, merge):
    assert on_npu_ranks(check_results, merge, "torch", torch.bfloat16, True) == [[0, 2, DIM]] * 3


def mismatch_in_pieces(rank, merge):
    with settings(merge):
        manager = installed_layer(rank).dcp_manager
    case, own, lengths = own_case(rank, 12)
    five_tokens = 5 * own.values[0].nbytes
    with (
        mock.patch.object(dcp_merges, "MAX_EXCHANGE_BYTES", five_tokens),
        recorded_launches() as events,
    ):
        merged = manager.combine(own.values, own.lse, **lengths)
    assert merged.transpose(0, 1).is_contiguous()
    return case.describe_mismatch(rank.group.rank, merged), events.count(COLLECTIVE)


@pytest.mark.parametrize(("merge", "collectives"), [("a2a", 3), ("ag_rs", 6), ("peer", 0)])
def test_a_large_batch_is_merged_in_pieces(on_ranks, merge, collectives):
    assert on_ranks(mismatch_in_pieces, merge) == [(None, collectives)] * 3


def stock_operand_lies_apart(rank):
    with settings("vllm"):
        manager = installed_layer(rank).dcp_manager
    case, own, lengths = own_case(rank, 9)
    merged = manager.combine(own.values, own.lse, **lengths)
    assert case.describe_mismatch(rank.group.rank, merged) is None
    return heads_lie_apart(merged.transpose(0, 1))


def test_vllms_own_merge_is_right_but_interleaves_the_heads(on_ranks):
    assert on_ranks(stock_operand_lies_apart) == [False] * 3


def bypass_error(rank, merge, tokens):
    with settings(merge):
        layer = installed_layer(rank, torch.float32, backend="a2a")
    case, own, lengths = own_case(rank, tokens, torch.float32)
    out = own.values.new_empty(tokens, HEADS // rank.group.world_size * VALUE_DIM)
    layer.dcp_manager.v_up_proj_combine(own.values, own.lse, layer.W_UV_dcp, out, **lengths)
    projected = torch.einsum("thd,hdv->thv", case.merged, layer.W_UV_dcp.cpu().double())
    expected = projected.chunk(rank.group.world_size, 1)[rank.group.rank].flatten(1)
    return ((out.cpu() - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.parametrize("tokens", [3, dcp.PROJECT_FIRST_MIN_TOKENS + 1])
@pytest.mark.parametrize("merge", MERGES)
def test_the_route_around_combine(on_ranks, merge, tokens):
    assert all(error < 1e-4 for error in on_ranks(bypass_error, merge, tokens))


def launches_around_combine(rank, is_at_risk):
    communicator = rank.group.device_communicator
    with (
        settings("a2a", "triton"),
        mock.patch.object(communicator, "matmul_reads_past_operands", return_value=is_at_risk),
    ):
        layer = installed_layer(rank, backend="a2a")
    _, own, lengths = own_case(rank, 8)
    out = own.values.new_empty(8, HEADS // rank.group.world_size * VALUE_DIM)
    with recorded_launches() as events:
        layer.dcp_manager.v_up_proj_combine(own.values, own.lse, layer.W_UV_dcp, out, **lengths)
    return events


@pytest.mark.parametrize(("is_at_risk", "copies"), [(False, []), (True, ["copy_"])])
def test_only_a_device_at_risk_pays_for_a_copy(on_ranks, is_at_risk, copies):
    expected = [*copies, "bmm", KERNEL, COLLECTIVE, KERNEL]
    assert on_ranks(launches_around_combine, is_at_risk) == [expected] * 3


def launches(rank, merge):
    with settings(merge, "triton"):
        manager = installed_layer(rank).dcp_manager
    case, own, lengths = own_case(rank, 8)
    with recorded_launches() as events:
        merged = manager.combine(own.values, own.lse, **lengths)
    assert case.describe_mismatch(rank.group.rank, merged) is None
    return events


@pytest.mark.parametrize(
    ("merge", "expected"),
    [
        ("a2a", [KERNEL, COLLECTIVE, KERNEL]),
        ("ag_rs", [KERNEL, COLLECTIVE, KERNEL, COLLECTIVE]),
        ("peer", []),  # one call into csrc/
    ],
)
def test_launches_for_a_layer_and_step(on_ranks, merge, expected):
    assert on_ranks(launches, merge) == [expected] * 3


def test_vllms_default_takes_two_collectives_and_eleven_launches(on_ranks):
    for events in on_ranks(launches, "vllm"):
        assert (events.count(COLLECTIVE), len(events) - events.count(COLLECTIVE)) == (2, 11), events


def choice(rank, merge, fault):
    """The merge's name or the refusal, and the warnings, when rank 1 alone has a fault."""
    manager = rank.manager(HEADS, DIM, torch.float32)
    with contextlib.ExitStack() as stack:
        stack.enter_context(settings(merge))
        warning = stack.enter_context(mock.patch.object(dcp.logger, "warning"))
        if rank.group.rank == 1 and fault == "no compiler":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(settings(merge, PATH=folder, HWPLUGIN_CACHE_DIR=folder))
        if rank.group.rank == 1 and fault == "wrong kernel":
            wrong = lambda values, lses, out, first_rank=0: out.copy_(values.mean(0))  # noqa: E731
            stack.enter_context(mock.patch.object(dcp_torch, "merge", wrong))
        try:
            chosen = type(dcp.choose_merge(manager, rank.config.parallel_config, rank.device))
            outcome = chosen.__name__
        except UnsupportedError as error:
            outcome = str(error)
    return outcome, " ".join(call.args[0] % call.args[1:] for call in warning.call_args_list)


def test_auto_takes_peer_within_a_node(on_ranks):
    assert on_ranks(choice, "auto", None) == [("PeerMerge", "")] * 3


def test_without_a_compiler_on_one_rank_all_take_a2a_and_say_so(on_ranks):
    for outcome, warning in on_ranks(choice, "auto", "no compiler"):
        assert outcome == "AllToAllMerge"
        assert "cannot use the peer DCP merge. On rank 1: peer_host.c could not be built" in warning
        assert "Install gcc" in warning


def test_a_merge_that_was_asked_for_is_never_swapped(on_ranks):
    for outcome, _ in on_ranks(choice, "peer", "no compiler"):
        assert outcome.startswith("The peer DCP merge cannot be used. On rank 1:")


def test_a_wrong_kernel_on_one_rank_stops_all(on_ranks):
    for outcome, _ in on_ranks(choice, "a2a", "wrong kernel"):
        assert "On rank 1: In the start-up check, the output is off by" in outcome


def choice_under(rank, merge, prefill_ranks, micro_batches):
    manager = rank.manager(HEADS, DIM, torch.float32)
    manager.num_ubatches = micro_batches
    parallel = copy.copy(rank.config.parallel_config)
    parallel.prefill_context_parallel_size = prefill_ranks
    try:
        with settings(merge):
            return type(dcp.choose_merge(manager, parallel, rank.device)).__name__
    except UnsupportedError as error:
        return error.cause


@pytest.mark.parametrize(
    ("merge", "prefill_ranks", "micro_batches", "outcome"),
    [
        ("auto", 2, 1, "NoneType"),
        ("a2a", 2, 1, "It does not serve -pcp."),
        ("auto", 1, 2, "AllToAllMerge"),
        ("peer", 1, 2, "Micro-batches would share its pools."),
    ],
)
def test_what_a_merge_cannot_serve(on_ranks, merge, prefill_ranks, micro_batches, outcome):
    found = on_ranks(choice_under, merge, prefill_ranks, micro_batches)
    assert all(text.endswith(outcome) for text in found)


def try_a_broken_collective(rank):
    from vllm.distributed import get_tp_group

    roll_call.try_a_collective()
    with (
        mock.patch.object(get_tp_group().device_communicator, "all_reduce", lambda x: x),
        pytest.raises(CommunicationError) as error,
    ):
        roll_call.try_a_collective()
    return error.value.cause


def test_a_collective_with_a_wrong_sum_stops_start_up(on_ranks):
    assert on_ranks(try_a_broken_collective)[1] == (
        "A small all-reduce among ranks 0, 1, 2 failed on rank 1: it gave [2.0], not 6."
    )


def measure(rank, workload):
    from hwplugin.bench import dcp_rank

    return dcp_rank.measure(rank, workload)


def test_the_benchmark_times_every_merge(on_ranks):
    workload = Workload(3, [1, 4], HEADS, DIM, "bfloat16", rounds=2, calls=2)
    reports = on_ranks(measure, workload)
    rows = summarise(4, [report["seconds"][4] for report in reports])
    assert {row["merge"] for row in rows} | set(reports[0]["skipped"]) == {
        "vllm",
        "vllm a2a",
        *MERGES,
    }
    assert set(reports[0]["skipped"]) <= {"vllm a2a"}


def test_the_benchmark_on_npus_says_why_it_leaves_peer_out(on_npu_ranks):
    [report, *_] = on_npu_ranks(measure, Workload(3, [2], HEADS, DIM, "bfloat16", 1, 1))
    assert list(report["seconds"][2]) == ["vllm", "a2a", "ag_rs"]
    assert "no peer merge" in report["skipped"]["peer"]
