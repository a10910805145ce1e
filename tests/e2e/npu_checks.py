"""What the default and the nightly tests of the Ascend backend both check."""

import json
import os

from tests.e2e import parity
from tests.e2e.tiny_models import VOCAB_SIZE

# Small steps, so that prompts are chunked. With DCP, a cached prefix is 256 tokens or more.
FLAGS = ("--skip-tokenizer-init", "--max-num-batched-tokens", 96, "--max-num-seqs", 16)
SMALL_CACHE = ("--kv-cache-memory-bytes", "64M")
# Experts move within one short request, and some have copies.
BALANCING = {"window_size": 4, "step_interval": 8, "num_redundant_experts": 4}
EPLB_FLAGS = ("-tp", 2, "-ep", "--enable-eplb", "--eplb-config", json.dumps(BALANCING))
PROMPTS = parity.random_prompts((1, 15, 126, 300), VOCAB_SIZE)
# Of the mean gap. A rounding that changes a token's experts makes single gaps large.
TOLERANCES = {"float16": 0.01, "bfloat16": 0.04, "int8": 0.035}
# The fused operator needs more than two experts in a group.
DEEPSEEK = {"name": "deepseek_v3", "n_routed_experts": 16}
DEEPSEEK_SPARSE = {"name": "deepseek_v32", "index_topk": 64}
# The smallest sizes that the MLA prolog and an A3's dispatch take. With two choices of experts,
# int8 activations would move transformers' own results by more than the tolerance.
WIDE = {
    "hidden_size": 1024,
    "q_lora_rank": 1536,
    "initializer_range": 0.025,
    "num_experts_per_tok": 8,
}
GLM_SPARSE = {"name": "glm_moe_dsa", "index_topk": 64}
# A rounding may swap the last tokens of a choice. That alone moves transformers' own float16
# results by a mean of 0.035 on these models.
SWAPPED_TOKENS_TOLERANCE = 0.1

DENSE_OPERATORS = {
    "npu_add_rms_norm",
    "npu_fused_infer_attention_score",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_pa_kv_cache",
    "npu_swiglu",
}
MOE_OPERATORS = DENSE_OPERATORS | {
    "npu_grouped_matmul",
    "npu_moe_gating_top_k",
    "npu_moe_init_routing_v2",
    "npu_moe_token_unpermute",
}
PLAIN_MLA_OPERATORS = MOE_OPERATORS | {"npu_fused_infer_attention_score_v2"}
CACHE_WRITE_OPERATORS = {"npu_interleave_rope", "npu_kv_rmsnorm_rope_cache"}
MLA_OPERATORS = CACHE_WRITE_OPERATORS | (
    PLAIN_MLA_OPERATORS - {"npu_rotary_mul", "npu_scatter_pa_kv_cache"}
)
SPARSE_OPERATORS = MLA_OPERATORS - {
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
} | {"npu_lightning_indexer", "npu_rotary_mul", "npu_sparse_flash_attention"}
INT8_OPERATORS = {"npu_dynamic_quant", "npu_quant_matmul"}
FUSED_INT8_OPERATORS = {"npu_dequant_swiglu_quant", "npu_grouped_matmul_swiglu_quant_v2"}


def with_int8(operators):
    """Those of a model with experts, once all its MLPs are W8A8."""
    return operators - {"npu_swiglu"} | INT8_OPERATORS | FUSED_INT8_OPERATORS


def mean_gap(engine, reference, prompts=PROMPTS, new_tokens=8):
    gap = parity.errors(reference, engine.greedy(prompts, new_tokens)).mean().item()
    print(f"mean gap: {gap:.4f} ({os.environ['PYTEST_CURRENT_TEST']})")
    return gap


