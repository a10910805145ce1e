"""The whole sampler, driven by `SamplingParams`."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.states import RequestState

from hwplugin.portable.runner_kernels.sampling import noise
from hwplugin.portable.runner_kernels.sampling.truncation import apply_top_k_top_p
from tests.ut.runner_kernels.harness import PORTABLE, Draws, check_against_vllm, run_portable

CPU = torch.device("cpu")
VOCAB, MAX_LEN = 1100, 4096
THINK, END_THINK = 7, 8
PROMPT = [THINK, 1, 2, 3]
CONFIG = SimpleNamespace(
    reasoning_config=SimpleNamespace(
        reasoning_start_token_ids=[THINK],
        reasoning_end_token_ids=[END_THINK],
        natural_reasoning_end_token_ids=[END_THINK],
    )
)


def make_step(sampler_class, requests, logits, positions=None, max_len=MAX_LEN, **options):
    """One sampler call for requests that have just finished `PROMPT`."""
    count, vocab = logits.shape
    states = RequestState(count, max_len, count, 0, vocab, CPU)
    sampler = sampler_class(CONFIG, count, vocab, CPU, states, **options)
    for number, params in enumerate(requests):
        states.add_request(str(number), len(PROMPT), PROMPT, len(PROMPT) - 1, 8)
        sampler.add_request(states.req_id_to_index[str(number)], params)
    states.apply_staged_writes()
    sampler.apply_staged_writes()

    slots = np.array(list(states.req_id_to_index.values()))
    batch = InputBatch.make_dummy(count, count, InputBuffers(count, count, CPU))
    lengths = np.full(count, len(PROMPT), dtype=np.int32)
    batch = replace(
        batch,
        idx_mapping_np=slots,
        idx_mapping=torch.from_numpy(slots),
        expanded_idx_mapping=torch.from_numpy(slots),
        seq_lens=torch.from_numpy(lengths),
        seq_lens_cpu_upper_bound=SimpleNamespace(numpy=lambda: lengths),
        positions=torch.from_numpy(lengths - 1).long() if positions is None else positions,
    )

    def step():
        output = sampler(logits.clone(), batch)
        logprobs = output.logprobs_tensors
        return output.sampled_token_ids.squeeze(1), logprobs[:3] if logprobs else ()

    return step


def sample(requests, logits, positions=None, **options):
    """Tokens and logprobs, which must be the same on both paths, and the accelerator's ops."""
    on_cpu, on_accelerator, rules = run_portable(
        lambda *_: make_step(PORTABLE.sampler, requests, logits, positions, **options),
        seed=0,
        num_reqs=len(requests),
        allow_fp64=options.get("use_fp64_gumbel", False),
    )
    assert torch.equal(on_cpu[0], on_accelerator[0])
    return SimpleNamespace(tokens=on_cpu[0], logprobs=on_cpu[1], rules=rules)


def with_bad_words(token_ids, **fields):
    params = SamplingParams(**fields)
    params._bad_words_token_ids = token_ids
    return params


@pytest.mark.parametrize("logprobs_mode", ["raw_logprobs", "processed_logits"])
def test_mixed_requests_sample_as_on_vllm(logprobs_mode):
    def scenario(draws, num_reqs, classes):
        kinds = [
            SamplingParams(temperature=0, logprobs=2),
            SamplingParams(seed=1, temperature=0.6, min_p=0.1, logprob_token_ids=[4, 5]),
            SamplingParams(seed=2, repetition_penalty=2, presence_penalty=1, logit_bias={1: 20}),
            SamplingParams(seed=3, allowed_token_ids=[4, 5, 6], min_tokens=2, stop_token_ids=[4]),
            SamplingParams(seed=4, thinking_token_budget=3),
            with_bad_words([[5], [3, 6]], seed=-5, logit_bias={5: 50, 6: 40}),
        ]
        requests = [kinds[number % len(kinds)] for number in range(num_reqs)]
        logits = draws.logits(num_reqs, VOCAB)
        return make_step(classes.sampler, requests, logits, logprobs_mode=logprobs_mode)

    check_against_vllm(scenario, seeds=range(2))


