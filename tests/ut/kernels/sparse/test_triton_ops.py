"""The sparse MLA kernels against their reference: on a GPU if there is one, else interpreted."""

import math
import weakref
from dataclasses import replace
from unittest import mock

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpreterBuilder
from triton.runtime.jit import KernelInterface

from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.kernels import head_major
from hwplugin.kernels.mla.cases import describe_mismatch
from hwplugin.kernels.mla.tiling import KNOWN_CARDS, card_of
from hwplugin.kernels.shard import Shard
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse import triton_ops as sparse_triton
from hwplugin.kernels.sparse.cases import (
    attention_case,
    describe_wrong_choice,
    index_case,
    make_rows,
    moved,
)
from hwplugin.kernels.sparse.check import check_sparse_kernels
from hwplugin.kernels.sparse.shapes import Rows, new_choice
from tests.environment import HAS_NVIDIA_GPU
from tests.ut.kernels.guards import Fence
from tests.ut.kernels.sparse.test_torch_ops import with_strided_pages

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
EXACT = FP16 if HAS_NVIDIA_GPU else FP32
WHOLE = Shard()
RAGGED = [[150], [0], [3], [70, 71]]
interpreted_only = pytest.mark.skipif(HAS_NVIDIA_GPU, reason="it watches the interpreter's loads")


@pytest.fixture
def fenced(kernel_device):
    """Calls a kernel with its inputs and scratch between guards, laid out as for a small card."""

    def call(function, arguments, target=None, side="end"):
        fence = Fence(kernel_device, side)

        def copy(value):
            if isinstance(value, Rows):
                return replace(value, **{k: fence.copy(v) for k, v in vars(value).items()})
            return fence.copy(value)

        given = {name: copy(value) for name, value in arguments.items()}
        if target:
            card = card_of(torch.device("cuda")) if HAS_NVIDIA_GPU else KNOWN_CARDS[target]
            given["card"] = replace(card, multiprocessors=4)
        with mock.patch.object(torch, "empty", fence.empty):
            result = getattr(sparse_triton, function)(**given)
        fence.assert_intact()
        return given["cache"].cpu() if result is None else result

    return call


def choice_case(key_counts, count, dtype=FP16, heads=32, page_size=16, quantised=True, shard=WHOLE):
    rows = make_rows(key_counts, page_size, shard)
    writing, choosing = index_case(rows, dtype, heads, 128, page_size, quantised)
    sparse_torch.write_index_keys(writing["keys"][:-1], writing["cache"], writing["slots"][:-1])
    return choosing | {"cache": writing["cache"], "count": count}


def assert_chooses(fenced, case, **options):
    actual = fenced("choose_tokens", case, **options)
    assert describe_wrong_choice(actual, sparse_torch.choose_tokens(**case)) is None


def assert_attends(fenced, case, **options):
    actual = fenced("attend", case, **options)
    assert actual[0].dtype == case["q_latent"].dtype
    assert head_major.are_disjoint(actual[0].transpose(0, 1))
    assert describe_mismatch(actual, sparse_torch.attend(**case)) is None
    return actual


@pytest.mark.parametrize(
    ("dtype", "quantised"), [(BF16, True), (FP16, True), (BF16, False)], ids=str
)
def test_written_keys_match_to_the_bit(fenced, dtype, quantised):
    """Every 16-bit value up to 448 is rounded at scale 1, and then random keys at their own."""
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = every[every.abs() <= 448]
    every = torch.cat((every, every.new_zeros(-len(every) % 127))).view(-1, 127)
    sized = torch.randn(40, 128) * torch.logspace(-7, 3, 40)[:, None]
    keys = torch.cat((torch.nn.functional.pad(every, (0, 1), value=448), sized.to(dtype)))
    slots = torch.randperm(512)[: len(keys) - 1]
    slots[-5] = -1
    cache = torch.ones(32, 16, 132).byte() if quantised else torch.ones(32, 16, 128, dtype=dtype)
    actual = fenced(
        "write_index_keys", {"keys": keys, "cache": with_strided_pages(cache), "slots": slots}
    )
    sparse_torch.write_index_keys(keys[:-1][slots >= 0], cache, slots[slots >= 0])
    assert torch.equal(actual.view(torch.uint8), cache.view(torch.uint8))


