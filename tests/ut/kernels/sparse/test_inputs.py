"""The fused norms, ropes and cache writes: on a GPU if there is one, else interpreted."""

from dataclasses import is_dataclass, replace
from unittest import mock

import pytest
import torch

from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.kernels import head_major
from hwplugin.kernels.sparse import inputs_torch as sparse_inputs_torch
from hwplugin.kernels.sparse import inputs_triton as sparse_inputs_triton
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.inputs import Norm, Queries, Rotary
from hwplugin.kernels.sparse.inputs_check import (
    LayerShape,
    compare_inputs,
    describe_wrong_inputs,
    input_case,
)
from tests.ut.kernels.guards import Fence
from tests.ut.kernels.sparse.test_torch_ops import with_strided_pages

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DEEPSEEK = LayerShape()
GLM = LayerShape(q_lora=2048, heads=8, plain_dim=192, index_heads=32, index_is_neox=False)
ODD = LayerShape(q_lora=40, heads=3, plain_dim=24, index_heads=5, index_dim=64)


def fenced(value, fence):
    if is_dataclass(value):
        return replace(value, **{name: fenced(x, fence) for name, x in vars(value).items()})
    return fence.copy(value)


def with_gaps(rows):
    """As a part of a wider projection."""
    return torch.cat((rows, rows), -1)[..., : rows.shape[-1]]


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize(
    ("shape", "dtype", "cache_format", "quantised_index"),
    [
        (DEEPSEEK, BF16, "plain", True),
        (DEEPSEEK, FP16, "packed", True),
        (GLM, BF16, "fp8", False),
        (GLM, BF16, "packed", True),
        (ODD, FP16, "plain", False),
        (ODD, FP32, "plain", False),
    ],
)
def test_each_result_is_rounded_once(
    kernel_device, shape, dtype, cache_format, quantised_index, side
):
    case = input_case(shape, dtype, cache_format, 48, quantised_index)
    latents, index_keys = (
        replace(keys, values=with_gaps(keys.values), cache=with_strided_pages(keys.cache))
        for keys in (case.latents, case.index_keys)
    )
    strided = replace(case, q_lora=with_gaps(case.q_lora), latents=latents, index_keys=index_keys)
    fence = Fence(kernel_device, side)
    ran = fenced(strided, fence)
    with mock.patch.object(torch, "empty", fence.empty):
        q_lora, plain = ran.run(sparse_inputs_triton)
    fence.assert_intact()
    assert head_major.are_disjoint(plain.transpose(0, 1))
    assert describe_wrong_inputs(case, ran.on("cpu"), q_lora.cpu(), plain.cpu()) is None
    assert compare_inputs(sparse_inputs_torch, case, "cpu") is None


@pytest.mark.parametrize("is_neox", [False, True])
def test_the_reference_rotates_as_complex_numbers_do(is_neox):
    angles, values = torch.randn(9, 4), torch.randn(2, 3, 8)
    positions = torch.tensor([7, 2])
    real, imaginary = (slice(4), slice(4, 8)) if is_neox else (slice(0, 8, 2), slice(1, 8, 2))
    rotary = Rotary(torch.cat((angles.cos(), angles.sin()), 1), is_neox)
    actual = sparse_inputs_torch.rotate(values, positions, rotary)
    turns = torch.polar(torch.ones(2, 1, 4), angles[positions, None])
    expected = torch.complex(values[..., real], values[..., imaginary]) * turns
    torch.testing.assert_close(torch.complex(actual[..., real], actual[..., imaginary]), expected)


def test_packed_tokens_have_the_scales_of_vllms_writer(kernel_device):
    case = input_case(ODD, BF16, "packed", 16, True)
    case.latents.norm.weight[:128] = 0  # a group that gets the smallest scale
    ours, reference = case.on(kernel_device), case.on("cpu")
    ours.run(sparse_inputs_triton)
    reference.run(sparse_inputs_torch)
    scales = [x.latents.cache.cpu().flatten(0, 1)[1:, 512:528] for x in (ours, reference)]
    assert torch.equal(*scales)