def kept_tokens(row, top_k, top_p):
    """Top-k and top-p as a plain loop: vLLM's kernel for them fails in the interpreter."""
    ranked = sorted(range(len(row)), key=lambda token: (-row[token], token))[: top_k or None]
    ranked = [token for token in ranked if row[token] > -math.inf]
    missing = top_p * sum(math.exp(row[token]) for token in ranked)
    kept = []
    for token in ranked:
        kept.append(token)
        missing -= math.exp(row[token])
        if top_p < 1 and missing <= 0:
            break
    return sorted(kept)


@pytest.mark.parametrize(
    "limits",
    [
        [(1, 1), (5, 1), (40, 1), (0, 1)],
        [(0, 1e-9), (0, 0.3), (0, 0.9), (0, 1)],
        [(3, 0.99), (40, 0.6), (0, 1)],
        [(3, 1), (0, 0.5), (VOCAB - 1, 0.7), (VOCAB + 1, 0.7)],
    ],
    ids=["top-k", "top-p", "both", "mixed"],
)
@pytest.mark.parametrize("has_ties", [False, True])
def test_top_k_and_top_p_keep_the_right_tokens(limits, has_ties):
    limits = limits * 3
    logits = Draws(0).logits(len(limits), VOCAB)
    logits = (logits / 2).round() if has_ties else logits
    logits[-len(limits) // 3 :, 4:] = -torch.inf
    requests = [SamplingParams(top_k=k, top_p=p, seed=0, logprobs=-1) for k, p in limits]

    def scenario(*_):
        return make_step(PORTABLE.sampler, requests, logits, logprobs_mode="processed_logits")

    for _, (token_ids, scores, _) in run_portable(scenario, 0, len(limits))[:2]:
        for row, limit in enumerate(limits):
            kept = token_ids[row, 1:][scores[row, 1:].isfinite()]
            assert sorted(kept.tolist()) == kept_tokens(logits[row].tolist(), *limit)


def test_top_k_and_top_p_agree_with_the_torch_path_of_vllm():
    draws = Draws(0)
    logits, top_k = draws.logits(16, VOCAB), draws.ints(1, 60, 16)
    top_p = draws.choices([0.2, 0.8, 1], 16)
    expected = apply_top_k_top_p_pytorch(logits.clone(), top_k, top_p)
    apply_top_k_top_p(logits, top_k, top_p, max_kept=60)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("fields", "use_fp64"),
    [({}, False), ({}, True), ({"temperature": 1.7, "top_k": 9, "top_p": 0.9}, False)],
)
def test_sampled_frequencies_fit_the_distribution(varied, fields, use_fp64):
    count, row = 4000, torch.linspace(0, 3, 12)
    seeds = range(count) if varied == "seed" else [11] * count
    positions = torch.arange(count) if varied == "position" else None
    requests = [SamplingParams(seed=seed, **fields) for seed in seeds]
    tokens = sample(
        requests, row.repeat(count, 1), positions, max_len=8, use_fp64_gumbel=use_fp64
    ).tokens

    scaled = row / fields.get("temperature", 1)
    kept = kept_tokens(scaled.tolist(), fields.get("top_k", 0), fields.get("top_p", 1))
    observed, expected = tokens.bincount(minlength=12)[kept], scaled[kept].softmax(0) * count
    assert observed.sum() == count
    chi_square = ((observed - expected) ** 2 / expected).sum()
    p_value = torch.special.gammaincc(torch.tensor((len(kept) - 1) / 2), chi_square / 2)
    assert p_value > 0.001


def test_float32_noise_is_precise_in_the_tail_that_wins():
    keys = torch.arange(8), torch.arange(8), torch.arange(100_000)
    uniform = ((noise._hash(*keys).long() % 2**32).double() + 0.5) / 2**32
    exact = -(-(-uniform).log1p()).log()
    assert exact.max() > 12
    assert (noise.gumbel_noise_fp32(*keys) - exact)[exact > 0].abs().max() < 1e-5


