"""Ascend's faster paths give the simpler paths' answers, and fall back to them when they fail."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hwplugin.errors import HwpluginError
from tests.e2e import npu_checks as checks
from tests.e2e import parity, speculation, w8a8
from tests.e2e.npu_checks import (
    CACHE_WRITE_OPERATORS,
    DEEPSEEK,
    DEEPSEEK_SPARSE,
    MLA_OPERATORS,
    PROMPTS,
    TOLERANCES,
    WIDE,
)

FLAGS = (*checks.FLAGS, *checks.SMALL_CACHE)
HALF = (*FLAGS, "--dtype", "float16")
BRAIN = (*FLAGS, "--dtype", "bfloat16")
LLAMA = {"name": "mistral", "sliding_window": None}
PROLOG_OPERATORS = {"npu_mla_prolog_v3", "npu_transpose_batchmatmul"}
DISPATCH, COMBINE = "npu.npu_moe_distribute_dispatch_v2", "npu.npu_moe_distribute_combine_v2"
ENGINES = ("-dp", 2, "-ep", "--api-server-count", 1)
INT8_CACHE = ("--kv-cache-dtype", "int8_per_token_head")
# With groups, one rounding may change half of a token's experts.
UNGROUPED = DEEPSEEK | WIDE | {"n_group": 1, "topk_group": 1}
A3 = "Ascend910_9391"


def uses(engine, what):
    return f"hwplugin uses {what}" in engine.log


def sparse_gap(engine, model):
    """On contexts of which every token is chosen, so that no rounding swaps a choice."""
    return checks.mean_gap(engine, parity.load_reference(model), [PROMPTS[1], PROMPTS[2][:50]])


@pytest.mark.parametrize(
    ("model", "method", "layout"),
    [
        (DEEPSEEK, "mtp", ()),
        (DEEPSEEK, "mtp", ("-tp", 2, "-dcp", 2)),
        (DEEPSEEK_SPARSE | {"index_topk": 512}, "mtp", ()),
        (LLAMA, "ngram", ()),
        ({"name": "qwen3", "num_hidden_layers": 8}, "eagle3", ()),
        ({"name": "qwen3_5_moe_text", "num_experts_per_tok": 8}, "mtp", ()),
    ],
    ids=["mla", "mla dcp", "sparse", "gqa ngram", "gqa eagle3", "linear attention"],
)
def test_graphs_with_drafts(start_npu_engine, tiny_model, model, method, layout):
    folder, options = tiny_model(**model), {}
    if method == "eagle3":
        folder, draft = speculation.with_eagle3(folder)
        options["model"] = str(draft)
    elif method == "mtp":
        with_mtp = speculation.with_qwens_mtp if "qwen" in model["name"] else speculation.with_mtp
        folder = with_mtp(folder)
    reference = parity.load_reference(folder)
    with start_npu_engine(folder, *HALF, *layout, *speculation.flags(method, **options)) as engine:
        assert uses(engine, "graphs")
        engine.ask_workers("count_replays")
        answers = speculation.answers(engine)
        assert all(sum(replays.values()) > 10 for replays in engine.ask_workers("replays"))
        speculation.assert_some_drafts_stood_and_some_fell(engine)
        sound = parity.errors(reference, answers).mean().item()
        engine.ask_workers("freeze_graph_lengths")
        stale = checks.mean_gap(engine, reference, speculation.PROMPTS[1:3], 12)
    with start_npu_engine(folder, *HALF, HWPLUGIN_ASCEND_SPEEDUPS="0") as engine:
        assert "which passed its check" not in engine.log
        plain = engine.greedy([x["prompt_token_ids"] for x in answers], speculation.NEW_TOKENS)
    same = sum(map(assert_equal_but_for_a_tie, answers, plain))
    print(f"{same} of {len(plain)} answers equal; mean gap {sound:.4f}, stale {stale:.4f}")
    assert sound <= TOLERANCES["float16"] < stale


def assert_equal_but_for_a_tie(ours, plain):
    """Returns whether they are equal. They may part only where two tokens are all but level."""
    pairs = zip(ours["token_ids"], plain["token_ids"], strict=True)
    for (token, expected), top in zip(pairs, plain["logprobs"]["top_logprobs"], strict=True):
        if token != expected:
            margin = top[f"token_id:{expected}"] - top[f"token_id:{token}"]
            assert margin <= 2 * TOLERANCES["float16"]
            return False
    return True


def test_graphs_of_linear_attention(start_npu_engine, tiny_model):
    model = tiny_model("qwen3_next", num_experts_per_tok=8)
    with start_npu_engine(model, *HALF) as engine:
        checks.assert_graph_replay(engine, model)


def test_stale_graphs_on_one_rank_turn_them_off_on_all(start_npu_engine, tiny_model):
    model = tiny_model(**DEEPSEEK)
    flags = ("-tp", 2, "--worker-cls", "tests.e2e.npu_faults.WorkerWithStaleGraphsOnRankOne")
    with start_npu_engine(model, *HALF, *flags) as engine:
        assert engine.log.count("The start-up check of graphs failed on rank") == 2
        assert "HWPLUGIN_ASCEND_SPEEDUPS=0" in engine.log
        engine.ask_workers("count_replays")
        assert checks.mean_gap(engine, parity.load_reference(model)) <= TOLERANCES["float16"]
        assert engine.ask_workers("replays") == [{}, {}]


def test_a_capture_that_fails(start_npu_engine, tiny_model):
    model = tiny_model(**LLAMA)
    flags = (*checks.FLAGS, "--worker-cls", "tests.e2e.npu_faults.WorkerThatCannotCapture")
    with start_npu_engine(model, *flags, "--dtype", "float16") as engine:
        assert "could not measure a graph: RuntimeError: alloc sq cq fail" in engine.log
        assert checks.mean_gap(engine, parity.load_reference(model)) <= TOLERANCES["float16"]
    forced = start_npu_engine(model, *flags, *checks.SMALL_CACHE, HWPLUGIN_ASCEND_GRAPHS="1")
    with pytest.raises(HwpluginError, match="HWPLUGIN_ASCEND_SPEEDUPS=0"), forced:
        pass


def test_a_capture_that_fails_on_one_rank_ends_start_up(start_npu_engine, tiny_model):
    flags = ("-tp", 2, "--worker-cls", "tests.e2e.npu_faults.WorkerThatCannotCaptureOnRankOne")
    engine = start_npu_engine(tiny_model(**LLAMA), *HALF, *flags)
    with pytest.raises(HwpluginError, match=r"failed on rank 1 while others wait"), engine:
        pass


def test_a_replay_that_raises(start_npu_engine, tiny_model):
    """It leaves every request's place free."""
    model = tiny_model(**DEEPSEEK)
    flags = ("--worker-cls", "tests.e2e.npu_faults.WorkerThatCannotReplay", "--max-num-seqs", 4)
    with start_npu_engine(model, *HALF, *flags) as engine:
        assert "All ranks go on as with HWPLUGIN_ASCEND_GRAPHS=0" in engine.log
        gap = checks.mean_gap(engine, parity.load_reference(model), [PROMPTS[1]] * 4)
        assert gap <= TOLERANCES["float16"]


