"""The torch stand-ins for vLLM's MLA and MoE operators."""

import ast
import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.v1.attention.ops import dcp as vllm_dcp
from vllm.v1.attention.ops import triton_merge_attn_states as vllm_merge

from hwplugin.backends.host.moe import HostMoEMethod
from hwplugin.errors import UnsupportedError
from hwplugin.portable import eplb, moe
from hwplugin.portable.attn import dcp_ops, mla_ops


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_what_is_written_to_the_mla_cache_is_gathered_back(cache_dtype):
    fp8 = cache_dtype == "fp8"
    cache = torch.zeros(6, 4, 6, dtype=torch.uint8 if fp8 else torch.float32)
    table = torch.tensor([[5, 1, 3], [2, 4, 0]], dtype=torch.int32)
    rows, scale = torch.randn(15, 6), torch.tensor(0.05)
    rows[9, 0] = 1e6
    slots = torch.tensor([20, 21, 22, 23, 4, 5, 6, 7, 12, 13, 8, 9, 10, 11, 16])
    mla_ops.concat_and_cache_mla(rows[:, :4], rows[:, 4:], cache, slots, cache_dtype, scale)

    gathered = torch.empty(20, 6)
    bounds, requests = torch.tensor([0, 6, 11]), torch.tensor([0] * 6 + [1] * 5)
    source = cache.view(torch.float8_e4m3fn) if fp8 else cache
    mla_ops.gather_and_maybe_dequant_cache(
        source, gathered, table, bounds, requests, 11, cache_dtype, scale, torch.tensor([4, 0])
    )
    expected = rows[4:].clamp(max=448 * 0.05) if fp8 else rows[4:]
    assert_close(gathered[:11], expected, rtol=2**-4 * fp8, atol=1e-4 * fp8)


def test_merging_equals_vllms_kernel(monkeypatch, kernel_device):
    parts = torch.randn(4, 5, 3, 8, device=kernel_device)
    lses = torch.randn(4, 3, 5, device=kernel_device)
    lses[0, 0, 0], lses[1, 1, 1], lses[0, 2, 2] = -torch.inf, -torch.inf, torch.inf

    def merge(into):
        vllm_merge.merge_attn_states(parts[into], parts[0], lses[0], parts[1], lses[1], lses[into])

    merge(into=2)
    [form] = mla_ops.KERNEL_OVERRIDES.values()
    monkeypatch.setattr(vllm_merge, "merge_attn_states_kernel", form)
    parts[0, 0, 0] = torch.nan  # an empty part may hold anything
    merge(into=3)
    assert_close((parts[3], lses[3]), (parts[2], lses[2]))


def test_a_shard_is_gathered_from_each_requests_own_start():
    cache = torch.arange(6 * 4.0).view(6, 4, 1)
    table = torch.tensor([[5, 1, 3], [2, 4, 0], [0, 0, 0]], dtype=torch.int32)
    gathered = torch.full((7, 1), torch.nan)
    bounds, starts = torch.tensor([0, 5, 7, 7]), torch.tensor([4, 3, 0])
    mla_ops.cp_gather_cache(cache, gathered, table, bounds, 3, starts)
    assert gathered.flatten().tolist() == [4, 5, 6, 7, 12, 11, 16]


@pytest.mark.parametrize("natural_log", [True, False])
def test_weighing_a_partial_output_equals_vllms_kernel(monkeypatch, kernel_device, natural_log):
    partial = torch.randn(5, 3, 8, device=kernel_device)
    lses = torch.randn(2, 5, 3, device=kernel_device)
    lses[1, 0], lses[:, 1], lses[0, 2] = -torch.inf, -torch.inf, torch.nan

    def weigh():
        return vllm_dcp.correct_attn_out(partial.clone(), lses, 1, None, natural_log)

    kernel = vllm_dcp.CorrectAttnCPOutKernel.kernel
    if not hasattr(kernel, "constexprs"):  # vLLM counts these, and the interpreter keeps none
        monkeypatch.setattr(kernel, "constexprs", (), raising=False)
    expected = weigh()
    [form] = dcp_ops.KERNEL_OVERRIDES.values()
    monkeypatch.setattr(vllm_dcp.CorrectAttnCPOutKernel, "kernel", form)
    assert_close(weigh(), expected)


