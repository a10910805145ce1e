"""The MLA decode kernel against its reference: on a GPU if there is one, else interpreted."""

import mmap
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.kernels.mla.cases import describe_mismatch, make_case
from hwplugin.kernels.mla.decode import HEAD_SHAPES, mla_decode, supports_shape, workspace_bytes
from hwplugin.kernels.mla.reference import mla_decode_reference
from hwplugin.kernels.mla.tiling import KNOWN_CARDS, card_of
from tests.environment import HAS_NVIDIA_GPU, REPOSITORY, child_environment
from tests.ut.kernels.guards import assert_matches_reference, decode_fenced

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
RAGGED = (1, 0, 333, 64, 17, 0)


def small_case(seq_lens=RAGGED, **changes):
    return make_case(seq_lens, **({"dtype": FP16, "cache_dtype": FP16, "heads": 5} | changes))


@pytest.fixture
def card_with(kernel_device):
    """A card with this many multiprocessors. The interpreter can stand in for any target."""

    def build(multiprocessors, target="sm80"):
        real = card_of(torch.device(kernel_device))
        base = KNOWN_CARDS[target] if kernel_device == "cpu" else real
        return replace(base, multiprocessors=multiprocessors)

    return build


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [(BF16, BF16), (FP16, FP16), (FP32, FP32), (BF16, torch.uint8), (FP16, FP8), (FP32, FP8)],
    ids=str,
)
@pytest.mark.parametrize("side", ["start", "end"])
def test_dtypes(kernel_device, dtype, cache_dtype, side):
    if dtype == FP32 and kernel_device != "cpu":
        pytest.skip("float32 is for the interpreter only")
    case = small_case(dtype=dtype, cache_dtype=cache_dtype, query_len=2)
    assert_matches_reference(case, kernel_device, side=side)


@pytest.mark.parametrize(("heads", "query_len"), [(1, 1), (16, 1), (7, 4), (16, 3), (128, 1)])
@pytest.mark.parametrize(("target", "cache_dtype"), [("sm80", FP8), ("sm80", BF16), ("sm89", FP8)])
def test_gpu_tilings(kernel_device, card_with, target, cache_dtype, heads, query_len):
    case = small_case(
        (0, 117, 3), dtype=BF16, cache_dtype=cache_dtype, heads=heads, query_len=query_len
    )
    assert_matches_reference(case, kernel_device, card=card_with(4, target))


@pytest.mark.parametrize(("latent_dim", "rope_dim"), HEAD_SHAPES)
@pytest.mark.parametrize("cache_dtype", [FP16, FP8], ids=str)
def test_head_shapes(kernel_device, card_with, latent_dim, rope_dim, cache_dtype):
    case = small_case((150, 9), latent_dim=latent_dim, rope_dim=rope_dim, cache_dtype=cache_dtype)
    assert_matches_reference(case, kernel_device, card=card_with(3))


@pytest.mark.parametrize("page_size", [32, 48, 64, 256])
def test_page_sizes(kernel_device, page_size):
    assert_matches_reference(small_case(page_size=page_size), kernel_device)


def test_a_full_block_table_is_not_read_past_its_end(kernel_device):
    case = small_case((5, 80))
    assert_matches_reference(
        replace(case, block_table=case.block_table[:, :5].clone()), kernel_device
    )


@pytest.mark.parametrize("workers", [1, 2, 5, 8, 9, 10, 40])
def test_any_number_of_pieces(kernel_device, card_with, workers):
    """The merge changes its way past 8 pieces, and loops past 4 and past 32."""
    case = small_case((64 * workers + 5,), heads=2, query_len=2)
    assert_matches_reference(case, kernel_device, card=card_with(workers))


def test_a_worker_ends_one_cut_request_and_begins_another(kernel_device, card_with):
    assert_matches_reference(small_case((400, 7, 400, 0, 400)), kernel_device, card=card_with(4))