def test_latents_beyond_e4m3_are_clamped(kernel_device):
    case = input_case(ODD, BF16, "fp8", 16, True).on(kernel_device)
    case.latents.cache_scale.fill_(1e-4)
    case.run(sparse_inputs_triton)
    stored = case.latents.cache.flatten(0, 1)[case.latents.slots[0]].cpu()
    assert stored.view(sparse_torch.E4M3).float().abs().max() == 448


def test_bfloat16_is_rounded_to_even_and_keeps_nan(kernel_device):
    """With a table of float32 factors, the rotation of ones gives any float32."""
    exact = torch.tensor(
        [1 + 2.0**-8, 1 + 3 * 2.0**-8, -1 - 2.0**-8 - 2.0**-20, 3.4e38, 0, 0, 0, 0]
    )
    exact.view(torch.int32)[-1] = 0x7FFFFFFF
    table = torch.cat((exact, torch.zeros(8)))[None].to(kernel_device)
    ones = torch.ones(1, 1, 32, dtype=BF16, device=kernel_device)
    rotated = torch.zeros_like(ones[..., :16])
    position = torch.zeros(1, dtype=torch.int64, device=kernel_device)
    sparse_inputs_triton.rotate_queries(position, Queries(ones, Rotary(table, True)), rotated, None)
    torch.testing.assert_close(
        rotated[0, 0, :8].cpu(), exact.bfloat16(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("kernels", [sparse_inputs_torch, sparse_inputs_triton])
def test_a_layer_without_caches_or_an_indexer(kernel_device, kernels):
    case = input_case(ODD, FP16, "plain", 16, True).on(kernel_device)
    whole = case.on(kernel_device)
    expected = whole.run(kernels)
    normed = kernels.prepare_keys(case.positions, case.q_lora, case.q_norm, None, None)
    kernels.prepare_keys(case.positions, case.q_lora, case.q_norm, case.latents, None)
    plain = kernels.rotate_queries(case.positions, case.queries, case.absorbed[..., 512:], None)
    assert torch.equal(normed, expected[0])
    assert torch.equal(plain, expected[1])
    assert torch.equal(case.absorbed, whole.absorbed)
    assert torch.equal(case.latents.cache.view(torch.uint8), whole.latents.cache.view(torch.uint8))


def flipped(rotary):
    return replace(rotary, is_neox=not rotary.is_neox)


def stray_write(keys):
    keys.cache.view(torch.uint8).flatten(0, 1)[keys.slots[0] + 1] = 0
    return keys


@pytest.mark.parametrize(
    ("name", "spoil", "complaint"),
    [
        ("q_norm", lambda x: replace(x, epsilon=0), "normalised queries"),
        ("latents", lambda x: replace(x, rotary=flipped(x.rotary)), "cached latents are"),
        ("latents", lambda x: replace(x, cache_scale=x.cache_scale * 1.02), "cached latents are"),
        ("latents", stray_write, "cached latents were also written"),
        ("index_keys", lambda x: replace(x, slots=x.slots[:-1]), "index keys are"),
        ("index_keys", lambda x: replace(x, norm=replace(x.norm, bias=None)), "index keys are"),
        ("queries", lambda x: replace(x, rotary=flipped(x.rotary)), "rotated queries"),
        ("queries", lambda x: replace(x, values=x.values.roll(1, 1)), "plain parts"),
        ("index_queries", lambda x: None, "rotated index queries"),
    ],
)
def test_the_comparison_finds_a_planted_fault(name, spoil, complaint):
    case = input_case(ODD, BF16, "fp8", 16, True)
    ran = case.on("cpu")
    results = replace(ran, **{name: spoil(getattr(ran, name))}).run(sparse_inputs_torch)
    assert complaint in describe_wrong_inputs(case, ran, *results)


def test_what_the_kernels_cannot_take_is_refused(kernel_device):
    case = input_case(ODD, FP16, "plain", 16, True).on(kernel_device)
    narrow = replace(case.latents, norm=Norm(case.latents.norm.weight[:96], 1e-6))
    with pytest.raises(UnsupportedError, match="96 values"):
        replace(case, latents=narrow).run(sparse_inputs_triton)
    with pytest.raises(BadInputError, match="q_lora has stride"):
        replace(case, q_lora=case.q_lora.T.contiguous().T).run(sparse_inputs_triton)