def vllms_eplb_routing():
    """vLLM defines it only on a GPU platform, so that branch of its module is run by itself."""
    module = ast.parse(inspect.getsource(base_router))
    [branch] = [node for node in module.body if isinstance(node, ast.If)]
    names = dict(vars(base_router))
    exec(compile(ast.Module(branch.body, []), base_router.__file__, "exec"), names)
    return names["eplb_map_to_physical_and_record"]


@pytest.mark.parametrize(("records", "unpadded"), [(True, None), (True, 20), (False, None)])
def test_eplb_routing_equals_vllms_kernel(kernel_device, records, unpadded):
    def route(function):
        with torch.device(kernel_device):
            replicas = torch.tensor([[3, 5, 6], [0, -1, -1], [1, 4, -1], [2, -1, -1]])
            loads = torch.ones(7, dtype=torch.int32)
            limit = None if unpadded is None else torch.tensor(unpadded, dtype=torch.int32)
            tables = (replicas, (replicas >= 0).sum(1), torch.tensor(records), limit)
            return function(choices.to(kernel_device), loads, *tables), loads

    choices = torch.randint(-1, 4, (33, 2), dtype=torch.int32)
    physical, loads = route(eplb.map_to_physical_and_record)
    assert_close((physical, loads), route(vllms_eplb_routing()))
    assert physical.unique().tolist() == list(range(-1, 7))


def test_a_routing_bias_steers_the_choice_but_not_the_weights():
    logits = torch.tensor([[2.0, 1.0, 0.0, -1.0]] * 2)
    bias, padding = torch.tensor([0.0, 0, 0, 5]), torch.tensor([False, True])
    weights, ids = torch.empty(2, 2), torch.empty(2, 2, dtype=torch.int32)

    moe.topk_softmax(weights, ids, ids.clone(), logits, False, bias, padding)
    assert ids.tolist() == [[3, 0], [-1, -1]]
    assert_close(weights[0], logits[0].softmax(0)[[3, 0]])

    moe.topk_sigmoid(weights, ids, ids.clone(), logits, True, bias, 2.5)
    scores = logits[0].sigmoid()[[3, 0]]
    assert_close(weights[1], 2.5 * scores / scores.sum())


def experts_method(activation, limit=None):
    """Only the arithmetic is under test. The engine tests build it through vLLM."""
    method = object.__new__(HostMoEMethod)
    method.moe = SimpleNamespace(activation=MoEActivation(activation), swiglu_limit=limit)
    return method


@pytest.mark.parametrize(
    ("activation", "limit", "formula"),
    [
        ("silu", None, lambda x: functional.silu(x[:4]) * x[4:]),
        ("silu", 0.5, lambda x: functional.silu(x[:4].clamp(max=0.5)) * x[4:].clamp(-0.5, 0.5)),
        ("gelu_tanh", None, lambda x: functional.gelu(x[:4], approximate="tanh") * x[4:]),
        ("relu2_no_mul", None, lambda x: x.relu() ** 2),
    ],
)
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_experts_with_some_on_other_ranks(activation, limit, formula, weight_on_input):
    width = 4 if activation.endswith("no_mul") else 8
    layer = SimpleNamespace(
        w13_weight=torch.randn(3, width, 6),
        w13_bias=torch.randn(3, width),
        w2_weight=torch.randn(3, 6, 4),
        w2_bias=torch.randn(3, 6),
        expert_map=torch.tensor([-1, 2, -1, 0, 1], dtype=torch.int32),
        apply_router_weight_on_input=weight_on_input,
    )
    x, weights = torch.randn(5, 6), torch.rand(5, 2)
    ids = torch.tensor([[1, 3], [0, 2], [-1, -1], [3, 0], [3, 1]], dtype=torch.int32)

    expected = torch.zeros_like(x)
    for token, choice in (ids >= 0).nonzero().tolist():
        if (expert := layer.expert_map[ids[token, choice]]) >= 0:
            before, after = (
                (weights[token, choice], 1) if weight_on_input else (1, weights[token, choice])
            )
            hidden = formula(
                layer.w13_weight[expert] @ (x[token] * before) + layer.w13_bias[expert]
            )
            expected[token] += after * (layer.w2_weight[expert] @ hidden + layer.w2_bias[expert])
    assert_close(
        experts_method(activation, limit).apply(layer, x, weights, ids, None, None), expected
    )


def test_an_unknown_activation_is_refused_before_weights_exist():
    with pytest.raises(UnsupportedError, match="swiglustep"):
        experts_method("swiglustep").create_weights(None)
