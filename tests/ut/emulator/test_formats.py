"""NZ as a tag on the storage."""

import os

import pytest
import torch
from torch.nn import functional

from tests.ut.emulator import calls
from tests.ut.emulator.calls import assert_near, call, int8, nz, rand

ND, NZ = 2, 29


def format_of(tensor):
    return torch.ops.npu.get_npu_format(tensor)


def test_the_tag_follows_the_storage_and_goes_with_it():
    values = int8(3, 32, 64)
    weight = nz(values)
    layer = torch.nn.Parameter(int8(1).npu(), requires_grad=False)
    layer.data = torch.nn.Parameter(weight.data, requires_grad=False).data
    assert format_of(layer) == NZ
    assert layer.cpu().equal(values)
    back = torch.ops.npu.npu_format_cast(layer, ND)
    assert format_of(back) == ND
    assert back[1:].cpu().equal(values[1:])
    address = weight.data_ptr()
    del weight, layer
    reused = [torch.zeros_like(back) for _ in range(3)]
    (reused,) = (tensor for tensor in reused if tensor.data_ptr() == address)
    assert format_of(reused) == ND
    assert not reused[1:].any()


@pytest.mark.parametrize("inference", [False, True])
def test_matmuls_take_a_weight_in_nz_or_its_transpose(inference):
    x, weight, bias = rand(2, 3, 40), rand(24, 40), rand(24)
    with torch.inference_mode(inference):
        tiled = nz(weight)
        for rows in (x, x[0]):
            assert_near(functional.linear(rows.npu(), tiled), rows @ weight.T)
            assert_near(functional.linear(rows.npu(), tiled, bias.npu()), rows @ weight.T + bias)
            assert_near(rows.npu() @ nz(weight.T.contiguous()), rows @ weight.T)
    plain = calls.quant_matmul()
    for x2 in (nz(plain["x2"]), nz(plain["x2"].T.contiguous()).T):
        assert call("npu_quant_matmul", **plain | {"x2": x2}).equal(
            call("npu_quant_matmul", **plain)
        )
    plain = calls.grouped_int8()
    (expected,) = call("npu_grouped_matmul", **plain)
    for stack in (nz(plain["weight"][0]), nz(plain["weight"][0].mT.contiguous()).mT):
        (found,) = call("npu_grouped_matmul", **plain | {"weight": [stack]})
        assert found[:5].equal(expected[:5])


def test_views_and_misplaced_formats_are_refused():
    x = rand(32, 32).npu()
    with pytest.raises(RuntimeError, match="allow_internal_format"):
        torch.ops.npu.npu_format_cast(x, NZ)
    blank = torch.ops.npu.empty_with_format((32, 32), dtype=x.dtype, device="npu", acl_format=NZ)
    for weight in (nz(x), blank, blank.clone()):
        for use in (
            lambda weight: x @ weight[:, :16],
            lambda weight: x[:, :16] @ weight.view(16, 64),
            lambda weight: weight[16:].clone(),
            lambda weight: weight.T + 1,
        ):
            with pytest.raises(RuntimeError, match="view of the NZ"):
                use(weight)
        with pytest.raises(RuntimeError, match="must be in ND"):
            torch.ops.npu.npu_swiglu(weight)
    for view in (x.T, x[:16], x.view(16, 64)):
        with pytest.raises(RuntimeError, match="no view"):
            nz(view)


def test_expandable_segments_hold_nz_weights_and_graphs():
    os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True"
    x, values, graph = rand(4, 1024).npu(), rand(1024, 1024), torch.npu.NPUGraph()
    weight = nz(values)
    assert all(segment["is_expandable"] for segment in torch.npu.memory_snapshot())
    assert torch.npu.max_memory_allocated() >= 2 * values.nbytes > torch.npu.memory_allocated()
    with torch.npu.graph(graph):
        y = functional.linear(x, weight)
    torch.npu.empty_cache()
    x.neg_()
    graph.replay()
    assert_near(y, x.cpu().float() @ values.float().T)