def test_more_requests_than_one_scan_holds(kernel_device):
    lengths = [0] * 258
    lengths[3], lengths[255], lengths[257] = 20, 1, 150
    assert_matches_reference(small_case(lengths, heads=1), kernel_device)


def test_non_causal(kernel_device):
    assert_matches_reference(small_case(query_len=3), kernel_device, causal=False)


def test_row_lens_override_the_causal_mask(kernel_device, card_with):
    # Rows that see nothing, nothing of the later pieces, and everything.
    row_lens = torch.tensor([0, 31, 300, 0, 0, 0, 2, 2, 1], dtype=torch.int32)
    case = small_case((300, 0, 2), query_len=3)
    out, lse = assert_matches_reference(case, kernel_device, card=card_with(4), row_lens=row_lens)
    blind = row_lens == 0
    assert (out[blind] == 0).all()
    assert (lse[blind] == -torch.inf).all()


@pytest.mark.parametrize("cache_dtype", [BF16, FP8], ids=str)
def test_padding_with_nan_queries_gives_zeros(kernel_device, cache_dtype):
    case = small_case((40, 0), dtype=BF16, cache_dtype=cache_dtype)
    case.q_latent[1] = torch.nan
    out, _ = assert_matches_reference(case, kernel_device)
    assert (out[1] == 0).all()


def test_no_rows(kernel_device):
    case = small_case((3,))
    names = ("q_latent", "q_rope", "block_table", "seq_lens")
    assert_matches_reference(
        replace(case, **{n: getattr(case, n)[:0] for n in names}), kernel_device
    )


@pytest.mark.parametrize("cache_dtype", [FP16, torch.uint8], ids=str)
def test_strided_inputs(kernel_device, cache_dtype):
    case = small_case(query_len=2, cache_dtype=cache_dtype)
    joined = torch.cat([case.q_latent, case.q_rope], dim=-1)
    layers = case.cache.new_zeros(len(case.cache), 3, 16, 640)
    layers[:, 1, :, :576] = case.cache
    table = case.block_table.repeat(1, 2)[:, : case.block_table.shape[1]]
    strided = replace(
        case,
        q_latent=joined[..., :512],
        q_rope=joined[..., 512:],
        cache=layers[:, 1, :, :576],
        block_table=table,
    )
    assert_matches_reference(strided, kernel_device)


def test_every_fp8_code_is_read_exactly(kernel_device):
    case = small_case((1,), cache_dtype=torch.uint8, heads=1)
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    # Every code, at both an even and an odd place in its word.
    row = torch.cat([codes, codes[:1], codes, codes[:3]])
    case.cache[case.block_table[0, 0], 0, :512] = row
    out, _ = decode_fenced(replace(case, cache_scale=torch.ones(1)), kernel_device)
    assert torch.equal(out[0, 0].cpu(), row.view(FP8).to(FP16))


@pytest.mark.parametrize("size", [2.0**30, 2.0**-30])
def test_fp8_takes_queries_outside_the_range_of_float16(kernel_device, size):
    case = small_case((70,), dtype=BF16, cache_dtype=FP8)
    case = replace(
        case, q_latent=case.q_latent * size, q_rope=case.q_rope * size, scale=case.scale / size
    )
    assert_matches_reference(case, kernel_device)


def test_scores_that_would_overflow_exp(kernel_device, card_with):
    case = small_case((300,), dtype=BF16, cache_dtype=BF16)
    assert_matches_reference(replace(case, scale=case.scale * 40), kernel_device, card=card_with(4))


def test_offsets_past_2_to_the_31(kernel_device):
    case = small_case((40, 100))
    first_page = 2**31 // (16 * 576) + 1
    shape = (first_page + len(case.cache), 16, 576)
    size = torch.Size(shape).numel() * FP16.itemsize
    if kernel_device == "cpu":
        # Untouched pages of a mapping take no memory.
        cache = torch.frombuffer(mmap.mmap(-1, size), dtype=FP16).view(shape)
    elif torch.cuda.mem_get_info()[0] < size:
        pytest.skip("needs 4 GiB of free GPU memory")
    else:
        cache = torch.zeros(shape, dtype=FP16, device=kernel_device)
    cache[first_page:] = case.cache
    far = replace(case, cache=cache, block_table=case.block_table + first_page)
    actual = mla_decode(**far.arguments(kernel_device))
    assert describe_mismatch(actual, mla_decode_reference(**case.arguments())) is None


