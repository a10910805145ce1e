"""What the planner knows of Ascend's chips, and of how its workers use memory and the CPU."""

import pytest

from hwplugin.topology.estimates import scratch
from hwplugin.topology.machines.devices import GIB
from hwplugin.topology.serving.layout import Layout
from tests.ut.topology.configs import DENSE, MLA, MOE, SPARSE, make_judge, verdict

V3 = MLA | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 163_840,
}
WIDE_EP = Layout(dp=32, ep=True)
INT8_CACHE = "--kv-cache-dtype int8_per_token_head"


def on_a3(flags=""):
    return make_judge(V3, "ascend-910c", flags, nodes=4, per_node=16, replicas=1)


def test_the_experts_scratch_stops_growing_at_one_slice():
    case = on_a3().case(WIDE_EP)
    sizes = [scratch.of_experts(case, tokens) / GIB for tokens in (4096, 8192, 65_536)]
    assert sizes == [0.8125, 1.625, 1.625]
    assert scratch.of_experts(make_judge(V3, "h200").case(WIDE_EP), 8192) == 0


def test_a_prompts_scratch_does_not_grow_with_the_heads():
    sizes = {scratch.of_prompts(on_a3().case(Layout(tp=tp))) for tp in (1, 8)}
    assert sizes == {1.375 * GIB}


def test_the_dispatch_buffer_is_counted_and_named(monkeypatch):
    judge = on_a3("--max-num-seqs 32")
    [note] = judge.notes(WIDE_EP)
    assert "up to 32 tokens a rank" in note
    assert "HCCL_BUFFSIZE=240" in note
    dispatching = judge.judge(WIDE_EP).memory.overhead
    monkeypatch.setenv("HWPLUGIN_ASCEND_DISPATCH", "0")
    assert judge.notes(WIDE_EP) == []
    assert dispatching - judge.judge(WIDE_EP).memory.overhead == 480 << 20


def test_eager_steps_wait_for_the_cpu(monkeypatch):
    layout = Layout(tp=32, ep=True)
    graphs, eager = on_a3(), on_a3("--enforce-eager")
    assert "the CPU needs about 83 ms" in eager.notes(layout)[0]
    speeds = [judge.judge(layout).speed.one_request for judge in (graphs, eager)]
    monkeypatch.setenv("HWPLUGIN_ASCEND_SPEEDUPS", "0")
    speeds.append(graphs.judge(layout).speed.one_request)
    assert speeds[0] > 60
    assert speeds[1:] == pytest.approx([1000 / 83, 1000 / 150], rel=0.02)


@pytest.mark.parametrize("config", [DENSE, MOE], ids=["dense", "experts"])
def test_a_310p_serves(config):
    assert verdict(config, "ascend-310p", tp=2).works


@pytest.mark.parametrize(
    ("config", "flags", "layout", "refusal"),
    [
        (MLA, "", {}, "MLA models on the 310P"),
        (DENSE, "--dtype bfloat16", {}, "bfloat16 on the 310P. Pass --dtype float16"),
        (DENSE, "--enable-lora", {}, "LoRA for dense models on the 310P"),
        (DENSE, "--max-num-seqs 2001", {}, "more than 2000 requests"),
        (DENSE, "", {"pp": 2}, "several pipeline stages"),
        (MOE, "", {"dp": 2, "ep": True}, "engines that share their experts on the 310P"),
    ],
)
def test_what_a_310p_cannot_do_is_refused_by_name(config, flags, layout, refusal):
    [problem] = verdict(config, "ascend-310p", flags, **layout).problems
    assert refusal in problem.message


def test_the_int8_cache_is_for_sparse_mla_without_dcp():
    assert verdict(SPARSE, "ascend-910b", INT8_CACHE, tp=2).works
    for config, dcp in ((SPARSE, 2), (MLA, 1)):
        [problem] = verdict(config, "ascend-910b", INT8_CACHE, tp=2, dcp=dcp).problems
        assert "a quantised KV cache for MLA" in problem.message
