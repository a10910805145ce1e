"""The reference, and the check that compares the kernel with it before first use."""

import subprocess
import sys

import pytest
import torch

from hwplugin.kernels.mla import check as mla_check
from hwplugin.kernels.mla.cases import make_case
from hwplugin.kernels.mla.check import check_mla_decode
from hwplugin.kernels.mla.decode import mla_decode
from hwplugin.kernels.mla.reference import mla_decode_reference
from tests.environment import REPOSITORY

BF16 = torch.bfloat16


def check(device, cache_dtype=BF16):
    return check_mla_decode(device, BF16, cache_dtype, 4, [2], 16, 512, 64)


def test_the_reference_agrees_with_torchs_attention():
    case = make_case((50,), dtype=torch.float32, cache_dtype=torch.float32, heads=3, query_len=4)
    keys = case.cache[case.block_table[0].long()].flatten(0, 1)[:50]
    queries = torch.cat([case.q_latent, case.q_rope], dim=-1).transpose(0, 1)
    visible = torch.ones(4, 50, dtype=torch.bool).tril(diagonal=46)
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries, keys[None], keys[None, :, :512], attn_mask=visible, scale=case.scale
    )
    out, lse = mla_decode_reference(**case.arguments())
    torch.testing.assert_close(out, expected.transpose(0, 1))
    torch.testing.assert_close(
        lse.T, ((queries @ keys.T * case.scale).exp() * visible).sum(-1).log()
    )


def test_the_reference_does_not_import_triton():
    probe = "import sys; sys.modules['triton'] = None; import hwplugin.kernels.mla.reference"
    subprocess.run([sys.executable, "-c", probe], cwd=REPOSITORY, check=True)


@pytest.mark.parametrize("cache_dtype", [BF16, torch.uint8], ids=str)
def test_the_check_passes_and_leaves_torch_alone(kernel_device, cache_dtype):
    random_state = torch.get_rng_state()
    torch.set_default_dtype(BF16)
    try:
        with torch.device("meta"):
            verdict = check(kernel_device, cache_dtype)
    finally:
        torch.set_default_dtype(torch.float32)
    assert verdict is None
    assert torch.equal(torch.get_rng_state(), random_state)


def with_arguments(**spoil):
    return lambda **given: mla_decode(**given | {k: f(given.get(k)) for k, f in spoil.items()})


def with_result(spoil):
    return lambda **given: spoil(*mla_decode(**given))


def failing_launch(**given):
    raise RuntimeError("out of resource:\n  shared memory")


@pytest.mark.parametrize(
    ("faulty", "complaint"),
    [
        (with_arguments(causal=lambda _: False), "the output of row 0, head 0"),
        (with_arguments(seq_lens=lambda n: n + (n == 33)), "is nan"),
        (with_arguments(seq_lens=lambda n: n - (n > 1000).int()), "the LSE of row 5"),
        (with_arguments(scale=lambda scale: scale * 1.01), "where the reference has"),
        (with_result(lambda out, lse: (out * 1.03, lse)), "the output of row 1"),
        (with_result(lambda out, lse: (out, lse.clamp(min=-1e30))), "the reference has -inf"),
        (with_arguments(row_lens=lambda _: None), "after the lengths changed"),
        (failing_launch, "did not run: RuntimeError: out of resource: shared memory."),
    ],
    ids=["mask", "overread", "lost-key", "scale", "output", "empty-lse", "row-lens", "launch"],
)
def test_the_check_reports_a_planted_fault(kernel_device, monkeypatch, faulty, complaint):
    monkeypatch.setattr(mla_check, "mla_decode", faulty)
    assert complaint in check(kernel_device)


def test_the_check_finds_lengths_that_were_frozen_at_capture(kernel_device, monkeypatch):
    first = {}
    frozen = with_arguments(seq_lens=lambda lengths: first.setdefault("lengths", lengths.clone()))
    monkeypatch.setattr(mla_check, "mla_decode", frozen)
    verdict = check_mla_decode(kernel_device, BF16, BF16, 4, [1], 16, 512, 64)
    assert "after the lengths changed" in verdict