def test_a_dispatch_that_raises(start_npu_engine, emulated_npu, tiny_model, hosts):
    """The shared experts have run by then."""
    model = tiny_model(**UNGROUPED)
    settings = emulated_npu.settings(soc=A3)
    settings["NPU_EMULATOR_FAULTS"] = "npu_moe_distribute_dispatch_v2=refuse"
    with start_npu_engine(model, *HALF, *ENGINES, host=hosts[0], **settings) as engine:
        assert "All ranks go on as with HWPLUGIN_ASCEND_DISPATCH=0" in engine.log
        gap = checks.mean_gap(engine, parity.load_reference(model), PROMPTS[1:3])
        assert gap <= TOLERANCES["float16"]


def test_a_cache_too_small_for_graphs(start_npu_engine, tiny_model):
    model = tiny_model(**LLAMA)
    with start_npu_engine(model, *HALF, "--num-gpu-blocks-override", 12) as engine:
        assert "Lower --max-num-seqs to 12" in engine.log
        assert checks.mean_gap(engine, parity.load_reference(model)) <= TOLERANCES["float16"]


@pytest.mark.parametrize("layout", [(), ("-tp", 2, "-dcp", 2)], ids=["alone", "dcp"])
def test_prolog(start_npu_engine, tiny_model, layout):
    """Prompts write the cache through one operator, and decode steps through another."""
    model = tiny_model(**DEEPSEEK, **WIDE)
    operators = MLA_OPERATORS | ({"npu_mla_prolog_v3"} if layout else PROLOG_OPERATORS)
    with start_npu_engine(model, *BRAIN, *layout) as engine:
        assert uses(engine, "the MLA prolog")
        checks.assert_parity(engine, model, operators, "bfloat16")