def test_a_seeded_request_samples_the_same_in_any_batch():
    kinds = [{}, {"top_k": 20}, {"top_p": 0.8}, {"temperature": 0}, {"min_p": 0.5}] * 3
    requests = [SamplingParams(seed=seed, **fields) for seed, fields in enumerate(kinds)]
    # Enough logits for the CPU to work through them in several chunks.
    logits = Draws(0).logits(len(requests), 100_000) / 6
    alone = [sample([params], logits[[row]]).tokens.item() for row, params in enumerate(requests)]
    assert sample(requests, logits).tokens.tolist() == alone
    assert sample(requests[::-1], logits.flip(0)).tokens.tolist() == alone[::-1]
    assert alone != logits.argmax(dim=1).tolist()


def test_a_greedy_batch_pays_for_no_noise():
    logits = Draws(0).logits(4, VOCAB, dtype=torch.bfloat16)
    result = sample([SamplingParams(temperature=0)] * 4, logits)
    assert torch.equal(result.tokens, logits.argmax(dim=1))
    assert torch.ops.aten.log_.default not in result.rules.ops
    assert torch.ops.aten.log_.default in sample([SamplingParams(seed=0)] * 4, logits).rules.ops


def test_the_thinking_budget_scans_the_request_not_the_model_length():
    requests = [SamplingParams(temperature=0, thinking_token_budget=limit) for limit in (3, 4)]
    result = sample(requests, torch.arange(20.0).repeat(2, 1))
    assert result.tokens.tolist() == [END_THINK, 19]
    assert result.rules.largest_result < MAX_LEN


def hostile_requests():
    most = list(range(1024))
    return [
        *(SamplingParams(seed=seed) for seed in (2**63 - 1, -(2**63))),
        SamplingParams(temperature=0, logprobs=-1),
        SamplingParams(seed=0, temperature=1e-300, top_p=0.5),
        SamplingParams(seed=0, top_p=1e-300, top_k=2**62, min_p=1),
        SamplingParams(seed=0, top_p=1 - 1e-12, top_k=1, min_p=1e-300),
        SamplingParams(seed=0, repetition_penalty=1e300, frequency_penalty=-2),
        SamplingParams(seed=0, repetition_penalty=1e-300, top_k=3),
        SamplingParams(seed=0, logit_bias={0: math.inf, 1: math.nan, VOCAB - 1: 1e300}, top_p=0.9),
        SamplingParams(seed=0, logit_bias=dict.fromkeys(most, -100), allowed_token_ids=most),
        SamplingParams(seed=0, allowed_token_ids=[3, 3], stop_token_ids=most[:128], min_tokens=8),
        SamplingParams(
            seed=0, logit_bias={}, stop_token_ids=[], logprob_token_ids=[], min_tokens=8
        ),
        SamplingParams(seed=0, logprob_token_ids=most[:128], thinking_token_budget=2**40),
        # vLLM checks bad words against the tokenizer, which can be larger than the model.
        with_bad_words([[VOCAB], [VOCAB + 9], [VOCAB + 9, 1]], seed=0),
        with_bad_words([most[start : start + 8] for start in range(0, 1024, 8)], seed=0),
        with_bad_words([most], seed=0),
    ]


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("damage", [0, -math.inf, math.inf, math.nan, 3e38])
@pytest.mark.parametrize("stride", [1, 50])
def test_hostile_values_still_give_a_token(damage, stride):
    requests = hostile_requests()
    logits = Draws(0).logits(len(requests), VOCAB)
    logits[:, ::stride] = damage
    result = sample(requests, logits, logprobs_mode="processed_logprobs", return_sampling_mask=True)
    for token_ids in (result.tokens, result.logprobs[0]):
        assert token_ids.min() >= 0
        assert token_ids.max() < VOCAB
