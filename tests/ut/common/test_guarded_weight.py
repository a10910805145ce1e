import pytest
import torch

from hwplugin.common.parallel.guarded_weight import guard
from tests.e2e.dcp_probe import MatmulWatch


def operand_seen(operand, guarded):
    layer = torch.nn.Module()
    layer.W_UV = torch.nn.Parameter(torch.randn(4, 32, 8), requires_grad=False)
    expected = torch.einsum("htd,hdv->htv", operand, layer.W_UV)
    if guarded:
        guard(layer.W_UV)
    out = torch.empty(operand.shape[1], 4, 8).transpose(0, 1)
    with MatmulWatch([layer]) as watch:
        watch.merged = operand
        torch.bmm(operand, layer.W_UV, out=out)
    torch.testing.assert_close(out, expected)
    [seen] = watch.seen
    return seen["apart"], seen["uncopied"]


@pytest.mark.parametrize(
    ("operand", "guarded", "apart", "uncopied"),
    [
        (torch.randn(6, 4, 32).transpose(0, 1), False, False, True),
        (torch.randn(6, 4, 32).transpose(0, 1), True, True, False),
        (torch.randn(4, 6, 32), True, True, True),
        (torch.randn(4, 9, 32)[:, :6], True, True, True),
        (torch.randn(1, 4, 32).transpose(0, 1), True, True, True),
    ],
    ids=["unguarded", "token-major", "head-major", "capacity-strided", "one token"],
)
def test_only_an_operand_whose_heads_interleave_is_copied(operand, guarded, apart, uncopied):
    assert operand_seen(operand, guarded) == (apart, uncopied)


def test_a_guarded_weight_stays_the_same_parameter_and_infects_nothing():
    layer = torch.nn.Linear(3, 3)
    weight, address = layer.weight, layer.weight.data_ptr()
    guard(weight)
    assert dict(layer.named_parameters())["weight"] is weight
    assert weight.data_ptr() == address
    assert type(weight * 2) is type(layer(torch.ones(3))) is torch.Tensor