def test_prolog_in_w8a8(start_npu_engine, tiny_model):
    quantised, rounded = w8a8.quantise(tiny_model(**DEEPSEEK, **WIDE))
    with start_npu_engine(quantised, *BRAIN) as engine:
        operators = checks.with_int8(MLA_OPERATORS | PROLOG_OPERATORS)
        checks.assert_parity(engine, rounded, operators, "int8")


@pytest.mark.parametrize(
    ("weights", "cache"),
    [("bfloat16", ()), ("int8", INT8_CACHE), ("bfloat16", INT8_CACHE)],
    ids=["bf16", "w8a8 and int8 cache", "int8 cache"],
)
def test_sparse_prolog_and_int8_cache(start_npu_engine, tiny_model, weights, cache):
    served = model = tiny_model(**DEEPSEEK_SPARSE | {"index_topk": 192}, **WIDE)
    if weights == "int8":
        served, model = w8a8.quantise(model)
    with start_npu_engine(served, *BRAIN, *cache) as engine:
        engine.ask_workers("watch_operators")
        assert sparse_gap(engine, model) <= TOLERANCES[weights]
        [operators] = map(set, engine.ask_workers("fused_operators"))
        assert ("npu_mla_prolog_v3" in operators) == (weights == "int8" or not cache)
        assert ("npu_kv_quant_sparse_flash_attention" in operators) == bool(cache)
        assert not operators & CACHE_WRITE_OPERATORS
        reference, long = parity.load_reference(model), PROMPTS[3:]
        assert checks.mean_gap(engine, reference, long) <= checks.SWAPPED_TOKENS_TOLERANCE
        with engine.planted_fault():
            assert sparse_gap(engine, model) > TOLERANCES[weights]
        engine.ask_workers("choose_the_worst_tokens")
        engine.server.request("/reset_prefix_cache", b"")
        assert checks.mean_gap(engine, reference, long) > checks.SWAPPED_TOKENS_TOLERANCE
        tokens = int(engine.log.split("KV cache size: ")[1].split()[0].replace(",", ""))
    token_bytes = 3 * ((656 if cache else 1152) + 256)
    assert tokens == pytest.approx((64 << 20) / token_bytes, abs=256)


def test_operators_that_fail_their_checks_are_left_out(start_npu_engine, emulated_npu, tiny_model):
    quantised, rounded = w8a8.quantise(tiny_model(**DEEPSEEK_SPARSE, **WIDE))
    faults = "npu_kv_rmsnorm_rope_cache=wrong,npu_mla_prolog_v3=refuse,npu_format_cast=refuse"
    with start_npu_engine(quantised, *BRAIN, NPU_EMULATOR_FAULTS=faults) as engine:
        for switch in ("ROPE_CACHE", "MLA_PROLOG", "FUSED_INT8"):
            assert f"All ranks go on as with HWPLUGIN_ASCEND_{switch}=0" in engine.log
        engine.ask_workers("watch_operators")
        assert sparse_gap(engine, rounded) <= TOLERANCES["int8"]
        [operators] = map(set, engine.ask_workers("fused_operators"))
    assert not operators & (PROLOG_OPERATORS | CACHE_WRITE_OPERATORS | checks.FUSED_INT8_OPERATORS)