@pytest.mark.parametrize(
    ("target", "side", "changes"),
    [
        (None, "start", {"dtype": EXACT, "quantised": False, "heads": 3}),
        (None, "end", {"dtype": BF16, "quantised": False, "page_size": 48}),
        ("sm80", "end", {"dtype": BF16, "heads": 64, "shard": Shard(2, 3, 4)}),
        ("sm89", "start", {"page_size": 64}),
    ],
)
def test_choice_in_decode(fenced, target, side, changes):
    case = choice_case([[700], [0], [3], [20, 21]], 20, **changes)
    case["cache"] = with_strided_pages(case["cache"])
    assert_chooses(fenced, case, target=target, side=side)


def test_choice_in_prefill_with_groups_that_span_requests_and_chunks(fenced, monkeypatch):
    monkeypatch.setattr(sparse_triton, "CHUNK_BYTES", 24_000)
    case = choice_case([range(254, 260), [9], [0, 1, 2, 3, 4, 0]], 3, dtype=BF16)
    case["queries"][case["rows"].keys == 0] = 1e30
    assert_chooses(fenced, case, target="sm80")


@pytest.mark.parametrize("key_counts", [[[1100], [520]], [[2100]]], ids=["two", "one"])
def test_few_long_rows_are_selected_in_parts(fenced, key_counts):
    case = choice_case(key_counts, 30, heads=2, shard=Shard(1, 2, 4))
    with mock.patch.object(sparse_triton, "_select", wraps=sparse_triton._select) as select:
        assert_chooses(fenced, case, target="sm89")
    assert select.call_count == 2


@pytest.mark.parametrize("kernels", [sparse_torch, sparse_triton], ids=["torch", "triton"])
def test_a_ranks_share_of_a_prompts_rows_is_chosen_into_a_given_buffer(kernel_device, kernels):
    case, share = choice_case([range(30, 46)], 5), slice(1, None, 2)
    expected = [part[share] for part in sparse_torch.choose_tokens(**case)]
    case |= {name: case[name][share] for name in ("queries", "weights", "rows")}
    out = new_choice(8, 5, kernel_device)
    actual = kernels.choose_tokens(**moved(case, kernel_device), out=out)
    assert [part.data_ptr() for part in actual] == [part.data_ptr() for part in out]
    assert describe_wrong_choice(out, expected) is None


def test_fp8_queries(fenced):
    case = choice_case(RAGGED, 8)
    assert_chooses(fenced, case | {"queries": case["queries"].to(FP8)})


def test_a_bound_far_above_the_real_lengths(fenced):
    case = choice_case([[150]], 1)
    loose = case | {"rows": replace(case["rows"], most_keys=1 << 20)}
    expected = sparse_torch.choose_tokens(**case)
    actual = fenced("choose_tokens", loose)
    assert describe_wrong_choice(actual, expected) is None


@pytest.mark.parametrize("count", [1, 100])
def test_selection_of_awkward_scores(fenced, count):
    """The last row's best crowd into a few lanes, so that its shortlist overflows."""
    size = 20 * count
    column, noise = torch.arange(size), torch.randn(size)
    extremes = torch.tensor([math.inf, 3e38, 1e-30, -1e-30, -3e38, -math.inf])
    scores = torch.stack(
        [
            noise,
            -noise.abs(),
            torch.zeros(size).copysign(noise),
            extremes[column % 6],
            torch.where(column % 41 == 0, noise, -math.inf),
            torch.full((size,), -math.inf),
            column + 1e4 * (column % 256 < count - 1),
        ]
    )
    positions = torch.where(scores > -math.inf, torch.randperm(size) * 6000, -1).int()
    scores, positions = (x.view(-1, 20, count).transpose(0, 1) for x in (scores, positions))
    case = {"scores": scores, "positions": positions, "count": count}
    actual = fenced("merge_choices", case)
    assert describe_wrong_choice([actual], [sparse_torch.merge_choices(**case)]) is None