def assert_parity(engine, model, operators, precision="float16"):
    """With chunked prefill and prefix hits, on exactly these fused operators in some worker."""
    reference, tolerance = parity.load_reference(model), TOLERANCES[precision]
    engine.ask_workers("watch_operators")
    assert mean_gap(engine, reference) <= tolerance
    assert set().union(*engine.ask_workers("fused_operators")) == operators

    hits = engine.metric("prefix_cache_hits_total")
    sharing_a_prefix = [PROMPTS[-1][:270] + prompt for prompt in PROMPTS[:3]]
    assert mean_gap(engine, reference, sharing_a_prefix) <= tolerance
    assert engine.metric("prefix_cache_hits_total") > hits

    with engine.planted_fault():
        assert mean_gap(engine, reference, PROMPTS[1:3]) > tolerance


def assert_sparse_parity(engine, npu, model, operators):
    """Tightly where every token is chosen, and then where the context is five times the choice."""
    reference, short = parity.load_reference(model), [PROMPTS[1], PROMPTS[2][:50]]
    engine.ask_workers("watch_operators")
    assert mean_gap(engine, reference, short) <= TOLERANCES["float16"]
    assert set().union(*engine.ask_workers("fused_operators")) == operators
    with engine.planted_fault():
        assert mean_gap(engine, reference, short) > TOLERANCES["float16"]

    sharing_a_prefix = [PROMPTS[-1][:270] + prompt for prompt in PROMPTS[:3]]
    for prompts in (PROMPTS[2:], sharing_a_prefix):
        assert mean_gap(engine, reference, prompts) <= SWAPPED_TOKENS_TOLERANCE
    assert engine.metric("prefix_cache_hits_total")
    if npu.is_emulated:
        two, sixteen = (operators_in_a_steady_step(engine, batch, 65, 24)[0] for batch in (2, 16))
        print(f"operators in a step of 2 and 16 requests: {two}, {sixteen}")
        assert max(sixteen) <= max(two)

    engine.ask_workers("choose_the_worst_tokens")
    engine.server.request("/reset_prefix_cache", b"")
    assert mean_gap(engine, reference, PROMPTS[2:]) > 2 * SWAPPED_TOKENS_TOLERANCE


def operators_in_a_steady_step(engine, batch, prompt_length=3, new_tokens=12, **options):
    """For each rank. The one host sync of a step must be vLLM's wait for the output."""
    engine.ask_workers("watch_steps")
    prompts = parity.random_prompts([prompt_length] * batch, VOCAB_SIZE)
    engine.choices(prompts, temperature=0, ignore_eos=True, max_tokens=new_tokens, **options)
    ranks = engine.ask_workers("watched_steps")
    assert [rank["waits per step"] for rank in ranks] == [1] + [0] * (len(ranks) - 1)
    steps = [[step[1:] for step in rank["steady"] if step[0] == batch] for rank in ranks]
    assert [{other_syncs for other_syncs, _ in rank} for rank in steps] == [{0}] * len(ranks)
    return [{operators for _, operators in rank} for rank in steps]


def assert_steady_decode(engine):
    """One request needs fewer operators, since a slice of one row is contiguous with no copy."""
    one, two, sixteen = (operators_in_a_steady_step(engine, batch) for batch in (1, 2, 16))
    print(f"operators in a step of 1, 2 and 16 requests: {one}, {two}, {sixteen}")
    assert sixteen == two
    return sixteen


def assert_graph_replay(engine, model):
    reference = parity.load_reference(model)
    engine.ask_workers("count_replays")
    # Three requests pad a graph of four, and one of them crosses into a new block.
    assert mean_gap(engine, reference, PROMPTS[:3], 12) <= TOLERANCES["float16"]
    assert mean_gap(engine, reference, PROMPTS[3:]) <= TOLERANCES["float16"]
    assert all(sum(replays.values()) >= 12 for replays in engine.ask_workers("replays"))


def assert_stale_lengths_show(engine, model):
    engine.ask_workers("freeze_graph_lengths")
    assert mean_gap(engine, parity.load_reference(model), PROMPTS[1:2]) > 10 * TOLERANCES["float16"]