def test_a_head_size_that_the_operator_refuses(start_npu_engine, emulated_npu, tiny_model):
    model = tiny_model(**LLAMA, head_dim=64)
    faults = "npu_fused_infer_attention_score=refuse"
    with start_npu_engine(model, *HALF, NPU_EMULATOR_FAULTS=faults) as engine:
        assert "All ranks go on as with HWPLUGIN_ASCEND_OTHER_HEADS=0" in engine.log
        assert checks.mean_gap(engine, parity.load_reference(model)) <= TOLERANCES["float16"]


def test_one_setting_turns_everything_off(start_npu_engine, tiny_model):
    quantised, rounded = w8a8.quantise(tiny_model(**DEEPSEEK, **WIDE))
    with start_npu_engine(quantised, *BRAIN, HWPLUGIN_ASCEND_SPEEDUPS="0") as engine:
        assert "which passed its check" not in engine.log
        operators = checks.PLAIN_MLA_OPERATORS | checks.INT8_OPERATORS
        checks.assert_parity(engine, rounded, operators, "int8")


def on_engines(engine, prompts_by_engine, new_tokens=8):
    """Greedy answers, each from the data-parallel engine that its place names."""

    def ask(rank, prompt):
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 5, "return_token_ids": True, "return_tokens_as_token_ids": True}
        headers = {"Content-Type": "application/json", "X-data-parallel-rank": str(rank)}
        connection = engine.server.connect()
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        with connection.getresponse() as reply:
            return json.load(reply)["choices"][0]

    jobs = [(rank, x) for rank, prompts in enumerate(prompts_by_engine) for x in prompts]
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(ask, *zip(*jobs, strict=True)))


def totals_once_idle(engine):
    """Data-parallel engines go on with empty steps until all know that none has work."""
    before, totals = None, engine.ask_workers("operator_totals")
    while totals != before:
        time.sleep(2)
        before, totals = totals, engine.ask_workers("operator_totals")
    return totals


# One engine idle, and then batches of three and of one.
LOADS = ((PROMPTS[1:3], ()), (PROMPTS[:3], PROMPTS[1:2]))


@pytest.mark.parametrize(
    ("soc", "is_int8", "settings"),
    [
        (A3, False, {"HWPLUGIN_ASCEND_SHARED_STREAM": "1"}),
        ("Ascend910B3", True, {"HWPLUGIN_ASCEND_DISPATCH": "1"}),
    ],
    ids=["A3 with a second stream", "A2 in W8A8"],
)
def test_dispatch_matches_gathering(
    start_npu_engine, emulated_npu, tiny_model, soc, is_int8, settings, hosts
):
    served = model = tiny_model(**UNGROUPED)
    if is_int8:
        served, model = w8a8.quantise(model)
    tolerance, reference = (
        TOLERANCES["int8" if is_int8 else "float16"],
        parity.load_reference(model),
    )
    settings = emulated_npu.settings(soc=soc) | settings
    with start_npu_engine(served, *HALF, *ENGINES, "-tp", 2, host=hosts[0], **settings) as engine:

        def answers():
            engine.server.request("/reset_prefix_cache", b"")
            return [answer for load in LOADS for answer in on_engines(engine, load)]

        assert uses(engine, "dispatch and combine")
        engine.ask_workers("watch_routes")
        dispatched = answers()
        routes = set().union(*engine.ask_workers("routes"))
        totals = totals_once_idle(engine)
        assert all(rank[DISPATCH] == rank[COMBINE] > 20 for rank in totals)
        engine.ask_workers("gather_tokens_instead")
        gathered = answers()
        assert [rank[DISPATCH] for rank in engine.ask_workers("operator_totals")] == [
            rank[DISPATCH] for rank in totals
        ]
    gaps = [parity.errors(reference, found).mean().item() for found in (dispatched, gathered)]
    same = sum(x["token_ids"] == y["token_ids"] for x, y in zip(dispatched, gathered, strict=True))
    print(f"{same} of {len(gathered)} answers equal; mean gaps {gaps}; eager routes {routes}")
    assert "unequal" in routes
    assert max(gaps) <= tolerance
    if not is_int8:
        sum(map(assert_equal_but_for_a_tie, dispatched, gathered))