def test_repeated_tokens_end_the_selection(fenced):
    """A dummy run may merge buffers that nothing has filled."""
    case = {"scores": torch.zeros(8, 1, 64), "positions": torch.zeros(8, 1, 64).int(), "count": 64}
    assert not fenced("merge_choices", case).any()


@pytest.mark.parametrize("kernels", [sparse_torch, sparse_triton], ids=["torch", "triton"])
@pytest.mark.parametrize(("ranks", "run"), [(2, 1), (3, 4), (4, 16)])
def test_shards_choose_what_one_device_would(kernel_device, kernels, ranks, run):
    lengths, count = torch.tensor([190, 31, 2, 0]).int(), 12
    keys = torch.randint(-2, 3, (4, 16))[torch.randint(4, (192,))].to(FP16)
    queries, weights = (
        torch.randint(-2, 3, (4, 2, 16)).to(FP16),
        torch.randint(-2, 3, (4, 2)).float(),
    )

    def choose(module, shard):
        cache = keys[shard.holds(torch.arange(192))].view(-1, 16, 16)
        table = torch.arange(len(cache)).int()[None]
        rows = Rows(lengths * 0, shard.keys_below(lengths), table, shard.most_keys(190), shard)
        case = {"queries": queries, "weights": weights, "cache": cache, "rows": rows}
        return module.choose_tokens(**moved(case, kernel_device), count=count)

    choices = [choose(kernels, Shard(rank, ranks, run)) for rank in range(ranks)]
    merged = kernels.merge_choices(*map(torch.stack, zip(*choices, strict=True)), count)
    scores, positions = choose(sparse_torch, WHOLE)
    assert scores[0, -1] == scores[0, -2]
    assert describe_wrong_choice([merged], [positions]) is None


@pytest.mark.parametrize(
    ("target", "dtype", "cache_format", "heads"),
    [
        (None, EXACT, "plain", 4),
        (None, EXACT, "packed", 4),
        (None, BF16, "fp8", 70),
        ("sm80", BF16, "plain", 128),
        ("sm80", FP16, "packed", 8),
        ("sm86", FP16, "fp8", 48),
        ("sm89", BF16, "packed", 32),
        ("sm120", BF16, "fp8", 16),
    ],
    ids=str,
)
def test_attention(fenced, target, dtype, cache_format, heads):
    rows = make_rows([[150], [0], [9]], 16, WHOLE)
    case = attention_case(rows, dtype, cache_format, heads, 100, 16)
    case["cache"] = with_strided_pages(case["cache"])
    if target == "sm120":
        case["cache"] = case["cache"].view(FP8)
    assert_attends(fenced, case, target=target, side="start" if dtype == FP16 else "end")


def test_one_row_is_split_among_programs_and_merged_head_major(fenced):
    case = attention_case(make_rows([[5], [600]], 48, WHOLE), FP16, "plain", 3, 500, 48)
    with mock.patch.object(sparse_triton, "mla_merge_kernel", mock.MagicMock()):
        unmerged = fenced("attend", case, target="sm80")
    assert unmerged[1][1].isnan().all()
    assert_attends(fenced, case, target="sm80")


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_partials_can_be_token_major_whether_or_not_a_row_is_split(fenced, dtype):
    case = attention_case(make_rows([[5], [600]], 48, WHOLE), dtype, "plain", 3, 500, 48)
    case["token_major"] = True
    actual, expected = fenced("attend", case, target="sm80"), sparse_torch.attend(**case)
    assert actual[0].stride() == expected[0].stride() == (3 * 512, 512, 1)
    assert describe_mismatch(actual, expected) is None


def test_queries_may_come_in_groups_as_an_all_gather_leaves_them(fenced):
    case = attention_case(make_rows(RAGGED, 16, WHOLE), FP16, "plain", 6, 40, 16)
    by_rank = torch.cat((case["q_latent"], case["q_rope"]), 2).unflatten(1, (2, 3)).transpose(0, 1)
    latent, rope = by_rank.contiguous().transpose(0, 1).split(512, 3)
    grouped = case | {"q_latent": latent, "q_rope": rope}
    expected = sparse_torch.attend(**case)
    assert describe_mismatch(fenced("attend", grouped), expected) is None
    assert describe_mismatch(sparse_torch.attend(**grouped), expected) is None