def test_a_workspace_can_be_reused_with_other_lengths(kernel_device):
    size = workspace_bytes(len(RAGGED), 5, 512, kernel_device)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=kernel_device)
    for lengths in (RAGGED, (2,), (0, 0, 0), (500, 3)):
        case = small_case(lengths)
        actual = mla_decode(**case.arguments(kernel_device), workspace=workspace)
        assert describe_mismatch(actual, mla_decode_reference(**case.arguments())) is None


@pytest.mark.skipif(not HAS_NVIDIA_GPU, reason="CUDA graphs need a GPU")
def test_a_graph_replays_with_new_lengths():
    captured = small_case((3000,) * 4, heads=16, query_len=2).arguments("cuda")
    mla_decode(**captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = mla_decode(**captured)
    for lengths in ((3000, 0, 5, 1), (0, 0, 0, 0), (64, 2999, 1000, 33)):
        captured["seq_lens"].copy_(torch.tensor(lengths))
        graph.replay()
        assert describe_mismatch(result, mla_decode_reference(**captured)) is None


OVERREAD_PROBE = """
import torch
from hwplugin.kernels.mla.cases import make_case
from tests.ut.kernels.guards import decode_fenced

case = make_case([16], dtype=torch.float16, cache_dtype=torch.float16, heads=1)
decode_fenced(case, "cpu")
print("in bounds", flush=True)
case.block_table[0, 0] = len(case.cache)
decode_fenced(case, "cpu")
"""


def test_the_guard_pages_catch_an_overread():
    process = subprocess.run(
        [
            sys.executable,
            "-c",
            "import resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0))\n" + OVERREAD_PROBE,
        ],
        cwd=REPOSITORY,
        env=child_environment(TRITON_INTERPRET="1"),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (process.stdout, process.returncode) == ("in bounds\n", -signal.SIGSEGV), process.stderr


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q_rope", lambda x: x[:, 1:], "do not fit together"),
        ("cache", lambda x: x[..., :512], "do not fit together"),
        ("cache", lambda x: x.to(BF16), "the cache is torch.bfloat16"),
        ("cache", lambda x: x.to(FP8), "without its scale"),
        ("seq_lens", lambda x: x.long(), "seq_lens is torch.int64"),
        ("seq_lens", lambda x: x.repeat(2)[::2], "seq_lens has stride 2"),
        ("seq_lens", lambda x: x.to("meta"), "different devices"),
        ("block_table", lambda x: x[1:], "first size is 6"),
        ("row_lens", lambda _: torch.zeros(2, dtype=torch.int32), "first size is 6"),
        ("workspace", lambda _: torch.zeros(16, dtype=torch.uint8), "workspace_bytes"),
    ],
)
def test_bad_input_is_named(kernel_device, name, spoil, message):
    arguments = small_case().arguments(kernel_device)
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(BadInputError, match=message):
        mla_decode(**arguments)


def test_uneven_query_lengths_are_refused(kernel_device):
    case = small_case((4, 4), query_len=2)
    uneven = replace(case, q_latent=case.q_latent[:3], q_rope=case.q_rope[:3])
    with pytest.raises(BadInputError, match="3 query rows do not divide among 2"):
        mla_decode(**uneven.arguments(kernel_device))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"latent_dim": 128}, "no form for latent 128"), ({"page_size": 24}, "pages of 24")],
)
def test_unsupported_layouts_are_refused(kernel_device, changes, message):
    assert not supports_shape(128, 64)
    with pytest.raises(UnsupportedError, match=message):
        mla_decode(**small_case(**changes).arguments(kernel_device))