def test_the_buffer_of_dispatch(start_npu_engine, emulated_npu, tiny_model, hosts):
    """A step that it cannot hold is gathered, and drafts are dispatched like their target."""
    model = speculation.with_mtp(tiny_model(**DEEPSEEK, **WIDE))
    settings = emulated_npu.settings(soc=A3) | {"HCCL_BUFFSIZE": "2"}
    flags = (*HALF, *ENGINES, *speculation.flags("mtp"))
    with start_npu_engine(model, *flags, host=hosts[0], **settings) as engine:
        assert uses(engine, "dispatch and combine for up to 17 tokens a rank (HCCL_BUFFSIZE=2)")
        engine.ask_workers("watch_routes")
        answers = [answer for load in LOADS for answer in on_engines(engine, load, 16)]
        assert "gathered" in set().union(*engine.ask_workers("routes"))
    assert parity.errors(parity.load_reference(model), answers).mean() <= TOLERANCES["float16"]


def test_hccl_and_allocator_defaults(start_npu_engine, emulated_npu, tiny_model, hosts):
    model = tiny_model("deepseek_v3", n_routed_experts=256, num_hidden_layers=2, **WIDE)
    flags = (*HALF, *ENGINES, "-tp", 2, "--enforce-eager", "--load-format", "dummy")
    flags += ("--max-num-seqs", 400, "--max-num-batched-tokens", 400)
    with start_npu_engine(model, *flags, host=hosts[0], **emulated_npu.settings(soc=A3)) as engine:
        engine.complete(PROMPTS[1], max_tokens=2)
        groups = engine.ask_workers("hccl_groups")[0]["groups"]
        segments = engine.ask_workers("segments")[0]["expandable"]
    # 2 x 200 tokens x (256 experts x 2560 + 9 x 2048) bytes
    assert sorted(buffer for _, buffer, _ in groups) == [200] * (len(groups) - 1) + [258]
    assert [is_tp for is_tp, _, mode in groups if mode == 3] == [True]
    assert set(segments) == {True}


@pytest.mark.parametrize("is_int8", [False, True], ids=["fp16", "w8a8"])
def test_eplb(start_npu_engine, tiny_model, is_int8):
    served = model = tiny_model(**DEEPSEEK)
    if is_int8:
        served, model = w8a8.quantise(model)
    tolerance, reference = (
        TOLERANCES["int8" if is_int8 else "float16"],
        parity.load_reference(model),
    )
    with start_npu_engine(served, *HALF, *checks.EPLB_FLAGS) as engine:
        assert uses(engine, "graphs")
        before = engine.ask_workers("local_experts")
        assert checks.mean_gap(engine, reference, PROMPTS[:3], 32) <= tolerance
        assert engine.ask_workers("local_experts") != before
        assert checks.mean_gap(engine, reference) <= tolerance


def test_experts_asked_for_in_turns_are_placed_side_by_side(start_npu_engine, tiny_model):
    model = tiny_model(**DEEPSEEK)
    flags = ("-tp", 2, "-ep", "--expert-placement-strategy", "round_robin", "--enforce-eager")
    with start_npu_engine(model, *HALF, *flags) as engine:
        assert "hwplugin places experts in order" in engine.log
        assert checks.mean_gap(engine, parity.load_reference(model)) <= TOLERANCES["float16"]


@pytest.mark.parametrize("model", [LLAMA, DEEPSEEK], ids=["gqa", "mla"])
def test_a_context_beyond_one_decode_call(start_npu_engine, tiny_model, model):
    folder = tiny_model(**model, max_position_embeddings=300_000)
    flags = (*checks.FLAGS, "--dtype", "float16", "--kv-cache-memory-bytes", "1100M")
    with start_npu_engine(folder, *flags) as engine:
        engine.ask_workers("shorten_decode_calls", "128")
        engine.ask_workers("count_replays")
        gap = checks.mean_gap(engine, parity.load_reference(folder), PROMPTS[1:], 12)
        assert gap <= TOLERANCES["float16"]
        engine.ask_workers("count_replays")
        engine.greedy(PROMPTS[3:], 4)
        assert engine.ask_workers("replays") == [{}]