def test_packed_scales_need_not_be_powers_of_two(fenced):
    case = attention_case(make_rows(RAGGED, 16, WHOLE), EXACT, "packed", 4, 40, 16)
    case["cache"][..., 512:528].view(FP32).mul_(1.25)
    assert_attends(fenced, case)


def test_attention_in_chunks_on_a_shard_that_holds_none_of_a_rows_tokens(fenced, monkeypatch):
    monkeypatch.setattr(sparse_triton, "CHUNK_BYTES", 500)
    case = attention_case(make_rows(RAGGED, 16, Shard(1, 3, 4)), FP16, "plain", 4, 60, 16)
    case["positions"][0] = torch.arange(60) * 12
    case["positions"][3, ::2] = -1
    case["positions"] = case["positions"].repeat(1, 2)[:, :60]
    out, lse = assert_attends(fenced, case)
    assert not out[0].any()
    assert lse[0].isneginf().all()
    assert lse[3:].isfinite().all()


@pytest.mark.parametrize("page_stride", [576 << 22, (1 << 31) + 1], ids=["slots32", "slots64"])
def test_offsets_beyond_32_bits(kernel_device, page_stride):
    """Only the two pages in use are ever touched."""
    case = attention_case(make_rows([[15]], 16, WHOLE), FP16, "plain", 4, 12, 16)
    storage = torch.empty(page_stride + 16 * 576, dtype=FP16, device=kernel_device)
    far = storage.as_strided((2, 16, 576), (page_stride, 576, 1)).copy_(case["cache"])
    actual = sparse_triton.attend(**moved(case, kernel_device) | {"cache": far})
    assert describe_mismatch(actual, sparse_torch.attend(**case)) is None


def test_no_rows(fenced):
    case = choice_case(RAGGED, 8)
    case |= {name: case[name][:0] for name in ("queries", "weights", "rows")}
    assert [part.shape for part in fenced("choose_tokens", case)] == [(0, 8)] * 2


@pytest.fixture
def count_reads(monkeypatch):
    """Starts a tally of the bytes that the interpreter loads from each row of a tensor."""
    load = InterpreterBuilder.create_masked_load

    def watch(rows):
        tally = numpy.zeros(len(rows), dtype=int)

        def counting(builder, pointers, mask, *others):
            row = (pointers.data[mask.data].astype(int) - rows.data_ptr()) // rows[0].nbytes
            size = pointers.get_element_ty().primitive_bitwidth // 8
            numpy.add.at(tally, row[(row >= 0) & (row < len(rows))], size)
            return load(builder, pointers, mask, *others)

        monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting)
        return tally

    return watch


@interpreted_only
@pytest.mark.parametrize("cache_format", ["plain", "fp8", "packed"])
def test_attention_loads_each_selected_token_once_and_nothing_else(count_reads, cache_format):
    rows = make_rows([[900], [200]], 16, Shard(1, 4, 2))
    case = attention_case(rows, FP16, cache_format, 16, 256, 16)
    slots, is_here = sparse_torch.find_slots(rows, case["positions"], 16)
    tokens = case["cache"].flatten(0, 1)
    tally = count_reads(tokens)
    sparse_triton.attend(**case, card=replace(KNOWN_CARDS["sm80"], multiprocessors=2))
    assert tally.nonzero()[0].tolist() == sorted(slots[is_here].tolist())
    assert tally.sum() == is_here.sum() * tokens[0].nbytes > 0


@interpreted_only
def test_prefill_rows_share_their_loads_of_index_keys(count_reads):
    case = choice_case([range(61, 69)], 100)
    tally = count_reads(case["cache"])
    sparse_triton.choose_tokens(**case, card=KNOWN_CARDS["sm80"])
    assert tally.sum() == (64 + 68) * 132


