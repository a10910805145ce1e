"""Each kernel that reads or changes logits, against vLLM's."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample import gumbel, logprob, penalties
from vllm.v1.worker.gpu.sample.bad_words import apply_bad_words
from vllm.v1.worker.gpu.sample.logit_bias import apply_logit_bias
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors
from vllm.v1.worker.gpu.sample.thinking_budget import apply_thinking_budget
from vllm.v1.worker.gpu.sample.trace_replay import apply_trace_tokens
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from tests.ut.runner_kernels.harness import check_against_vllm, run_portable, starts_of

CPU = torch.device("cpu")
# The vocabulary fills neither a word of bits nor a byte.
MAX_REQS, MAX_LEN, VOCAB = 32, 40, 203

with_and_without_drafts = pytest.mark.parametrize("max_drafts", [0, 3])


def make_rows(draws, num_reqs, max_drafts=0, alphabet=3, vocab=VOCAB):
    """Rows of logits and their requests. A small alphabet makes token sequences recur."""
    requests, num_logits = draws.distinct(MAX_REQS, num_reqs), draws.ints(0, 4, num_reqs)
    num_logits = num_logits.clamp(max=max_drafts) + 1
    states = requests.repeat_interleave(num_logits)
    prompt_lens = draws.ints(1, 12, MAX_REQS)
    return SimpleNamespace(
        requests=requests,
        states=states,
        num_logits=num_logits,
        logit_starts=starts_of(num_logits),
        local_pos=torch.cat([torch.arange(count) for count in num_logits]).int(),
        logits=draws.logits(len(states), vocab),
        input_ids=draws.ints(0, alphabet, len(states)),
        positions=draws.ints(0, MAX_LEN, len(states), dtype=torch.int64),
        all_token_ids=draws.ints(0, alphabet, MAX_REQS, MAX_LEN),
        prompt_lens=prompt_lens,
        total_lens=prompt_lens + draws.ints(0, 6, MAX_REQS),
    )


def test_temperature_and_min_p():
    def scenario(draws, num_reqs, classes):
        rows = make_rows(draws, num_reqs, max_drafts=1)
        temperatures = draws.choices([0, 0.01, 0.7, 1, 2], MAX_REQS)
        min_p = draws.choices([0, 0.01, 0.3, 1], MAX_REQS)

        def step():
            gumbel.apply_temperature(rows.logits, rows.states, temperatures)
            apply_min_p(rows.logits, rows.states, min_p)
            return rows.logits

        return step

    check_against_vllm(scenario)


@pytest.mark.parametrize(
    ("temperatures", "masked_share", "options"),
    [
        ([0], 0, {}),
        ([1], 0, {}),
        ([1], 0.98, {}),
        ([0, 0, 1], 0, {}),
        ([0, 1, 1], 0, {"use_fp64": True}),
        ([0, 0.5, 2], 0, {"apply_temperature": True, "is_drafting": True}),
    ],
)
def test_gumbel_sampling_draws_the_same_tokens(temperatures, masked_share, options):
    def scenario(draws, num_reqs, classes):
        # Two of vLLM's tiles, and logits so flat that the noise decides.
        rows = make_rows(draws, num_reqs, max_drafts=1, vocab=1100)
        logits = rows.logits / 6
        logits[torch.from_numpy(draws.numpy.random(logits.shape) < masked_share)] = -torch.inf
        logits[2:3] = -torch.inf
        rows.states[3:4] = -1
        temperature = draws.choices(temperatures, MAX_REQS)
        seeds = draws.ints(-(2**63), 2**63, MAX_REQS, dtype=torch.int64)
        flags = {"apply_temperature": False, "is_drafting": False, **options}
        return lambda: gumbel.gumbel_sample(
            logits, rows.states, temperature, seeds, rows.positions, **flags
        )

    check_against_vllm(scenario, seeds=range(3), allow_fp64="use_fp64" in options)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_gumbel_sampling_caches_draft_logits(is_sharded):
    def scenario(draws, num_reqs, classes):
        rows = make_rows(draws, num_reqs)
        rows.states[1:2] = -1
        cache, extra = draws.logits(MAX_REQS, 3, VOCAB + 5), draws.logits(num_reqs, VOCAB)
        seeds = draws.ints(-(2**63), 2**63, MAX_REQS, dtype=torch.int64)
        options = {"logits_cache_col": torch.tensor(2), "bias": extra}
        if is_sharded:
            options = {
                "logits_cache_col": draws.ints(0, 3, num_reqs),
                "logits_cache_source": extra,
                "logits_cache_row_mapping": (draws.distinct(MAX_REQS, MAX_REQS) - 8).clamp(min=-1),
            }
        arguments = (
            rows.logits / 6,
            rows.states,
            torch.full((MAX_REQS,), 2.0),
            seeds,
            rows.positions,
        )
        return lambda: (gumbel.gumbel_sample(*arguments, True, True, cache, **options), cache)

    check_against_vllm(scenario, seeds=range(3))


@pytest.mark.parametrize("num_logprobs", [0, 5])
@pytest.mark.parametrize("max_token_ids", [0, 3, 8])
def test_logprobs_and_ranks(num_logprobs, max_token_ids):
    def scenario(draws, num_reqs, classes):
        rows = make_rows(draws, num_reqs)
        logits = rows.logits.half()
        # vLLM's rank of a masked token counts the padding of its tile, so none is sampled.
        logits[:, :20] = -torch.inf
        sampled = draws.ints(20, VOCAB, num_reqs, dtype=torch.int64)
        requested = logprob.LogprobTokenIdsState(MAX_REQS, CPU)
        requested.token_ids.gpu.copy_(draws.ints(0, VOCAB, *requested.token_ids.gpu.shape))
        requested.num_token_ids.gpu.copy_(draws.ints(-2, max_token_ids + 1, MAX_REQS).clamp(min=0))
        return lambda: logprob.compute_topk_scores(
            logits, num_logprobs, sampled, None, requested, rows.states, max_token_ids
        )[:3]

    check_against_vllm(scenario, seeds=range(3))


def test_nan_counts():
    """Against a known answer: the interpreter has no libdevice."""

    def scenario(draws, num_reqs, classes):
        logits = draws.logits(num_reqs, VOCAB, dtype=torch.bfloat16)
        logits[:, -1] = torch.inf
        for row in range(num_reqs):
            logits[row, : 2 * row] = torch.nan
        return lambda: get_num_nans(logits)

    for counts in run_portable(scenario, 0, 3)[:2]:
        assert counts.tolist() == [0, 2, 4]


@with_and_without_drafts
@pytest.mark.parametrize("alphabet", [4, VOCAB])
def test_penalties(max_drafts, alphabet):
    def scenario(draws, num_reqs, classes):
        rows = make_rows(draws, num_reqs, max_drafts, alphabet)
        # The sign bit of a word, twice.
        rows.all_token_ids[::2, :2] = 31
        in_prompt, counts = draws.ints(0, 99, MAX_REQS, 7), draws.ints(0, 3, MAX_REQS, VOCAB)
        repetition = draws.choices([0.5, 1, 1.3], MAX_REQS)
        frequency, presence = (draws.choices([-2, 0, 0.4], MAX_REQS) for _ in range(2))

        def step():
            lengths = rows.prompt_lens, rows.total_lens
            penalties.bincount(rows.requests, rows.all_token_ids, *lengths, in_prompt, counts, 17)
            penalties.apply_penalties(
                rows.logits,
                rows.states,
                rows.input_ids,
                rows.local_pos,
                repetition,
                frequency,
                presence,
                in_prompt,
                counts,
            )
            return rows.logits, in_prompt, counts

        return step

    check_against_vllm(scenario, seeds=range(3))


@pytest.mark.parametrize("has_grammar", [False, True])
def test_allowed_ids_bias_and_min_tokens(has_grammar):
    def scenario(draws, num_reqs, classes):
        rows = make_rows(draws, num_reqs, max_drafts=1)
        # Few distinct ids, so that the lists overlap and stop tokens can be all that is left.
        allowed, biased, stops = (
            torch.stack([draws.distinct(5, 4) for _ in range(MAX_REQS)]).int() for _ in range(3)
        )
        num_allowed = draws.ints(0, 3, MAX_REQS)
        num_biased, num_stops = draws.ints(0, 5, MAX_REQS), draws.ints(0, 5, MAX_REQS)
        biases, restores = draws.logits(MAX_REQS, 4), draws.ints(0, 2, MAX_REQS)
        positions, min_lens = rows.positions % 3, draws.ints(2, 6, MAX_REQS)

        def step():
            apply_logit_bias(
                rows.logits,
                rows.states,
                positions,
                num_allowed,
                allowed,
                num_biased,
                biased,
                biases,
                min_lens,
                num_stops,
                restores,
                stops,
                has_grammar,
            )
            return rows.logits

        return step

    check_against_vllm(scenario, num_reqs=12)


@with_and_without_drafts
def test_bad_words(max_drafts):
    def scenario(draws, num_reqs, classes):
        rows, max_words = make_rows(draws, num_reqs, max_drafts, alphabet=2), 4
        offsets = torch.stack([starts_of(draws.ints(1, 5, max_words)) for _ in range(MAX_REQS)])
        tokens = draws.ints(0, 2, MAX_REQS, 4 * max_words)
        # Each word ends in a token of its own, so no ban hides another.
        tokens.scatter_(1, offsets[:, 1:].long() - 1, torch.arange(4).int().expand(MAX_REQS, -1))
        num_words = draws.ints(0, max_words + 1, MAX_REQS)
        is_stale = torch.arange(max_words + 1) > num_words.unsqueeze(1)
        offsets = torch.where(is_stale, draws.ints(0, 9, *offsets.shape), offsets)

        def step():
            apply_bad_words(
                rows.logits,
                rows.states,
                tokens,
                offsets,
                num_words,
                rows.all_token_ids,
                rows.prompt_lens,
                rows.total_lens,
                rows.input_ids,
                rows.local_pos,
                max_words,
            )
            return rows.logits

        return step

    check_against_vllm(scenario, num_reqs=10)


@with_and_without_drafts
def test_grammar_bitmask(max_drafts, monkeypatch):
    # vLLM copies the masks on a CUDA stream; the host backend makes these no-ops too.
    stream = SimpleNamespace(wait_stream=lambda other: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)

    def scenario(draws, num_reqs, classes):
        rows, stride = make_rows(draws, num_reqs, max_drafts), max_drafts + 1
        worker = StructuredOutputsWorker(MAX_REQS * stride, VOCAB, CPU, stride)
        batch = SimpleNamespace(req_ids=range(num_reqs), cu_num_logits=rows.logit_starts)
        constrained = draws.distinct(num_reqs, num_reqs // 2 + 1).tolist()
        masks = draws.ints(-(2**31), 2**31, len(constrained) * stride, 7).numpy()

        def step():
            worker.apply_grammar_bitmask(rows.logits, batch, constrained, masks)
            return rows.logits

        return step

    check_against_vllm(scenario)


@with_and_without_drafts
@pytest.mark.parametrize(
    "markers", [([0], [1], [1]), ([0, 1], [2, 2, 0], [1, 1, 2, 0])], ids=["single", "multiple"]
)
def test_thinking_budget(max_drafts, markers):
    def scenario(draws, num_reqs, classes):
        rows = make_rows(draws, num_reqs, max_drafts)
        budgets = draws.ints(-1, 5, MAX_REQS)
        caches = [torch.full((MAX_REQS,), value, dtype=torch.int32) for value in (-1, -1, 0)]
        marker_ids = [torch.tensor(marker, dtype=torch.int32) for marker in markers]
        # Requests grow, and then shrink to before the point that was scanned.
        lengths = [rows.total_lens + growth for growth in (6, 7, 10, 0)]

        def step():
            results = []
            for total_lens in lengths:
                logits = rows.logits.clone()
                apply_thinking_budget(
                    logits,
                    rows.requests,
                    rows.states,
                    budgets,
                    rows.all_token_ids,
                    total_lens,
                    rows.input_ids,
                    rows.local_pos,
                    *caches,
                    *marker_ids,
                )
                results.append([logits, torch.stack(caches)])
            return results

        return step

    check_against_vllm(scenario, seeds=range(3))


def test_trace_replay():
    def scenario(draws, num_reqs, classes):
        rows = make_rows(draws, num_reqs, alphabet=VOCAB)
        rows.states[1:2] = -1
        sampled = draws.ints(0, VOCAB, num_reqs, dtype=torch.int64)
        lengths = draws.ints(0, 6, MAX_REQS), rows.total_lens, rows.prompt_lens

        def step():
            apply_trace_tokens(sampled, rows.states, rows.all_token_ids, *lengths)
            return sampled

        return step

    check_against_vllm(scenario, num_reqs=16)


@with_and_without_drafts
def test_sampling_masks(max_drafts):
    def scenario(draws, num_reqs, classes):
        rows, max_kept = make_rows(draws, num_reqs, max_drafts), 10
        rows.logits[rows.logits < 5] = -torch.inf
        rows.logits[:, 3] = torch.nan
        num_sampled = draws.ints(0, 5, num_reqs).minimum(rows.num_logits)

        def step():
            masks = SamplingMaskTensors.from_logits(
                rows.logits, rows.logit_starts, num_sampled, max_kept, max_drafts + 1
            )
            # vLLM leaves unwritten whatever lies past a row's count.
            counts = masks.counts.unsqueeze(1)
            token_ids = masks.token_ids * (torch.arange(max_kept) < counts)
            return counts, token_ids, masks.packed_mask * (counts > 0)

        return step

    check_against_vllm(scenario, seeds=range(3))