class PeakMemory(TorchDispatchMode):
    """The most bytes that new tensors have held at once."""

    live = peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if "empty" in operator.__name__:
            self.add(result.nbytes)
            weakref.finalize(result.untyped_storage(), self.add, -result.nbytes)
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.mark.parametrize(
    ("size", "context"),
    [(1, 100), (20, 1 << 20), (256, 163_840), (32_768, 32_768), (4096, 1 << 20)],
)
def test_scratch_is_bounded_whatever_the_context(monkeypatch, size, context):
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    card = KNOWN_CARDS["sm120"]
    with torch.device("meta"):
        numbers, chosen = torch.empty(size).int(), torch.empty(4, size, 2048)
        rows = Rows(numbers, numbers, torch.empty(1, context // 16 + 1).int(), context)
        queries, positions = torch.empty(size, 128, 576, dtype=FP16), chosen.int()
        index, cache = torch.empty(9, 16, 132).byte(), torch.empty(9, 16, 656).byte()
    calls = [
        lambda: sparse_triton.choose_tokens(
            queries[:, :64, :128], chosen[0], index, rows, 2048, card
        ),
        lambda: [sparse_triton.merge_choices(chosen, positions, 2048)],
        lambda: sparse_triton.attend(
            *queries.split(512, 2), cache, rows, positions[0], 1, card=card
        ),
    ]
    used = []
    for call in calls:
        with PeakMemory() as memory:
            results = call()
        used.append(memory.peak - sum(part.untyped_storage().nbytes() for part in results))
    promised = sparse_triton.scratch_bytes(size, context, 2048, 128, 512, card)
    assert promised / 4 < max(used) <= promised <= 256 << 20


def test_what_cannot_be_read_is_refused(fenced):
    case = choice_case(RAGGED, 8)
    with pytest.raises(UnsupportedError, match="keys of 96 values"):
        fenced("choose_tokens", case | {"queries": case["queries"][..., :96]})
    with pytest.raises(BadInputError, match="weights has stride"):
        fenced("choose_tokens", case | {"weights": case["weights"].T.contiguous().T})
    with pytest.raises(BadInputError, match="out has strides"):
        fenced("choose_tokens", case | {"out": [part.T for part in new_choice(8, 5, "cpu")]})


def check(device):
    return check_sparse_kernels(device, BF16, "packed", 4, 32, 128, 16, 16, Shard(1, 2), True)


def test_the_check_passes_right_kernels(kernel_device):
    assert check(kernel_device) is None


def later_ties(scores, positions, count):
    flipped = torch.where(positions < 0, -1, 10**6 - positions)
    merged = sparse_torch.merge_choices(scores, flipped, count)
    return torch.where(merged < 0, -1, 10**6 - merged)


def unsharded(function):
    return lambda rows, **rest: function(rows=replace(rows, shard=WHOLE), **rest)


def with_first_lengths(function):
    """As a graph would behave if the lengths had been read on the host when it was captured."""
    first = weakref.WeakKeyDictionary()

    def frozen(rows, **rest):
        keys = first.setdefault(rows.block_table.untyped_storage(), rows.keys.clone())
        return function(rows=replace(rows, keys=keys), **rest)

    return frozen


@pytest.mark.parametrize(
    ("function", "fault", "complaint"),
    [
        (
            "write_index_keys",
            lambda keys, **rest: sparse_torch.write_index_keys(keys * 2, **rest),
            "the choice of row",
        ),
        ("choose_tokens", unsharded(sparse_torch.choose_tokens), "the choice of row"),
        ("merge_choices", later_ties, "the choice of row"),
        ("attend", unsharded(sparse_torch.attend), "the output of row"),
        ("choose_tokens", with_first_lengths(sparse_torch.choose_tokens), "lengths changed"),
        ("attend", with_first_lengths(sparse_torch.attend), "lengths changed"),
        ("attend", lambda **_: 1 / 0, "did not run: ZeroDivisionError"),
    ],
)
def test_the_check_finds_a_planted_fault(kernel_device, monkeypatch, function, fault, complaint):
    for name in ("write_index_keys", "choose_tokens", "merge_choices", "attend"):
        monkeypatch.setattr(sparse_triton, name, getattr(sparse_torch, name))
    assert check(kernel_device) is None
    monkeypatch.setattr(sparse_triton, function, fault)
    assert complaint in check(kernel_device)
